"""Each sample's log-probability under the starting model. It is computed once, so no second model is needed."""

import hashlib
import json
from collections.abc import Iterable, Sequence
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from trainer.batch import Sample, distinct_ids, on_device
from trainer.console import say
from trainer.engine.engine import Engine
from trainer.files import write_text


class Reference:
    def __init__(self) -> None:
        self._log_probs: dict[str, float] = {}

    def __call__(self, samples: Sequence[Sample], device: torch.device) -> Tensor:
        """[samples] summed log-probabilities."""
        return on_device(torch.tensor([self._log_probs[_key(sample)] for sample in samples]), device)

    def compute(self, engine: Engine, groups: Iterable[Sequence[Sample]], path: Path) -> None:
        """Scores the groups that the file lacks. The model must hold its starting weights. All ranks call this."""
        kept: dict[str, float] = engine.mesh.on_first(lambda: json.loads(path.read_text()) if path.exists() else {})
        missing = {}
        for group in groups:
            keys = tuple(map(_key, group))
            if not all(key in kept for key in keys):
                missing[keys] = group
        self._log_probs = kept
        if not missing:
            return
        samples = [sample for group in missing.values() for sample in group]
        say(f"Scoring {len(samples):,} answers under the reference model.")
        log_probs = -engine.score(samples).losses
        self._log_probs = dict(zip(map(_key, samples), log_probs.tolist(), strict=True)) | kept
        engine.mesh.on_first(lambda: write_text(path, json.dumps(self._log_probs)))


def _key(sample: Sample) -> str:
    content = np.stack([distinct_ids(sample.input_ids, sample.pictures), sample.labels]).astype(np.int64).tobytes()
    return hashlib.blake2b(content, digest_size=12).hexdigest()
