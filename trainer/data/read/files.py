"""One file to its records, as a stream, each with the line where it starts.

Arrow's JSON and CSV readers are not used: they merge the keys of nested objects, retype cells such as 007,
and lose line numbers.
"""

import codecs
import functools
import io
import re
from pathlib import Path
from typing import IO

from trainer.data.read.arrow import read_parquet
from trainer.data.read.documents import read_document
from trainer.data.read.json_files import read_json
from trainer.data.read.options import ReadOptions, Rows, TextFile
from trainer.data.read.sheets import read_workbook
from trainer.data.read.tables import holds_table, read_table
from trainer.errors import UserError

DOCUMENT_KINDS = (".txt", ".md", ".markdown")
KINDS = (".jsonl", ".ndjson", ".json", ".csv", ".tsv", ".parquet", ".xlsx", *DOCUMENT_KINDS)
_CODECS = {".gz": "gzip", ".zst": "zstd", ".zstd": "zstd", ".bz2": "bz2"}
_HEAD = 1 << 16
_OPENS_JSON = re.compile(r'[\s\[]*\{\s*"')


def kind_of(path: str) -> str:
    name = Path(path.lower())
    return name.with_suffix("").suffix if name.suffix in _CODECS else name.suffix


def read_file(path: str, options: ReadOptions) -> Rows:
    kind = kind_of(path)
    try:
        if kind == ".parquet":
            yield from read_parquet(path, options)
        elif kind == ".xlsx":
            yield from read_workbook(path, options)
        else:
            yield from _read_text(path, options)
    except UnicodeError as error:
        if kind not in KINDS:
            raise _unknown_kind(path) from None
        reason = str(error)
        if isinstance(error, UnicodeDecodeError):
            reason = f"at {error.object[max(error.start - 20, 0) : error.end + 10]!r}"
        raise UserError(
            f"{path} is not {options.encoding} text ({reason}). "
            "Set data.encoding to its encoding, such as cp1252, utf-16 or gb18030."
        ) from None
    except OSError as error:
        raise UserError(f"{path} cannot be read ({error}). Check that it is whole and readable.") from None


def _read_text(path: str, options: ReadOptions) -> Rows:
    reopen = functools.partial(_open_text, path, options.encoding)
    with reopen() as stream:
        file = TextFile(path, reopen, stream.read(_HEAD))
    kind = kind_of(path)
    if kind not in KINDS and not file.head.lstrip().startswith(("{", "[")):
        raise _unknown_kind(path)
    if file.head[:200].count("\0") > 1:
        raise UnicodeError("it has NUL bytes, as UTF-16 does")
    holds_json = kind == ".txt" and options.documents != "file" and _OPENS_JSON.match(file.head)
    if kind in (".csv", ".tsv"):
        yield from read_table(file, options, "\t,;|" if kind == ".tsv" else ",;\t|")
    elif kind not in DOCUMENT_KINDS or holds_json:
        yield from read_json(file)
    elif options.documents == "line":
        yield from ((number, {"text": line}) for number, line in file.filled_lines())
    elif kind == ".txt" and not options.documents and holds_table(file, options):
        yield from read_table(file, options, "\t,;|")
    else:
        with reopen() as stream:
            yield from read_document(stream)


def _open_text(path: str, encoding: str) -> IO[str]:
    try:
        "".encode(encoding)
    except LookupError:
        raise UserError(f"data.encoding is {encoding!r}; give a text encoding, such as utf-8 or cp1252.") from None
    if codecs.lookup(encoding).name == "utf-8":
        encoding = "utf-8-sig"
    codec = _CODECS.get(Path(path).suffix.lower())
    if codec is None:
        return open(path, encoding=encoding)
    import pyarrow as pa

    return io.TextIOWrapper(pa.input_stream(path, compression=codec), encoding=encoding)


def _unknown_kind(path: str) -> UserError:
    return UserError(f"{path}: unknown kind of file. Save it as one of {', '.join(KINDS)}.")
