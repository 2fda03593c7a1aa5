"""Finds pictures again in the data that holds their bytes, since the cache keeps no pixels."""

import tempfile
import threading
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import IO, Any

from trainer.data.pictures.files import DATA_URL, digest_of_content, origin_of
from trainer.data.read.files import read_file
from trainer.data.read.options import ReadOptions
from trainer.data.read.records import BadRecord, Place
from trainer.data.read.sources import Source
from trainer.errors import UserError
from trainer.files import writing


class Embedded:
    """A data set gives any row at once. A file does not, so its pictures are copied to a temporary file first."""

    def __init__(self, sources: Sequence[Source], options: ReadOptions) -> None:
        datasets = {source.name: source for source in sources if source.dataset is not None}
        self._dataset = cache(lambda name: datasets[name].plain_dataset() if name in datasets else None)
        self._options = options
        self._lock = threading.Lock()
        self._copies: IO[bytes] | None = None
        self._copied_files: set[str] = set()
        self._spans: dict[str, tuple[int, int]] = {}  # by digest, the offset and size of a copy

    def __call__(self, place: Place, digest: str) -> bytes:
        """Any thread may call this."""
        with self._lock:
            dataset = self._dataset(place.file)
            candidates = self._copy_of(place.file, digest) if dataset is None else _contents(dataset[place.line - 1])
            found = next((content for content in candidates if digest_of_content(content) == digest), None)
        if found is None:
            raise UserError(f"{place}: its picture has changed since the data was prepared. Put it back.")
        return found

    def _copy_of(self, path: str, digest: str) -> Iterator[bytes]:
        with writing(Path(tempfile.gettempdir())):
            self._copies = self._copies or tempfile.TemporaryFile()  # noqa: SIM115
            if digest not in self._spans and path not in self._copied_files:
                self._copy(path, self._copies)
        if digest in self._spans:
            offset, size = self._spans[digest]
            self._copies.seek(offset)
            yield self._copies.read(size)

    def _copy(self, path: str, copies: IO[bytes]) -> None:
        offset = copies.seek(0, 2)
        for _, record in read_file(path, self._options):
            for content in _contents(record):
                digest = digest_of_content(content)
                if digest not in self._spans:
                    self._spans[digest] = (offset, len(content))
                    offset += copies.write(content)
        self._copied_files.add(path)


def _contents(value: Any) -> Iterator[bytes]:
    """All in a record that may be a picture's file."""
    if isinstance(value, bytes):
        yield value
    elif isinstance(value, dict | list):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _contents(item)
    elif isinstance(value, str):
        # A table holds messages as JSON text, where pandas escapes each slash.
        for url in DATA_URL.finditer(value.replace("\\/", "/").replace("\\n", "\n")):
            with suppress(BadRecord):
                yield from _contents(origin_of(url[0]))
