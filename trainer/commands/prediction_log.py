"""The predictions made so far, on disk, so that an interrupted `predict` continues where it stopped."""

import json
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from trainer.commands.record_writers import serialize_json
from trainer.files import writing


@dataclass(frozen=True)
class PredictionLog:
    """JSON Lines with the predicted fields of each record, in input order."""

    path: Path

    def truncate_to_chunks(self, chunk_size: int, record_count: int) -> int:
        """Removes an incomplete last chunk, and returns the number of records that remain."""
        kept_count = kept_bytes = byte_count = 0
        with writing(self.path), open(self.path, "a+b") as file:
            file.seek(0)
            for line_count, line in enumerate(file, 1):
                byte_count += len(line)
                if line.endswith(b"\n") and (line_count % chunk_size == 0 or line_count == record_count):
                    kept_count, kept_bytes = line_count, byte_count
            file.truncate(kept_bytes)
        return kept_count

    def append(self, predictions: Iterable[dict[str, Any]]) -> None:
        with writing(self.path), open(self.path, "a", encoding="utf-8", errors="backslashreplace") as file:
            file.writelines(serialize_json(fields) + "\n" for fields in predictions)

    def read(self) -> Iterator[dict[str, Any]]:
        with open(self.path, "rb") as file:
            yield from map(json.loads, file)

    def remove_if_empty(self) -> None:
        if self.path.exists() and not self.path.stat().st_size:
            self.path.unlink()
