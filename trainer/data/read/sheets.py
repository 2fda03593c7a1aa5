"""Excel workbooks. Each cell is read as the text of its value."""

import contextlib
import datetime
import warnings
import zlib
from collections.abc import Iterator
from typing import Any
from xml.parsers.expat import ExpatError
from zipfile import BadZipFile

from trainer.data.read.options import ReadOptions, Rows
from trainer.data.read.records import BadRecord, as_text, column_name, quote
from trainer.data.read.sheet_layout import SheetLayout, scan_workbook
from trainer.data.read.tables import HEADER_LINES, Header, build_total_row_error, find_header, table_records
from trainer.errors import UserError

_ERRORS = ("#REF!", "#VALUE!", "#DIV/0!", "#NAME?", "#N/A", "#NUM!", "#NULL!", "#SPILL!", "#CALC!")
_NAME_COLUMNS = (
    "Choose one by naming its columns, as in --data.columns '{question: A, answer: B}', "
    "for DPO '{question: A, chosen: B, rejected: C}', or for a classifier '{text: A, label: B}'."
)


class _Failed(str):
    """Replaces a cell whose formula has no usable value. Its text is the error message."""


def read_workbook(path: str, options: ReadOptions) -> Rows:
    from openpyxl.reader.excel import ExcelReader

    try:
        with open(path, "rb") as file:
            layouts = scan_workbook(path)
            with warnings.catch_warnings(action="ignore"):  # about styles and drawings, which we do not read
                reader = ExcelReader(file, read_only=True, data_only=True, keep_links=False)
                reader.read()
            part_names = {sheet.name: relation.target for sheet, relation in reader.parser.find_sheets()}
            with contextlib.closing(reader.wb):
                sheets = {sheet: layouts[part_names[sheet.title]] for sheet in reader.wb.worksheets}
                yield from _read_sheets(sheets, path, options)
    except (BadZipFile, KeyError, ValueError, SyntaxError, ExpatError, EOFError, zlib.error) as error:
        raise OSError(f"it is no whole .xlsx workbook without a password: {error}") from None


def _read_sheets(sheets: dict[Any, SheetLayout], path: str, options: ReadOptions) -> Rows:
    headers = {
        sheet: find_header(_read_rows(sheet, layout, range(1, HEADER_LINES + 1)), options)
        for sheet, layout in sheets.items()
    }
    filled = [sheet for sheet in sheets if headers[sheet].names]
    visible = {sheet: headers[sheet] for sheet in filled if sheet.sheet_state == "visible"}
    if not visible:
        return
    sheet = _choose_sheet(visible, path, options)
    if others := [other.title for other in filled if other is not sheet]:
        options.note(f"read the sheet {quote(sheet.title)} of {path}, and not {quote(others)}")
    header = Header(list(options.header), 0, 0) if options.header else headers[sheet]
    layout = sheets[sheet]
    for line, record in table_records(_read_body(sheet, layout, header, path, options), header, path, options):
        if not isinstance(record, dict):
            yield line, record
        elif line in layout.total_rows and not options.accept_ambiguous:
            yield line, build_total_row_error(record.values())
        else:
            failed = [cell for cell in record.values() if isinstance(cell, _Failed)]
            yield line, BadRecord(str(failed[0])) if failed else record


def _choose_sheet(headers: dict[Any, Header], path: str, options: ReadOptions) -> Any:
    """The one whose columns are ours, or those of data.columns; failing that, the only table."""
    known = {sheet: set(map(column_name, header.names)) & set(options.known_names) for sheet, header in headers.items()}
    named = [sheet for sheet, header in headers.items() if header.known]
    # Sheets about the same questions all have that column, so it does not make one of them the data.
    complete = [sheet for sheet in named if len(known[sheet]) > 1 or not any(known[sheet] < known[s] for s in named)]
    tables = [sheet for sheet, header in headers.items() if header.width > 1]
    likely = complete or tables or list(headers)
    if len(likely) == 1:
        return likely[0]
    problem = f"{path}: any of the sheets {quote([sheet.title for sheet in likely])} could be the data."
    alike = len({tuple(headers[sheet].names) for sheet in likely}) == 1
    if alike or options.header or any(len(known[sheet]) > 1 for sheet in likely):
        raise UserError(f"{problem} Save each in a file of its own.")
    columns = "; ".join(f"{quote(sheet.title)} has {quote(headers[sheet].names)}" for sheet in likely)
    raise UserError(f"{problem} {columns}. {_NAME_COLUMNS}")


