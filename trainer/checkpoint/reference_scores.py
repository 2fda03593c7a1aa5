"""The reference model of an export whose task compares with the initial model, as DPO does."""

import hashlib
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from trainer.batch import Sample, distinct_ids, on_device
from trainer.checkpoint import fingerprint
from trainer.checkpoint.export_metadata import ExportMetadata, is_different_model, load_run_history
from trainer.errors import UserError
from trainer.model.adapter import SavedAdapter
from trainer.recipe import ModelConfig
from trainer.tasks.reference import Reference


class StoredReference(Reference):
    """Log-probabilities that the run computed, so the reference model is not loaded."""

    def __init__(self, samples: Sequence[Sample], log_probs: Sequence[float]) -> None:
        super().__init__()
        self._log_probs_by_hash = dict(zip(map(_hash_sample, samples), log_probs, strict=True))

    def __call__(self, samples: Sequence[Sample], device: torch.device) -> Tensor:
        return on_device(torch.tensor([self._log_probs_by_hash[_hash_sample(sample)] for sample in samples]), device)

    def compute(self, *arguments: Any, **options: Any) -> None:
        """All values are already known."""


def hash_samples(samples: Iterable[Sample]) -> str:
    """One digest for the entire set, so that a published digest cannot confirm a guess of a single record."""
    return hashlib.sha256(b"".join(map(_hash_sample, samples))).hexdigest()


def _hash_sample(sample: Sample) -> bytes:
    token_ids = np.stack([distinct_ids(sample.input_ids, sample.pictures), sample.labels])
    return hashlib.sha256(token_ids.astype(np.int64).tobytes()).digest()


def find_initial_model(model: ModelConfig, metadata: ExportMetadata | None) -> ModelConfig | None:
    """Returns the settings that load the model from which `model` was trained, or None if it is not an export."""
    history = load_run_history(model.name)
    adapter = SavedAdapter.named(model.name, model.revision)
    expected = metadata.initial_fingerprint if metadata else history.get("model")
    continued_adapter = bool(expected and fingerprint.without_adapter(expected) != expected)

    candidates = []
    if history and history["recipe"]["model"]["name"]:
        candidates.append(_get_run_model(history["recipe"], model))
    if adapter and not continued_adapter:
        candidates.append(adapter.base(model))
    if metadata and metadata.base_name and not continued_adapter:
        candidates.append(replace(model, name=metadata.base_name, revision=fingerprint.revision_in(expected or "")))
    for candidate in candidates:
        if not _has_changed(candidate, expected):
            return candidate
    if metadata or candidates:
        raise UserError(
            f"This task compares {model.name} with the model that it was trained from, which has moved or changed. "
            "Give that model's name or directory with evaluate --reference."
        )
    return None


def _has_changed(model: ModelConfig, expected_fingerprint: str | None) -> bool:
    if not expected_fingerprint:
        return False
    if adapter := SavedAdapter.named(model.name, model.revision):
        base_fingerprint = fingerprint.without_adapter(expected_fingerprint)
        return fingerprint.with_adapter(base_fingerprint, adapter.folder) != expected_fingerprint
    is_missing = not fingerprint.revision_in(expected_fingerprint) and not Path(model.name or "").expanduser().is_dir()
    return is_missing or is_different_model(model, expected_fingerprint)


def _get_run_model(run_recipe: Mapping[str, Any], model: ModelConfig) -> ModelConfig:
    """A relative `model.name` is resolved from the run's working directory, which a relative `output_dir` implies."""
    name = run_recipe["model"]["name"]
    output_directory = Path(run_recipe["output_dir"]).expanduser()
    if not output_directory.is_absolute():
        run_directory = Path(model.name or "").expanduser().resolve().parent
        directory = run_directory.joinpath(*[".."] * len(output_directory.parts), name).resolve()
        name = str(directory) if directory.is_dir() else name
    return replace(model, name=name, revision=run_recipe["model"]["revision"])
