"""What a model needs beside the ids to read rows with pictures.

On the fast path the model's forward pass is handed features in place of pixels, and only the rows that its
placeholders stand for. So a row can hold part of a picture, and samples can share one.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers import PreTrainedModel

from trainer.batch import Picture, PictureInputs, Sample
from trainer.data.pictures.processor import GRID, Processor
from trainer.host import spare_memory
from trainer.model.patches import Patches
from trainer.model.vision.features import Features
from trainer.model.vision.pixels import Job, Pixels
from trainer.model.vision.tower import Tower

CACHE_SHARE = 0.25  # of the host's spare memory, at most


class Vision:
    """The probe sets `fast` and `two_way`."""

    def __init__(self, stock: PreTrainedModel, processor: Processor, device: torch.device, dtype: torch.dtype) -> None:
        self.processor = processor
        self.fast = False  # or else the model gets pixels, and runs its tower itself
        self.two_way: tuple[int | None, ...] = ()  # the windows of the layers in which pictures attend both ways
        self._pixels = Pixels(processor)
        self._tower = Tower(stock, device, dtype)
        self.features = Features(self._tower, self._pixels)

    def start_caching(self) -> None:
        """After the probe, whose pictures would only take room."""
        asked = self.processor.settings.picture_cache_gib * 2**30
        self.features.start_caching(min(asked, CACHE_SHARE * spare_memory()))

    def lay_out(self, samples: Sequence[Sample], input_ids: Tensor, owners: Tensor, places: Tensor) -> PictureInputs:
        """On the host. For each of the [rows, length] positions: its sample or -1, and its place in that sample."""
        keywords = self.processor.token_types(input_ids)
        if not self.fast:
            return PictureInputs((), torch.empty(0), keywords, tuple(sample.pictures for sample in samples))
        starts = torch.tensor([0, *map(len, samples)]).cumsum(0)
        tokens = torch.where(owners >= 0, starts[owners] + places, 0)  # among all the samples' tokens
        if hasattr(self._tower.body, "get_rope_index"):
            keywords["position_ids"] = torch.cat(list(map(self._positions, samples)), dim=1)[:, tokens]
        needed = tokens[(input_ids == self.processor.placeholder) & (owners >= 0)].numpy()
        pictures, rows = self._feature_rows(samples, needed)
        return PictureInputs(pictures, torch.from_numpy(rows), keywords)

    def _positions(self, sample: Sample) -> Tensor:
        """[axes, tokens] by the model's own rule."""
        ids = torch.tensor(sample.input_ids)[None]
        grids = torch.tensor([picture.grid for picture in sample.pictures]) if sample.pictures else None
        positions, _ = self._tower.body.get_rope_index(ids, **self.processor.token_types(ids), **{GRID: grids})
        return positions[:, 0]

    def _feature_rows(self, samples: Sequence[Sample], needed: np.ndarray) -> tuple[tuple[Picture, ...], np.ndarray]:
        """The pictures that some placeholders belong to, and each placeholder's row among their features."""
        placeholders = np.flatnonzero(np.concatenate([s.input_ids for s in samples]) == self.processor.placeholder)
        every = [picture for sample in samples for picture in sample.pictures]
        bounds = np.cumsum([0, *(picture.tokens for picture in every)])
        numbers = np.searchsorted(placeholders, needed)
        which = np.searchsorted(bounds, numbers, side="right") - 1
        used = {every[index].digest: every[index] for index in np.unique(which)}
        offsets = dict(zip(used, np.cumsum([0, *(picture.tokens for picture in used.values())]), strict=False))
        first_rows = np.array([offsets.get(picture.digest, 0) for picture in every])
        return tuple(used.values()), first_rows[which] + numbers - bounds[which]

    def expect(self, passes: Sequence[PictureInputs], later: Sequence[PictureInputs] = ()) -> None:
        """Before passes that each end with `release`. Those that come `later` are decoded ahead too."""
        self.features.expect(picture for inputs in passes for picture in inputs.pictures)
        jobs: list[Job] = []
        for inputs in (*passes, *later):
            jobs += [[[picture]] for picture in inputs.pictures if not self.features.is_cached(picture)]
            jobs += [inputs.by_row] if inputs.by_row else []
        self._pixels.expect(jobs)

    def release(self, inputs: PictureInputs) -> None:
        self.features.release(inputs.pictures)

    @contextmanager
    def keywords(self, inputs: PictureInputs) -> Iterator[dict[str, Any]]:
        """For a forward pass inside the block. `inputs` are on the device."""
        keywords = dict(inputs.keywords)
        with Patches() as patches:
            if inputs.by_row:
                keywords |= self._tower.on_device(self._pixels.take(inputs.by_row))
            elif inputs.pictures:
                tables = [table.index_select(0, inputs.feature_rows) for table in self.features(inputs.pictures)]
                output = self._tower.output(tables)
                patches.set(self._tower.body, "get_image_features", lambda *_, **__: output)
                keywords["pixel_values"] = tables[0].new_zeros(1)  # only there to be asked for
            yield keywords

    def stock_inputs(self, sample: Sample) -> dict[str, Tensor]:
        """What the processor gives for one sample, beside its ids."""
        types = self.processor.token_types(torch.tensor(sample.input_ids)[None])
        return self._tower.on_device(types | self.processor.pixel_inputs([sample.pictures]))
