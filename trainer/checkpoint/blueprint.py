"""All of a model but its weights. Each checkpoint holds this, so an export needs neither trainer nor data."""

import copy
import json
import tempfile
from collections import Counter
from dataclasses import asdict, dataclass, field, fields
from pathlib import Path

import torch
from transformers import GenerationConfig, PretrainedConfig, PreTrainedModel, PreTrainedTokenizerBase

from trainer.checkpoint import side_files
from trainer.checkpoint.fingerprint import REVISION, revision_in, source_fingerprint
from trainer.checkpoint.format import Checkpoint
from trainer.checkpoint.reference_scores import hash_samples
from trainer.checkpoint.source import Stored, dtype_name, source_folder, stored_weights
from trainer.checkpoint.system_prompt import add_default_system_prompt
from trainer.data.pictures.processor import placeholder_of
from trainer.files import files_in, writing
from trainer.model.adapter import adapter_keys
from trainer.model.heads import ClassHead, Head
from trainer.model.hub import is_hub_name
from trainer.model.peft_methods import require_trainable_adapters
from trainer.recipe import require
from trainer.state import Job, Training

MODEL = "model"  # the checkpoint's folder for an export's side files
STORED = "source_weights.json"
FLOAT_DTYPES = ("bfloat16", "float16", "float32")


@dataclass(frozen=True)
class Blueprint:
    """What an export needs beside the files.

    Attributes:
        base: The starting model's name, or its folder.
        dtype: That of most of the source's weights.
        quantized: The run held frozen weights in fewer bits.
        own_build: A subclass built the model.
        architecture: The class, if transformers has it.
        rows: The vocabulary's size.
        adapter: Each key of PEFT's file, and the weight that it holds.
        compute_dtype: The run's.
        source: A fingerprint of the files that `STORED` describes.
        same_class: The source is of the class that was trained, so the export takes over its names.
        source_quantized: The source's files are.
        needs_fp32: Half precision cannot hold the model's outputs.
        sees: The model reads pictures.
        hub_teacher: `distill.teacher`, if it is a Hub name and not a local path.
        reference_log_probs: See `ExportMetadata`.
    """

    base: str
    revision: str | None
    dtype: str
    quantized: bool
    own_build: bool
    architecture: str | None
    rows: int
    classes: list[str]
    stop_tokens: list[int]
    adapter: dict[str, str] | None
    head: str
    compute_dtype: str = "float32"
    source: str | None = None
    same_class: bool = False
    source_quantized: bool = False
    needs_fp32: bool = False
    sees: bool = False
    hub_teacher: str | None = None
    reference_log_probs: dict[str, list[float]] = field(default_factory=dict)

    @classmethod
    def stored_in(cls, checkpoint: Checkpoint) -> "Blueprint":
        stored = checkpoint.state["model"]
        known = {entry.name: stored[entry.name] for entry in fields(cls) if entry.name in stored}
        known.setdefault("head", ClassHead.name if stored["classes"] else Head.name)  # not every checkpoint names it
        return cls(**known)

    def find_head(self) -> Head:
        kinds = [Head]
        for kind in kinds:
            kinds += kind.__subclasses__()
        named = [kind for kind in kinds if kind.name == self.head]
        require(named, f"The model has the head {self.head!r}, which is your own. Export through its recipe file.")
        return named[0]()


def stored_in_source(checkpoint: Checkpoint) -> dict[str, Stored]:
    path = checkpoint.folder / STORED
    entries = json.loads(path.read_bytes()) if path.exists() else {}
    return {key: Stored(**entry) for key, entry in entries.items()}


def draw_up(job: Job, training: Training, fingerprint: str) -> tuple[Blueprint, dict[str, bytes]]:
    """Also returns the files that go into each checkpoint, by their path there."""
    model = training.model
    stock = training.engine.network.stock
    kind = next(kind for kind in type(stock).__mro__ if not kind.__name__.startswith("FSDP"))
    adapters = list(getattr(model, "peft_config", ()))
    require(len(adapters) < 2, f"The model has the adapters {', '.join(adapters)}. Merge or delete all but one.")
    require_trainable_adapters(model)

    name = stock.config.name_or_path
    is_local = bool(name) and Path(name).is_dir()
    base = str(Path(name).resolve()) if is_local else name
    revision = revision_in(fingerprint)
    source = source_folder(base, revision, "config.json")
    source_config = json.loads((source / "config.json").read_bytes()) if source else {}
    stored = stored_weights(source) if source else {}
    architectures = source_config.get("architectures")
    same_class = kind.__name__ in architectures if architectures else job.task.head.predicts_next
    source_identity = None
    if source:
        source_identity = source_fingerprint(base) if is_local else REVISION + source.name

    blueprint = Blueprint(
        base=base,
        revision=revision,
        dtype=find_commonest_dtype(stored) or dtype_name(job.config.dtype or torch.float32),
        quantized=any(parameter.element_size() == 1 for parameter in stock.parameters()),
        own_build=job.own_build,
        architecture=kind.__name__ if kind.__module__.startswith("transformers.") else None,
        rows=stock.config.get_text_config().vocab_size,
        classes=job.data.classes,
        stop_tokens=job.data.stop_tokens,
        adapter=_adapter_keys(job, model) if adapters else None,
        head=job.task.head.name,
        compute_dtype=dtype_name(training.engine.network.dtype),
        source=source_identity,
        same_class=same_class and source is not None and side_files.describes(source, stock.config),
        source_quantized="quantization_config" in source_config,
        needs_fp32=job.task.needs_fp32,
        sees=job.task.head.predicts_next and placeholder_of(stock.config) is not None,
        hub_teacher=job.recipe.distill.teacher if is_hub_name(job.recipe.distill.teacher) else None,
        reference_log_probs=_collect_reference_log_probs(job),
    )
    with writing(Path(tempfile.gettempdir())), tempfile.TemporaryDirectory() as scratch:
        _write_side_files(Path(scratch), source, job, stock, kind, blueprint)
        if adapters:
            adapter = copy.deepcopy(model.peft_config[adapters[0]])
            adapter.base_model_name_or_path = base or None
            adapter.revision = revision or adapter.revision
            adapter.inference_mode = True
            adapter.save_pretrained(scratch)
        files = {f"{MODEL}/{name}": path.read_bytes() for name, path in files_in(Path(scratch)).items()}
    files[STORED] = json.dumps({key: asdict(entry) for key, entry in stored.items()}).encode()
    return blueprint, files


