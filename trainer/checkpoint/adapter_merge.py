"""Merges a saved PEFT adapter into its base model, without the run that trained it."""

import copy
import json
from dataclasses import replace
from pathlib import Path

import torch
from transformers import PretrainedConfig, PreTrainedTokenizerBase

from trainer.checkpoint import side_files
from trainer.checkpoint.blueprint import Blueprint, find_commonest_dtype
from trainer.checkpoint.export_metadata import ExportMetadata
from trainer.checkpoint.fingerprint import source_fingerprint
from trainer.checkpoint.merge import dequantize_base, merged_weights
from trainer.checkpoint.source import TOKENIZER_FILES, Originals, copy_files, dtype_name, source_folder, stored_weights
from trainer.checkpoint.weights import DiskNames, WeightWriter
from trainer.console import say
from trainer.model.adapter import WRAPPED, SavedAdapter
from trainer.model.heads import ClassHead, Head
from trainer.model.load import load_model
from trainer.model.network import unwrapped
from trainer.recipe import ModelConfig


def write_merged_adapter(
    adapter: SavedAdapter,
    settings: ModelConfig,
    config: PretrainedConfig,
    tokenizer: PreTrainedTokenizerBase,
    directory: Path,
    dtype: torch.dtype | None,
) -> None:
    """`config` is the base model's, with the labels of a classifier's adapter. `directory` must not exist."""
    name = config.name_or_path
    base_settings = adapter.base(replace(settings, quantize=None))
    head = ClassHead() if adapter.config.task_type == ClassHead.peft_task else Head()
    classes = [] if head.predicts_next else [config.id2label[index] for index in range(config.num_labels)]
    if dtype is None and getattr(config, "label_needs_fp32", False):
        dtype = torch.float32
    load_dtype = config.dtype or torch.float32
    base = dequantize_base(load_model(base_settings, config, head, classes, load_dtype, torch.device("cpu")), name)
    model = adapter.continued(base, base_settings, head, tokenizer)
    hf_model = unwrapped(model)

    source = source_folder(name, adapter.revision, "config.json")
    assert source
    source_config = json.loads((source / "config.json").read_bytes())
    stored = stored_weights(source)
    architecture = type(hf_model).__name__
    blueprint = Blueprint(
        base=name,
        revision=adapter.revision,
        dtype=find_commonest_dtype(stored) or dtype_name(load_dtype),
        quantized=False,
        own_build=False,
        architecture=architecture,
        rows=hf_model.config.get_text_config().vocab_size,
        classes=classes,
        stop_tokens=[],
        adapter=None,
        head=head.name,
        same_class=architecture in source_config.get("architectures", ()) and side_files.describes(source, config),
        source_quantized="quantization_config" in source_config,
    )

    directory.mkdir(parents=True)
    merged_config = copy.deepcopy(hf_model.config)
    merged_config.architectures = [architecture]
    if not head.predicts_next and merged_config.pad_token_id is None:
        merged_config.pad_token_id = tokenizer.pad_token_id
    side_files.write_config(directory, source, hf_model, merged_config)
    if head.predicts_next:
        side_files.write_generation(directory, hf_model.generation_config)
    has_tokenizer = (adapter.folder / "tokenizer_config.json").is_file()
    copy_files(adapter.folder if has_tokenizer else source, TOKENIZER_FILES, directory)
    copy_files(adapter.folder, ("*processor_config.json",), directory)

    with torch.device("meta"):
        names = DiskNames(stored, type(hf_model)(merged_config))
    originals = Originals(name, source_fingerprint(name, adapter.revision), stored)
    writer = WeightWriter(blueprint, names, originals, dtype)
    writer.write(directory, merged_weights(model, {key.removeprefix(WRAPPED) for key in adapter.weights()}))
    writer.update_config(directory)
    if metadata := ExportMetadata.load(str(adapter.folder)):
        replace(metadata, head_config={}).save(directory)
        if metadata.settings.get("model.quantize"):
            say("The adapter was trained on quantised weights, and is merged into unquantised ones.")
