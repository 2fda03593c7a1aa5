"""Tokenized samples on disk: flat arrays that are written as a stream and read memory-mapped.

An extra with a number for each token is one more such array, with zeros where a sample lacks it. Each sample with
extras also has a JSON object, which holds its own values and, as a list, the dtype of each of its arrays.
A tuple is a text's several classes. It stands there in an object, by the numbers that they had when written.
A sample's pictures are a JSON list too, which says where their pixels are.
"""

import hashlib
import json
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import DTypeLike

from trainer.batch import Picture, Sample, distinct_ids
from trainer.data.pictures.embedded import Embedded
from trainer.data.pictures.files import read_again
from trainer.data.read.records import Place

_CHUNK = 1 << 18  # tokens that are written or scanned at once
_FORMAT_1_EXTRA = "token_type_ids"  # stored runs hashed it as bytes, and as zeros where it was missing
_UNHASHED_EXTRA = "raw_reference"  # derived from the `record` extra, which is hashed


class _Row(NamedTuple):
    length: int
    targets: int
    group: int
    part: int
    file: int
    line: int
    extras_size: int  # bytes of JSON
    hash: int
    pictures: int
    picture_tokens: int
    pictures_size: int  # bytes of JSON


_INDEX = np.dtype([(name, np.int64) for name in _Row._fields])


def _mapped(path: Path, dtype: DTypeLike) -> np.ndarray:
    return np.asarray(np.memmap(path, dtype, "r")) if path.stat().st_size else np.empty(0, dtype)


def _starts(sizes: np.ndarray) -> np.ndarray:
    return np.concatenate([[0], np.cumsum(sizes)])