def _collect_reference_log_probs(job: Job) -> dict[str, list[float]]:
    if not job.task.uses_reference or job.task.on_policy or not job.data.evals:
        return {}
    samples = [sample for eval_samples in job.data.evals.values() for sample in eval_samples]
    return {hash_samples(samples): job.task.reference(samples, torch.device("cpu")).tolist()}


def find_commonest_dtype(stored: dict[str, Stored]) -> str | None:
    sizes: Counter[str] = Counter()
    for entry in stored.values():
        if entry.dtype in FLOAT_DTYPES:
            sizes[entry.dtype] += entry.size
    return max(sizes, key=sizes.__getitem__, default=None)


def _adapter_keys(job: Job, model: PreTrainedModel) -> dict[str, str]:
    """New embedding rows of our own adapters are trainable tokens. A user's adapter may need the whole table."""
    if job.adapter:
        return adapter_keys(model, whole_tables=False, also=job.adapter.weights().keys())
    return adapter_keys(model, whole_tables=not job.recipe.model.lora)


def _write_side_files(
    folder: Path, source: Path | None, job: Job, stock: PreTrainedModel, kind: type, blueprint: Blueprint
) -> None:
    config = copy.deepcopy(stock.config)
    config.architectures = [kind.__name__]
    for part in (config, *(getattr(config, name, None) for name in config.sub_configs)):
        if part is not None:
            part.dtype = blueprint.dtype
    tokenizer = job.tokenizer
    generation = None
    if job.task.head.predicts_next:
        generation = copy.deepcopy(getattr(stock, "generation_config", None) or GenerationConfig())
        tokenizer = _stop_where_trained(job.data.stop_tokens, generation, config, tokenizer)
        if job.recipe.data.system:
            tokenizer = add_default_system_prompt(tokenizer, job.recipe.data.system)
    elif tokenizer.pad_token is None and getattr(config, "pad_token_id", None) is not None:
        tokenizer = copy.deepcopy(tokenizer)
        tokenizer.pad_token_id = config.pad_token_id  # a pipeline needs it to make batches

    side_files.write_config(folder, source, stock, config)
    if generation is not None:
        side_files.write_generation(folder, generation)
    revision = blueprint.revision if tokenizer.name_or_path == blueprint.base else None
    tokenizer_source = source_folder(tokenizer.name_or_path, revision, "tokenizer_config.json")
    tokenizer_source = tokenizer_source or source_folder(tokenizer.name_or_path, revision, "vocab.txt")
    side_files.write_tokenizer(folder, tokenizer_source, tokenizer)
    if job.processor:
        side_files.write_processor(folder, job.processor.stock)


def _stop_where_trained(
    stops: list[int], generation: GenerationConfig, config: PretrainedConfig, tokenizer: PreTrainedTokenizerBase
) -> PreTrainedTokenizerBase:
    """Changes the two configs, and returns the tokenizer or a changed copy.

    Some tools read the end token from the generation config, some from the config, and some from the tokenizer.
    """
    known = generation.eos_token_id
    if not isinstance(known, list):
        known = [] if known is None else [known]
    if set(stops) <= set(known):
        return tokenizer
    generation.eos_token_id = list(dict.fromkeys([*stops, *known]))
    if generation.pad_token_id is None:
        generation.pad_token_id = tokenizer.pad_token_id
    if set(stops) & set(known):
        return tokenizer
    for part in (config, config.get_text_config()):
        if hasattr(part, "eos_token_id"):
            part.eos_token_id = stops[0]
    if tokenizer.eos_token_id in stops:
        return tokenizer
    tokenizer = copy.deepcopy(tokenizer)
    if tokenizer.eos_token and isinstance(tokenizer.chat_template, str) and "eos_token" in tokenizer.chat_template:
        # The template must go on writing what was trained.
        old_end = json.dumps(tokenizer.eos_token, ensure_ascii=False)
        tokenizer.chat_template = f"{{%- set eos_token = {old_end} %}}{tokenizer.chat_template}"
    tokenizer.eos_token_id = stops[0]
    return tokenizer
