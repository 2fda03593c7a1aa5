"""From a checkpoint to a plain Hugging Face folder or a PEFT adapter, checked. `final/` is made this way too."""

import json
import os
import re
import shutil
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from functools import cached_property
from pathlib import Path

import torch
import transformers
from safetensors.torch import save_file
from transformers import PreTrainedModel

from trainer.checkpoint import fingerprint, side_files
from trainer.checkpoint.blueprint import MODEL, Blueprint, stored_in_source
from trainer.checkpoint.card import CARD, model_card
from trainer.checkpoint.export_metadata import HEAD_FIELDS, ExportMetadata, select_exported_settings
from trainer.checkpoint.format import Checkpoint
from trainer.checkpoint.merge import dequantize_base, merged_weights
from trainer.checkpoint.source import Originals, dtype_name
from trainer.checkpoint.spot_check import SpotCheck, Verdict
from trainer.checkpoint.weights import DiskNames, Weight, WeightWriter
from trainer.console import say
from trainer.data.render.tokenizer import load_config
from trainer.errors import UserError, first_line
from trainer.files import discard, files_in, publish
from trainer.host import spare_memory
from trainer.model.adapter import CONFIG, SavedAdapter
from trainer.model.load import load_model
from trainer.model.quiet import quietly
from trainer.recipe import ModelConfig, require
from trainer.rounding import rounded

Build = Callable[[ModelConfig], PreTrainedModel]
CPU = torch.device("cpu")