class Samples:
    """Samples in file order.

    Attributes:
        lengths: Each sample's tokens.
        target_counts: Its targets.
        groups: Non-decreasing. Samples that must stay together in the shuffle share a number.
        parts: The index of the `data.path` entry that it came from.
        hashes: Equal for samples with equal tokens and pictures.
        picture_counts: Each sample's pictures.
        picture_tokens: Their placeholders.
        extra_names: The extras that any sample has.
    """

    def __init__(self, folder: Path, embedded: Embedded | None = None) -> None:
        self._embedded = embedded
        contents = json.loads((folder / "contents.json").read_text())
        self._files = contents["files"]
        self._class_numbers = contents["class_numbers"]  # the final one for each that was written
        self._class_extra = contents["class_extra"]
        self._index = _mapped(folder / "index", _INDEX)
        self._input_ids = _mapped(folder / "input_ids", np.int32)
        self._labels = _mapped(folder / "labels", np.int32)
        self._extras = _mapped(folder / "extras", np.uint8)
        self._pictures = _mapped(folder / "pictures", np.uint8)
        self._copies = _mapped(folder / "picture_copies", np.uint8)
        self._arrays = {
            (name, dtype): _mapped(folder / f"extra{number}", dtype)
            for number, (name, dtype) in enumerate(contents["arrays"])
        }
        self.extra_names = set(contents["extra_names"])
        self.lengths = self._index["length"].copy()
        self.target_counts = self._index["targets"].copy()
        self.groups = self._index["group"].copy()
        self.parts = self._index["part"].copy()
        self.hashes = self._index["hash"].copy()
        self.picture_counts = self._index["pictures"]
        self.picture_tokens = self._index["picture_tokens"]
        self._pictures_starts = _starts(self._index["pictures_size"])
        self._starts = _starts(self.lengths)
        self._extras_starts = _starts(self._index["extras_size"])

    def __len__(self) -> int:
        return len(self._index)

    def __iter__(self) -> Iterator[Sample]:
        return map(self.__getitem__, range(len(self)))

    def __getitem__(self, index: int) -> Sample:
        index = range(len(self))[index]
        row = self._index[index]
        span = slice(self._starts[index], self._starts[index + 1])
        input_ids = self._input_ids[span].astype(np.int64)
        labels = self._labels[span].astype(np.int64)
        place = Place(self._files[row["file"]], int(row["line"]))
        pictures = tuple(self._picture(entry, place) for entry in self._pictures_of(index))
        return Sample(input_ids, labels, self._extras_of(index), str(place), pictures)

    def class_numbers(self) -> np.ndarray:
        """Each class of each sample, end to end."""
        if self._class_extra is None:
            return self._labels[self._starts[:-1]]
        several = (self._extras_of(index)[self._class_extra] for index in range(len(self)))
        return np.array([number for numbers in several for number in numbers], int)

    def count(self, tokens: list[int], part: int) -> int:
        """How often any of the tokens occurs in a part."""
        return sum(int(np.isin(self._input_ids[span], tokens).sum()) for span in self._chunks(part))

    def digest(self, part: int, classes: list[str]) -> str:
        """A hash of all that a part trains. Runs store it, so for the same samples it must never change."""
        digest = hashlib.sha256(json.dumps(classes).encode())
        digest.update(self.lengths[self.parts == part].data)
        for array in (self._input_ids, self._labels):
            for span in self._chunks(part):
                digest.update(array[span].data)
        for span in self._chunks(part):
            own = [array[span] for (name, _), array in self._arrays.items() if name == _FORMAT_1_EXTRA]
            digest.update(sum(own, np.zeros(span.stop - span.start, np.int8)).astype(np.int8).data)
        digest.update(self.extras_digest(part).encode())
        return digest.hexdigest()

    def extras_digest(self, part: int) -> str:
        """Empty where a part has no pictures, and no extras but those that format 1 had."""
        if self.extra_names <= {_FORMAT_1_EXTRA} and not len(self._pictures):
            return ""
        digest = hashlib.sha256()
        found = False
        for number, index in enumerate(np.flatnonzero(self.parts == part).tolist()):
            for name, value in sorted(self._extras_of(index).items()):
                is_array = isinstance(value, np.ndarray)
                if not (is_array and name == _FORMAT_1_EXTRA) and name != _UNHASHED_EXTRA:
                    digest.update(json.dumps([number, name, value.tolist() if is_array else value]).encode())
                    found = True
            for entry in self._pictures_of(index):
                digest.update(json.dumps([number, entry["start"], entry["digest"]]).encode())
                found = True
        return digest.hexdigest() if found else ""

    def _extras_of(self, index: int) -> dict[str, Any]:
        text = self._extras[self._extras_starts[index] : self._extras_starts[index + 1]].tobytes()
        extras = json.loads(text) if text else {}
        for name, value in extras.items():
            if isinstance(value, list):
                extras[name] = self._arrays[name, value[0]][self._starts[index] : self._starts[index + 1]].copy()
            elif isinstance(value, dict):
                extras[name] = tuple(sorted(self._class_numbers[number] for number in value["classes"]))
        return extras

    def _pictures_of(self, index: int) -> list[dict[str, Any]]:
        start, end = self._pictures_starts[index : index + 2]
        return json.loads(self._pictures[start:end].tobytes()) if end > start else []

    def _picture(self, entry: dict[str, Any], place: Place) -> Picture:
        read: Callable[[], bytes]
        if entry["path"]:
            read = partial(read_again, entry["path"], entry["digest"])
        elif "copy" in entry:
            read = self._copies[slice(*entry.pop("copy"))].tobytes
        else:
            assert self._embedded
            read = partial(self._embedded, place, entry["digest"])
        entry["grid"] = tuple(entry["grid"])
        return Picture(**entry, read=read)

    def _chunks(self, part: int) -> Iterator[slice]:
        start, end = self._starts[np.searchsorted(self.parts, [part, part + 1])]
        return (slice(at, min(at + _CHUNK, end)) for at in range(start, end, _CHUNK))


