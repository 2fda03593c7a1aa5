"""Puts a conversation's pictures into its samples."""

import copy
import os
from collections.abc import Collection, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from trainer.batch import IGNORED, Picture, Sample
from trainer.data.pictures.files import (
    Origin,
    content_of,
    decoded,
    digest_of_content,
    name_of,
    origin_of,
    read_again,
    stamp,
)
from trainer.data.pictures.processor import Expansion, Processor, made_up_images
from trainer.data.read.records import BadRecord
from trainer.data.render.encoder import Encoder, Pieces
from trainer.data.render.template import Template
from trainer.errors import UserError

MOST_THREADS = 16


@dataclass(frozen=True)
class Checked:
    """A picture that decodes, and that the processor takes."""

    origin: Origin
    digest: str
    expansion: Expansion


@dataclass(frozen=True)
class Illustrated:
    """A sample's text, which has the chat template's mark for each of its pictures."""

    processor: Processor
    pieces: Pieces
    pictures: Sequence[Future[Checked]]

    def expanded(self) -> Pieces:
        """Waits for the pictures. Marks are replaced as text, since an expansion can merge with what it touches."""
        texts = (picture.result().expansion.text for picture in self.pictures)
        expanded = []
        for text, trained in self.pieces:
            first, *rest = text.split(self.processor.mark)
            expanded.append((first + "".join(next(texts) + after for after in rest), trained))
        return expanded

    def located(self, sample: Sample) -> Sample:
        """The tokenized sample with its pictures, which are never targets."""
        places = np.flatnonzero(sample.input_ids == self.processor.placeholder)
        checked = [picture.result() for picture in self.pictures]
        if len(places) != sum(picture.expansion.tokens for picture in checked):
            raise BadRecord("a message contains the model's own token for pictures. Remove it.")
        labels = sample.labels.copy()
        pictures = []
        for entry in checked:
            own, places = np.split(places, [entry.expansion.tokens])
            picture = Picture(
                digest=entry.digest,
                start=int(own[0]),
                end=int(own[-1]) + 1,
                tokens=len(own),
                grid=entry.expansion.grid,
                path=entry.origin if isinstance(entry.origin, str) else "",
                read=partial(read_again, entry.origin, entry.digest),
            )
            labels[picture.start : picture.end] = IGNORED
            pictures.append(picture)
        return replace(sample, labels=labels, pictures=tuple(pictures))


class Checker:
    """Decodes each picture once, in threads, so that a damaged one shows before the weights load."""

    def __init__(self, processor: Processor) -> None:
        _ = processor.stock
        self._processor = processor
        self._pool = ThreadPoolExecutor(min(os.cpu_count() or 1, MOST_THREADS))
        self._expansions: dict[str, Expansion] = {}  # by digest

    def __call__(self, origin: Origin) -> Future[Checked]:
        return self._pool.submit(self._check, origin)

    def _check(self, origin: Origin) -> Checked:
        content = content_of(origin)
        digest = digest_of_content(content)
        if digest not in self._expansions:
            image = decoded(content, name_of(origin), self._processor.settings.image_background)
            self._expansions[digest] = self._processor.expansion(image)
        return Checked(origin, digest, self._expansions[digest])


class Illustrator:
    """For conversations with pictures. A processor can have a chat template of its own, which inference then uses."""

    def __init__(
        self, processor: Processor, words: Collection[str], stamps: dict[str, list[int] | None], image_root: str | None
    ) -> None:
        """`words` are the template's. Each file that a record names is noted in `stamps`."""
        self._processor = processor
        self._checker = Checker(processor)
        self._stamps = stamps
        self._image_root = image_root
        tokenizer = copy.copy(processor.tokenizer)
        tokenizer.chat_template = processor.stock.chat_template or tokenizer.chat_template
        self.template = Template(tokenizer, words, processor.mark)
        if not self.template.writes_pictures():
            raise UserError(
                f"the record has a picture, and the chat template does not write {processor.mark} for it. "
                "Use the model's own template, or give data.chat_template one that does."
            )

    def __call__(self, samples: list[Pieces], pictures: list[Any]) -> list[Illustrated]:
        """A sample that ends early in the conversation has only its first pictures."""
        background = self._processor.settings.image_background
        origins = [origin_of(picture, self._image_root, background) for picture in pictures]
        for origin in origins:
            if isinstance(origin, str) and origin not in self._stamps:
                self._stamps[origin] = stamp(origin)
        checked = list(map(self._checker, origins))
        illustrated = []
        for pieces in samples:
            count = sum(text.count(self._processor.mark) for text, _ in pieces)
            illustrated.append(Illustrated(self._processor, pieces, checked[:count]))
        return illustrated


def made_up_sample(processor: Processor, pictures: int) -> Sample:
    """For probes."""
    checked = list(map(Checker(processor), map(origin_of, made_up_images(pictures))))
    prompt = "Look at " + " and ".join([processor.mark] * pictures)
    answer = " What do these show? Only noise, in many colours."
    text = Illustrated(processor, [(prompt, False), (answer, True)], checked)
    (sample,) = Encoder(processor.tokenizer).encode([text.expanded()])
    return text.located(sample)
