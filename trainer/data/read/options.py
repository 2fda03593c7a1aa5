"""What the readers of files share."""

from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass
from typing import IO, Any

from trainer.data.read.columns import Formats
from trainer.data.read.records import MAX_CHARACTERS, TOO_LARGE
from trainer.errors import UserError
from trainer.recipe import DataConfig

Rows = Iterator[tuple[int, Any]]  # (line, a record or the BadRecord that stands for it)


@dataclass(frozen=True)
class ReadOptions:
    encoding: str = "utf-8"
    known_names: Collection[str] = ()  # by which a table's header is recognised
    header: tuple[str, ...] | None = None  # for tables without one
    documents: str | None = None  # what a text file is: one document, or one a line
    note: Callable[[str], None] = lambda text: None  # puts a line into the summary
    accept_ambiguous: bool = False

    @classmethod
    def of(cls, data: DataConfig, formats: Formats) -> "ReadOptions":
        known_names = formats.known_names(data.columns or {})
        return cls(data.encoding, known_names, data.header, data.documents, accept_ambiguous=data.ambiguous == "accept")


@dataclass(frozen=True)
class TextFile:
    path: str
    open: Callable[[], IO[str]]  # anew for each pass, since compressed streams cannot rewind
    head: str  # its first characters

    def lines(self) -> Iterator[str]:
        with self.open() as file:
            for number, line in enumerate(iter(lambda: file.readline(MAX_CHARACTERS + 1), ""), 1):
                if len(line) > MAX_CHARACTERS:
                    raise UserError(f"{self.path}:{number}: {TOO_LARGE}")
                yield line.lstrip("\ufeff")  # Files joined with `cat` have a byte-order mark at each seam.

    def filled_lines(self) -> Iterator[tuple[int, str]]:
        return ((number, line.rstrip()) for number, line in enumerate(self.lines(), 1) if line.strip())