class Export:
    """Some exports read the starting model again: from `source` if that names one, and through `build` if given.

    `device` is where the written model is checked.
    """

    def __init__(
        self, checkpoint: Checkpoint, source: ModelConfig, device: torch.device, build: Build | None = None
    ) -> None:
        self.checkpoint = checkpoint
        self.blueprint = Blueprint.stored_in(checkpoint)
        self.head = self.blueprint.find_head()
        self.spot_check = SpotCheck.stored_in(checkpoint)
        self.device = device
        self.build = build
        self.source = ModelConfig(
            name=source.name or self.blueprint.base,
            revision=source.revision or self.blueprint.revision,
            trust_remote_code=source.trust_remote_code,
        )
        self.compute_dtype: torch.dtype = getattr(torch, self.blueprint.compute_dtype)
        self.stored = stored_in_source(checkpoint)
        self._trained = {key.removeprefix("weights/") for key in checkpoint.state["training"]["trained"]}

    def write(self, folder: Path, merge: bool = False, dtype: torch.dtype | None = None) -> None:
        """Into a new folder. Without a `dtype`, weights have the source's, or fp32 if only that keeps them right."""
        folder.mkdir(parents=True)
        if dtype is None and self.blueprint.needs_fp32:
            dtype = torch.float32
        if not self.blueprint.adapter:
            return self._write_whole(folder, self._saved_weights, dtype)
        # An adapter's folder has no place for what a new head's outputs mean, so such a model is merged too.
        if not merge and self.head.predicts_next:
            return self._write_adapter_alone(folder, dtype)
        try:
            base = self._starting_model()
        except UserError as error:
            if merge:
                raise
            say(f"Writing the adapter alone, without a config.json. To merge it, use export --merge. {error}")
            return self._write_adapter_alone(folder, dtype)
        self._write_adapter(folder / "adapter")
        self._write_merged(folder, base, dtype)
        if merge:
            shutil.rmtree(folder / "adapter")

    @cached_property
    def _metadata(self) -> ExportMetadata:
        history = self.checkpoint.history
        settings = select_exported_settings(history.recipe)
        if not self.blueprint.hub_teacher:
            settings.pop("distill.teacher", None)
        return ExportMetadata(
            settings=settings,
            trainer_class=history.recipe.get("trainer_class"),
            base_name=self.blueprint.base if self.blueprint.revision else None,
            base_fingerprint=self.blueprint.source,
            initial_fingerprint=history.model,
            reference_log_probs=self.blueprint.reference_log_probs,
        )

    # Adapters

    def _write_adapter(self, folder: Path, dtype: torch.dtype | None = None) -> None:
        self._copy_side_files(folder, but="config.json")  # with it, transformers would look here for the base weights
        head_config = {}
        if not self.head.predicts_next:
            config = json.loads((self.checkpoint.folder / MODEL / "config.json").read_bytes())
            head_config = {name: config[name] for name in HEAD_FIELDS if name in config}
            head_config["id2label"] = dict(enumerate(self.blueprint.classes))
        replace(self._metadata, head_config=head_config).save(folder)
        tensors = {}
        for key, name in (self.blueprint.adapter or {}).items():
            group = "weights" if f"weights/{name}" in self.checkpoint.pieces else "buffers"
            tensor = self.checkpoint.tensor(f"{group}/{name}").clone()
            tensors[key] = rounded(tensor, dtype) if dtype and tensor.is_floating_point() else tensor
        save_file(tensors, folder / "adapter_model.safetensors", {"format": "pt"})

    def _write_adapter_alone(self, folder: Path, dtype: torch.dtype | None) -> None:
        self._write_adapter(folder, dtype)

        def load() -> PreTrainedModel:
            return _adapter_in(folder).loaded_onto(self._starting_model(), self.blueprint.rows)

        # Otherwise the base cannot be loaded as the run had it, or only at the cost of a second copy.
        plain_base = self.source.name and not (self.blueprint.quantized or self.blueprint.own_build)
        verdict = None
        if plain_base and not self.blueprint.source_quantized:
            verdict = self._check(load, torch.float32)  # in half precision, PEFT rounds small outputs away
        if verdict and verdict.falls_short:
            say(f"The written adapter differs from the model that was evaluated: it {verdict}.")
        note = "It was trained on quantised weights, and evaluated on them." if self.blueprint.quantized else ""
        if unportable := _describe_unportable_weights(_adapter_in(folder), self.blueprint.adapter or {}):
            say(f"The adapter has {unportable}, which vLLM or llama.cpp may refuse. For those, use export --merge.")
        self._write_card(folder, verdict, exact=dtype in (None, torch.float32), is_adapter=True, note=note)

    def _write_merged(self, folder: Path, base: PreTrainedModel, dtype: torch.dtype | None) -> None:
        model = _adapter_in(folder / "adapter").loaded_onto(base, self.blueprint.rows)
        if self.spot_check and self.spot_check.trained is None and not self.blueprint.quantized:
            trained = self.spot_check.outputs_of(model, self.head, torch.float32, self.device)
            self.spot_check = replace(self.spot_check, trained=trained)
        changed = set((self.blueprint.adapter or {}).values())
        self._write_whole(folder, lambda: merged_weights(model, changed), dtype)

    def _starting_model(self) -> PreTrainedModel:
        """In the source's dtype and unquantised, on the host."""
        blueprint = self.blueprint
        name = self.source.name
        require(name, "The adapter was trained on a model without a name. Give --model.name a folder with that model.")
        require(self.build or not blueprint.own_build, "A subclass built the model. Export through its recipe file.")
        config = load_config(self.source)
        if self.build:
            base = self.build(self.source)
        else:
            dtype = getattr(torch, blueprint.dtype)
            base = load_model(self.source, config, self.head, blueprint.classes, dtype, CPU, blueprint.architecture)
        base = dequantize_base(base, name)

        wanted = fingerprint.without_adapter(self.checkpoint.history.model)
        found = [fingerprint.source_fingerprint(config.name_or_path, self.source.revision)]
        if not blueprint.quantized:
            # A model that was passed in with its adapter is known by its frozen weights alone.
            trained = {name.replace(".base_layer", "") for name in self._trained}
            found += [fingerprint.weights_fingerprint(base), fingerprint.weights_fingerprint(base, but=trained)]
        comparable = [entry for entry in found if fingerprint.kind_of(entry) == fingerprint.kind_of(wanted)]
        same = wanted in comparable or not comparable
        require(same, f"{name} is not the model that the adapter was trained on. Give that one as --model.name.")
        return base

    # Whole models

    def _saved_weights(self) -> Iterator[Weight]:
        keys = [key for key in self.checkpoint.pieces if key.startswith(("weights/", "buffers/"))]
        for key in sorted(keys, key=lambda key: key.partition("/")[2]):
            group, _, name = key.partition("/")
            yield Weight(name, self.checkpoint.tensor(key), trained=name in self._trained, is_buffer=group == "buffers")

    def _write_whole(self, folder: Path, weights: Callable[[], Iterator[Weight]], dtype: torch.dtype | None) -> None:
        exact = self._write_files(folder, weights(), dtype)
        self._metadata.save(folder)
        verdict = self._check_whole(folder, dtype)
        half_precision_merge = self.blueprint.adapter and self.compute_dtype != torch.float32
        if verdict and verdict.falls_short and verdict.kept > 1 and half_precision_merge:
            reason = "Unmerged and in half precision, an adapter's smallest outputs round away"
            say(f"The merged model differs from the one that was evaluated: it {verdict}. {reason}.")
        elif verdict and verdict.falls_short:
            written = dtype_name(dtype or self.blueprint.dtype)
            say(f"In {written}, the written model falls short of the trained one: it {verdict}.")
            if self.blueprint.quantized:
                say("The adapter was trained on quantised weights, and is merged into unquantised ones.")
            elif dtype is None and (written != "float32" or self._stated_dtype(folder) != written):
                verdict = self._try_fp32(folder, weights(), verdict)
        self._write_card(folder, verdict, exact and not self.blueprint.quantized, is_adapter=False)

    def _try_fp32(self, folder: Path, weights: Iterator[Weight], verdict: Verdict) -> Verdict:
        """Replaces the model in `folder` if that cures it. Returns the verdict on the one that is left."""
        wider = folder / "fp32"
        self._write_files(wider, weights, torch.float32)
        second = self._check_whole(wider, torch.float32)
        if second and not second.falls_short:
            say("In float32 it does not, so it is written in that. For another dtype, use export --dtype.")
            for path in list(folder.glob("model*.safetensors*")):
                path.unlink()
            publish(wider, folder)
            verdict = second
        discard(wider)
        return verdict

    def _write_files(self, folder: Path, weights: Iterator[Weight], dtype: torch.dtype | None) -> bool:
        """Says whether every trained value is written as it is."""
        self._copy_side_files(folder, but=CONFIG)
        originals = Originals(os.path.expanduser(self.source.name or ""), self.blueprint.source, self.stored)
        writer = WeightWriter(self.blueprint, self._names, originals, dtype)
        writer.write(folder, weights)
        writer.update_config(folder)
        return writer.exact

    def _stated_dtype(self, folder: Path) -> str:
        with side_files.edited(folder / "config.json") as config:
            return config.get("dtype") or config.get("torch_dtype") or self.blueprint.dtype

    @cached_property
    def _model_class(self) -> type[PreTrainedModel] | None:
        kind = getattr(transformers, self.blueprint.architecture or "", None)
        return kind if isinstance(kind, type) and issubclass(kind, PreTrainedModel) else None

    @cached_property
    def _names(self) -> DiskNames:
        if self._model_class is None:
            return DiskNames(self.stored, None)
        config = self._model_class.config_class.from_pretrained(self.checkpoint.folder / MODEL)
        with torch.device("meta"):
            return DiskNames(self.stored, self._model_class(config))

    def _copy_side_files(self, folder: Path, but: str) -> None:
        for name, path in files_in(self.checkpoint.folder / MODEL).items():
            if name != but:
                (folder / name).parent.mkdir(parents=True, exist_ok=True)
                shutil.copyfile(path, folder / name)

    # The check

    def _check_whole(self, folder: Path, dtype: torch.dtype | None) -> Verdict | None:
        kind = self._model_class
        if kind is None and not self.source.trust_remote_code:
            say("The written model is not checked, since its class is not one of transformers' own.")
            return None
        kind = kind or getattr(transformers, self.head.auto_class)
        options = {} if self._model_class else {"trust_remote_code": True}
        # Computing in another half precision would round the weights a second time.
        same_dtype = dtype_name(dtype or self.blueprint.dtype) == self.blueprint.compute_dtype
        compute_dtype = self.compute_dtype if same_dtype else torch.float32
        return self._check(lambda: kind.from_pretrained(folder, use_kernels=False, **options), compute_dtype)

    def _check(self, load: Callable[[], PreTrainedModel], dtype: torch.dtype) -> Verdict | None:
        if not (self.spot_check and self.spot_check.starting and self.spot_check.trained):
            return None
        # Loaded weights are views of their files, but for those that transformers fuses.
        copied = sum(self.stored[key].size for key in self._names.converted) * dtype.itemsize
        if copied > spare_memory():
            say(f"The written model is not checked, since loading it takes {copied / 2**30:.1f} GiB of host memory.")
            return None
        transformers.logging.disable_progress_bar()
        try:
            with quietly():
                outputs = self.spot_check.outputs_of(load(), self.head, dtype, self.device)
        except Exception as error:  # the files may still serve, and the checkpoint does
            say(f"The written model is not checked, since it did not load and run: {first_line(error)}")
            return None
        verdict = self.spot_check.judge(outputs, self.compute_dtype)
        if not verdict.falls_short:
            count = len(self.spot_check.samples)
            samples = "1 sample" if count == 1 else f"{count} samples"
            say(f"Loaded again and run on {samples}, the written model {verdict}.")
        return verdict

    def _write_card(self, folder: Path, verdict: Verdict | None, exact: bool, is_adapter: bool, note: str = "") -> None:
        if verdict and verdict.falls_short:
            note = f"This is not quite the model that was trained and evaluated: it {verdict}."
        has_scores = not verdict.falls_short if verdict else exact
        card = model_card(self.blueprint, self.checkpoint.history, self.head, is_adapter, has_scores, note)
        (folder / CARD).write_text(card, "utf-8")


def _describe_unportable_weights(adapter: SavedAdapter, keys: Iterable[str]) -> str | None:
    """Serving tools reliably load only the low-rank matrices of linear layers."""
    if getattr(adapter.config, "target_parameters", None):
        return "expert weights"
    if other_keys := [key for key in keys if not re.search(r"\.lora_[AB]\.weight$", key)]:
        has_embeddings = any(re.search("embed|lm_head|trainable_tokens", key) for key in other_keys)
        return "embedding weights" if has_embeddings else f"weights other than LoRA matrices, such as {other_keys[0]}"
    return None


def _adapter_in(folder: Path) -> SavedAdapter:
    adapter = SavedAdapter.named(str(folder))
    assert adapter
    return adapter