class SampleWriter:
    def __init__(
        self,
        folder: Path,
        target_mask: Callable[[Sample], np.ndarray],
        copies_pictures: bool,
        transform: Callable[[Sample], Sample] | None = None,
    ) -> None:
        """`copies_pictures` keeps the bytes of those that are no files, for data that code makes.

        `transform` changes each sample but not its hash, so that duplicates are found in data without it.
        """
        folder.mkdir()
        (folder / "picture_copies").touch()
        self._copies_pictures = copies_pictures
        self._copies: dict[str, tuple[int, int]] = {}  # by digest, where each starts and ends
        self._copied_bytes = 0
        self._folder = folder
        self._target_mask = target_mask
        self._transform = transform
        self._files: dict[str, int] = {}
        self._arrays: dict[tuple[str, str], int] = {}  # (name, dtype) -> the number of its file
        self._extra_names: set[str] = set()
        self._class_extra: str | None = None
        self._groups = 0
        self._written_tokens = 0
        # Not written yet
        self._samples: list[Sample] = []
        self._rows: list[_Row] = []
        self._extras: list[bytes] = []
        self._pictures: list[bytes] = []
        self._waiting_tokens = 0

    def add(self, group: list[Sample], part: int, place: Place) -> None:
        file = self._files.setdefault(place.file, len(self._files))
        for original in group:
            ids = distinct_ids(original.input_ids, original.pictures)
            sample = self._transform(original) if self._transform else original
            targets = int(np.count_nonzero(self._target_mask(sample)))
            extras = self._describe(sample) if sample.extras else b""
            pictures = json.dumps(list(map(self._entry, sample.pictures))).encode() if sample.pictures else b""
            row = _Row(
                length=len(sample),
                targets=targets,
                group=self._groups,
                part=part,
                file=file,
                line=place.line,
                extras_size=len(extras),
                hash=int.from_bytes(hashlib.blake2b(ids.tobytes(), digest_size=7).digest()),
                pictures=len(sample.pictures),
                picture_tokens=sum(picture.tokens for picture in sample.pictures),
                pictures_size=len(pictures),
            )
            self._rows.append(row)
            self._samples.append(replace(sample, pictures=()) if pictures else sample)  # they may hold their content
            self._extras.append(extras)
            self._pictures.append(pictures)
            self._waiting_tokens += len(sample)
            if self._waiting_tokens > _CHUNK:
                self._flush()
        self._groups += 1

    def close(self, classes: list[int]) -> Samples:
        """`classes` gives the final number for each class as it was written."""
        self._flush()
        contents = {
            "files": list(self._files),
            "arrays": list(self._arrays),
            "extra_names": sorted(self._extra_names),
            "class_numbers": classes,
            "class_extra": self._class_extra,
        }
        (self._folder / "contents.json").write_text(json.dumps(contents))
        if classes and self._groups and self._class_extra is None:
            firsts = _starts(_mapped(self._folder / "index", _INDEX)["length"])[:-1]
            labels = np.memmap(self._folder / "labels", np.int32, "r+")
            labels[firsts] = np.array(classes)[labels[firsts]]
            labels.flush()
        return Samples(self._folder)

    def _describe(self, sample: Sample) -> bytes:
        described = dict(sample.extras)
        self._extra_names.update(described)
        for name, values in sample.token_extras.items():
            self._arrays.setdefault((name, values.dtype.str), len(self._arrays))
            described[name] = [values.dtype.str]
        for name, value in sample.extras.items():
            if isinstance(value, tuple):
                self._class_extra = name
                described[name] = {"classes": value}
        return json.dumps(described).encode()

    def _entry(self, picture: Picture) -> dict[str, Any]:
        entry = {name: value for name, value in vars(picture).items() if name != "read"}
        if picture.path or not self._copies_pictures:
            return entry
        if picture.digest not in self._copies:
            content = picture.read()
            self._append("picture_copies", content)
            self._copies[picture.digest] = (self._copied_bytes, self._copied_bytes + len(content))
            self._copied_bytes += len(content)
        return entry | {"copy": self._copies[picture.digest]}

    def _flush(self) -> None:
        for name in ("input_ids", "labels"):
            arrays = [getattr(sample, name) for sample in self._samples]
            self._append(name, np.concatenate(arrays or [[]]).astype(np.int32).tobytes())
        for (name, dtype), number in self._arrays.items():
            with open(self._folder / f"extra{number}", "ab") as file:
                file.truncate(self._written_tokens * np.dtype(dtype).itemsize)  # zeros, if it is new
                file.write(self._gathered(name, dtype).data)
        self._append("extras", b"".join(self._extras))
        self._append("pictures", b"".join(self._pictures))
        self._append("index", np.array(self._rows, np.int64).tobytes())
        self._written_tokens += self._waiting_tokens
        self._waiting_tokens = 0
        self._samples.clear()
        self._rows.clear()
        self._extras.clear()
        self._pictures.clear()

    def _gathered(self, name: str, dtype: str) -> np.ndarray:
        gathered = np.zeros(self._waiting_tokens, dtype)
        start = 0
        for sample in self._samples:
            values = sample.extras.get(name)
            if isinstance(values, np.ndarray) and values.dtype == dtype:
                gathered[start : start + len(sample)] = values
            start += len(sample)
        return gathered

    def _append(self, name: str, content: bytes) -> None:
        with open(self._folder / name, "ab") as file:
            file.write(content)
