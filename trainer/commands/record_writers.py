"""Writes records as a stream, in the format that the file's extension names."""

import base64
import csv
import io
import json
import re
from collections.abc import Callable, Iterator
from itertools import islice
from pathlib import Path
from typing import IO, Any

from trainer.console import say
from trainer.data.read import sheet_layout
from trainer.data.read.records import Record
from trainer.errors import UserError
from trainer.report.metrics import plain

ReadRecords = Callable[[], Iterator[Record]]  # a table needs one pass to find its columns, and another to write

CODECS = {".gz": "gzip", ".zst": "zstd", ".zstd": "zstd", ".bz2": "bz2"}
TEXT_FORMATS = (".jsonl", ".ndjson", ".json", ".csv", ".tsv")
BINARY_FORMATS = (".parquet", ".xlsx")
PARQUET_BATCH_ROWS = 1024
XLSX_MAX_CELL_LENGTH = 32_767
XLSX_MAX_INTEGER = 10**15  # Excel keeps 15 digits
# A leading sign or @ is common in text and numbers, and only runs code with a function call or an external link.
_FORMULA = re.compile(r"\s*(=|[-+@].*(\w\(|\|[^|]*!))", re.DOTALL)
_XLSX_ESCAPED = re.compile(r"[\x00-\x08\x0b-\x1f\ud800-\udfff\ufffe\uffff]|_(?=x[0-9A-Fa-f]{4}_)")


def require_known_format(path: Path) -> None:
    extension, codec = _parse_extension(path)
    if extension not in TEXT_FORMATS and (codec or extension not in BINARY_FORMATS):
        raise UserError(
            f"--to {path} names no format that predict writes. End it in {', '.join(TEXT_FORMATS + BINARY_FORMATS)}; "
            f"a text format may be followed by {', '.join(CODECS)}."
        )


def write_records(read_records: ReadRecords, path: Path, format_path: Path) -> None:
    """Writes to `path`, in the format that `format_path` names."""
    import pyarrow as pa

    extension, codec = _parse_extension(format_path)
    if extension == ".parquet":
        return _write_parquet(read_records, path)
    if extension == ".xlsx":
        return _write_xlsx(read_records, path)
    stream = pa.output_stream(str(path), compression=codec)
    with io.TextIOWrapper(stream, encoding="utf-8", errors="backslashreplace", newline="") as file:
        if extension in (".csv", ".tsv"):
            _write_delimited(read_records, file, delimiter="," if extension == ".csv" else "\t")
        elif extension == ".json":
            file.write("[")
            for index, record in enumerate(read_records()):
                file.write(("," if index else "") + "\n" + serialize_json(record))
            file.write("\n]\n")
        else:
            file.writelines(serialize_json(record) + "\n" for record in read_records())


def serialize_json(value: Any) -> str:
    return json.dumps(_to_json_value(value), ensure_ascii=False)


def _parse_extension(path: Path) -> tuple[str, str | None]:
    """Returns the format's extension and the compression codec. A name without an extension is JSON Lines."""
    name = Path(path.name.lower())
    codec = CODECS.get(name.suffix)
    return (name.with_suffix("") if codec else name).suffix or ".jsonl", codec


def _to_json_value(value: Any) -> Any:
    """Bytes become base64, and NaN and infinity null."""
    return plain(value, lambda item: base64.b64encode(item).decode() if isinstance(item, bytes) else str(item))


def _to_cell_text(value: Any) -> str | None:
    value = _to_json_value(value)
    return value if value is None or isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def _collect_columns(read_records: ReadRecords) -> list[str]:
    return list(dict.fromkeys(key for record in read_records() for key in record))


def _write_delimited(read_records: ReadRecords, file: IO[str], delimiter: str) -> None:
    escaped_count = 0

    def format_cell(value: Any) -> str | None:
        nonlocal escaped_count
        text = _to_cell_text(value)
        if text and _FORMULA.match(text):
            escaped_count += 1
            return "'" + text
        return text

    columns = _collect_columns(read_records)
    writer = csv.writer(file, delimiter=delimiter)
    writer.writerow(map(format_cell, columns))
    writer.writerows([format_cell(record.get(column)) for column in columns] for record in read_records())
    if escaped_count:
        say(f"{escaped_count:,} cells that a spreadsheet would run as formulas have a leading '. .xlsx needs none.")


def _write_xlsx(read_records: ReadRecords, path: Path) -> None:
    from openpyxl import Workbook
    from openpyxl.cell import WriteOnlyCell

    workbook = Workbook(write_only=True)
    sheet = workbook.create_sheet("predictions")

    def require_within_limit(count: int, limit: int, what: str) -> None:
        if count > limit:
            sheet.close()
            raise UserError(f"An .xlsx file holds at most {limit:,} {what}. Change --to to .csv, .jsonl or .parquet.")

    def build_cell(value: Any) -> Any:
        if isinstance(value, int | float) and abs(value) < XLSX_MAX_INTEGER:
            return value
        if (text := _to_cell_text(value)) is None:
            return None
        text = _XLSX_ESCAPED.sub(lambda match: f"_x{ord(match[0]):04X}_", text)
        require_within_limit(len(text), XLSX_MAX_CELL_LENGTH, "characters in a cell")
        cell = WriteOnlyCell(sheet, text)
        cell.data_type = "s"  # openpyxl would store text that starts with = as a formula
        return cell

    columns = _collect_columns(read_records)
    require_within_limit(len(columns), sheet_layout.MAX_COLUMNS, "columns")
    sheet.append([build_cell(column) for column in columns])
    for row_number, record in enumerate(read_records(), 2):
        require_within_limit(row_number, sheet_layout.MAX_ROWS, "rows")
        sheet.append([build_cell(record.get(column)) for column in columns])
    workbook.save(path)


def _write_parquet(read_records: ReadRecords, path: Path) -> None:
    """A column whose values have no common Arrow type is written as text."""
    import pyarrow as pa
    import pyarrow.parquet as pq

    def read_batches() -> Iterator[list[Record]]:
        records = read_records()
        while batch := list(islice(records, PARQUET_BATCH_ROWS)):
            yield batch

    column_types: dict[str, Any] = {}
    text_columns = set()
    for batch in read_batches():
        for column in dict.fromkeys(key for record in batch for key in record):
            previous_type = column_types.setdefault(column, pa.null())
            try:
                batch_type = pa.array([record.get(column) for record in batch]).type
                schemas = [pa.schema({column: previous_type}), pa.schema({column: batch_type})]
                schema = pa.unify_schemas(schemas, promote_options="permissive")
                pq.write_table(schema.empty_table(), pa.BufferOutputStream())  # Parquet has no empty struct
                column_types[column] = schema.field(0).type
            except (pa.ArrowException, OverflowError):
                text_columns.add(column)
    schema = pa.schema(column_types | dict.fromkeys(text_columns, pa.string()))
    with pq.ParquetWriter(path, schema) as writer:
        for batch in read_batches():
            rows = [record | {name: _to_cell_text(record.get(name)) for name in text_columns} for record in batch]
            writer.write_table(pa.Table.from_pylist(rows, schema))