def _read_body(
    sheet: Any, layout: SheetLayout, header: Header, path: str, options: ReadOptions
) -> Iterator[tuple[int, list[str]]]:
    """Yields the non-empty rows below the header, with a merged cell's value in each row that it spans."""
    column_count = len(header.names)
    row_numbers = range(header.line + 1, max(layout.row_widths, default=0) + 1)
    wider_rows = [number for number, width in layout.row_widths.items() if width > column_count]
    # A cell to the right of a header's last column is a remark. Without a header row, it may be an unnamed column.
    if not options.header and (line := next((number for number in wider_rows if number > header.line), None)):
        options.note(f"cells to the right of the last named column are not used (see {path}:{line})")
    used_indices = {index for index, name in enumerate(header.names) if column_name(name) in options.known_names}
    merged_values: dict[int, tuple[str, int]] = {}  # column index -> (value, last row number)
    for line, cells in _read_rows(sheet, layout, row_numbers, None if options.header else column_count):
        cells += [""] * (column_count - len(cells))
        for index in layout.uncomputed_cells.get(line, ()):
            if index < column_count and (index in used_indices or not used_indices):
                cells[index] = _Failed(
                    f"the formula in column {quote(header.names[index])} has no stored value. Open the workbook in "
                    "a spreadsheet program and save it, or store the cell as text."
                )
        if not any(cells):
            continue
        for index, (value, last_row) in merged_values.items():
            if line <= last_row:
                cells[index] = value
        for index, last_row in layout.merged_cells.get(line, ()):
            if index < column_count:
                merged_values[index] = (cells[index], last_row)
        yield line, cells


def _read_rows(
    sheet: Any, layout: SheetLayout, row_numbers: range, column_count: int | None = None
) -> Iterator[tuple[int, list[str]]]:
    """Yields those of `row_numbers` that have values. Cells that have only a style cost no time."""
    from openpyxl.utils.escape import unescape

    widths = {number: width for number, width in layout.row_widths.items() if number in row_numbers}
    if not widths:
        return
    first_row = min(widths)
    rows = sheet.iter_rows(min_row=first_row, max_row=max(widths), max_col=column_count or max(widths.values()))
    for line, row in enumerate(rows, first_row):
        if line not in widths:
            continue
        cells: list[str] = []
        for cell in row[: widths[line]]:
            if cell.data_type == "e" and cell.value in _ERRORS:
                cells.append(_Failed(f"a formula gives {cell.value}. Correct it."))
            elif isinstance(cell.value, str):
                cells.append(unescape(cell.value).replace("\r\n", "\n"))
            else:
                cells.append(_as_shown(cell.value, cell.number_format or ""))
        yield line, cells


def _as_shown(value: Any, number_format: str) -> str:
    """Dates in ISO form, and numbers with the digits that Excel keeps, their leading zeros or their percent sign."""
    if isinstance(value, datetime.datetime):
        return str(value).removesuffix(" 00:00:00")
    if isinstance(value, bool) or not isinstance(value, int | float):
        return as_text(value, "a cell")
    if number_format.endswith("%"):
        return f"{value * 100:.15g}%"
    text = f"{value:.15g}" if isinstance(value, float) else str(value)
    return text.zfill(len(number_format)) if set(number_format) == {"0"} else text
