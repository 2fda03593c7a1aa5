"""A streaming pass over a workbook's XML. It enforces the limits, and finds what openpyxl's read-only mode omits."""

import re
from collections import defaultdict
from dataclasses import dataclass, field
from typing import IO
from xml.parsers import expat
from zipfile import ZipFile

from trainer.data.read.expansion import MAX_XLSX_RATIO, check_expanded_size
from trainer.data.read.records import MAX_CHARACTERS
from trainer.errors import UserError

MAX_ROWS = 1_048_576  # Excel's limits
MAX_COLUMNS = 16_384
_CHUNK_BYTES = 1 << 20
_AGGREGATE = re.compile(r"(?:SUM|AVERAGE|COUNTA?|SUBTOTAL)\((?:\d+,)?(?:([A-Z]+)\d+:\1(\d+)|\w*\[[^@\[\]]+\])\)")


@dataclass
class SheetLayout:
    """Row numbers start at 1, and column indices at 0.

    Attributes:
        row_widths: For each row that has a value or a formula, the number of columns through the last such cell.
        merged_cells: By first row, the column index and the last row of each merged range.
        uncomputed_cells: By row, the column indices of formulas without a stored value.
        total_rows: Rows with a formula that aggregates the cells above it.
    """

    row_widths: dict[int, int] = field(default_factory=dict)
    merged_cells: dict[int, list[tuple[int, int]]] = field(default_factory=lambda: defaultdict(list))
    uncomputed_cells: dict[int, list[int]] = field(default_factory=lambda: defaultdict(list))
    total_rows: set[int] = field(default_factory=set)


def scan_workbook(path: str) -> dict[str, SheetLayout]:
    """Returns a layout for each XML part of the archive, by its name. Parts that are not sheets have an empty one."""
    with ZipFile(path) as archive:
        check_expanded_size(path, sum(entry.file_size for entry in archive.infolist()), MAX_XLSX_RATIO)
        scanners = {name: _PartScanner(path) for name in archive.namelist() if name.endswith(".xml")}
        for name, scanner in scanners.items():
            with archive.open(name) as stream:
                scanner.scan_stream(stream)
    # XlsxWriter stores 0 as the value of every formula, and requests a recalculation on load.
    if any(scanner.requests_recalculation for scanner in scanners.values()):
        for scanner in scanners.values():
            for row_number, column_index in scanner.zero_valued_formulas:
                scanner.layout.uncomputed_cells[row_number].append(column_index)
    return {name: scanner.layout for name, scanner in scanners.items()}


class _PartScanner:
    def __init__(self, path: str) -> None:
        from openpyxl.utils import cell
        from openpyxl.xml.constants import SHEET_MAIN_NS

        self.layout = SheetLayout()
        self.requests_recalculation = False
        self.zero_valued_formulas: list[tuple[int, int]] = []  # (row number, column index)
        self._path = path
        self._coordinates = cell
        self._tag_prefix = f"{SHEET_MAIN_NS} "
        self._in_sheet_data = False
        self._row_number = 0
        self._column_number = 0
        self._cell_type: str | None = None
        self._cell_texts: dict[str, str] = {}  # by child tag: f is the formula, v the value, t an inline string
        self._tag = ""
        self._character_count = 0  # of the current cell or shared string

    def scan_stream(self, stream: IO[bytes]) -> None:
        parser = expat.ParserCreate(namespace_separator=" ")
        parser.buffer_text = True
        parser.StartElementHandler = self._start_element
        parser.EndElementHandler = self._end_element
        parser.CharacterDataHandler = self._add_text
        while chunk := stream.read(_CHUNK_BYTES):
            parser.Parse(chunk)

    def _start_element(self, name: str, attributes: dict[str, str]) -> None:
        self._tag = tag = name.removeprefix(self._tag_prefix)
        if tag not in ("t", "r", "rPr"):  # the runs of a rich text add up
            self._character_count = 0
        if not self._in_sheet_data:
            if tag == "sheetData":
                self._in_sheet_data = True
            elif tag == "mergeCell":
                first_column, first_row, _, last_row = self._coordinates.range_boundaries(attributes["ref"])
                if first_column and first_row and last_row:
                    self.layout.merged_cells[first_row].append((first_column - 1, last_row))
            elif tag == "calcPr":
                self.requests_recalculation = attributes.get("fullCalcOnLoad") in ("1", "true")
        elif tag == "c":
            self._column_number += 1
            if "r" in attributes:
                self._column_number = self._coordinates.column_index_from_string(attributes["r"].rstrip("0123456789"))
            self._cell_type = attributes.get("t")
            self._cell_texts = {}
        elif tag == "row":
            self._row_number = int(attributes["r"].removesuffix(".0")) if "r" in attributes else self._row_number + 1
            self._column_number = 0
        elif tag in ("f", "v", "t"):
            self._cell_texts.setdefault(tag, "")
        if self._row_number > MAX_ROWS or self._column_number > MAX_COLUMNS:
            raise UserError(
                f"{self._path}:{self._row_number}: a sheet exceeds Excel's limit of {MAX_ROWS:,} rows and "
                f"{MAX_COLUMNS:,} columns. Remove the cells past it, or save the records as CSV."
            )

    def _add_text(self, text: str) -> None:
        self._character_count += len(text)
        if self._character_count > MAX_CHARACTERS:
            raise UserError(f"{self._path}: a cell has over {MAX_CHARACTERS:,} characters. Split it into records.")
        if self._tag in self._cell_texts and not self._cell_texts[self._tag]:  # the start of the text is enough
            self._cell_texts[self._tag] = text

    def _end_element(self, name: str) -> None:
        self._tag = ""
        tag = name.removeprefix(self._tag_prefix)
        if tag == "sheetData":
            self._in_sheet_data = False
        elif tag == "c" and self._in_sheet_data:
            if "f" in self._cell_texts:
                self._record_formula(self._cell_texts["f"], self._cell_texts.get("v"))
            if "f" in self._cell_texts or any(self._cell_texts.values()):
                widths = self.layout.row_widths
                widths[self._row_number] = max(widths.get(self._row_number, 0), self._column_number)

    def _record_formula(self, formula: str, value: str | None) -> None:
        column_index = self._column_number - 1
        if value is None or (not value and self._cell_type != "str"):  # a formula may evaluate to the empty string
            self.layout.uncomputed_cells[self._row_number].append(column_index)
        elif value == "0":
            self.zero_valued_formulas.append((self._row_number, column_index))
        if aggregate := _AGGREGATE.fullmatch(formula.replace("$", "")):
            column_letters, last_row = aggregate.groups()
            if column_letters is None:  # Excel's total row of a table, such as SUBTOTAL(109,[Price])
                is_total = formula.startswith("SUBTOTAL")
            else:
                is_own_column = column_letters == self._coordinates.get_column_letter(self._column_number)
                is_total = is_own_column and int(last_row) < self._row_number
            if is_total:
                self.layout.total_rows.add(self._row_number)
