"""Tables: finding the header, and turning the rows below it into records."""

import csv
import io
import itertools
import re
import statistics
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from trainer.data.read.duplicate_names import make_names_unique
from trainer.data.read.options import ReadOptions, Rows, TextFile
from trainer.data.read.records import MAX_CHARACTERS, AmbiguousRecord, BadRecord, TableRow, column_name, quote
from trainer.errors import UserError

Cells = Iterable[tuple[int, list[str]]]  # each row's line and cells

HEADER_LINES = 30  # in which the header is looked for
_TITLE_LINES = 4  # above the header of a table in a .txt file
_TOTAL_LABEL = re.compile(
    r"(?:(?:Grand [Tt]|Sub-?[Tt]|T)otals?|(?:GRAND |SUB)?TOTALS?|Sum|Summe|Gesamt|Totale|Totaal|合计|总计|合計)[:\d\s]*"
)
_QUANTITY = re.compile(r"\W{0,3}\d[\d.,\s]*\S{0,12}")


class Header(NamedTuple):
    names: list[str]
    line: int  # 0 where data.header gives the names
    known: int  # how many of the names are ours

    @property
    def width(self) -> int:
        return sum(map(bool, self.names))

    @property
    def rank(self) -> tuple[int, ...]:
        """The likeliest header names the most known columns, and is otherwise the first with several cells."""
        return self.known, self.width > 1, self.width > 0, -self.line, self.width


def find_header(rows: Cells, options: ReadOptions) -> Header:
    """Among a table's first rows. What stands above the header is a title."""
    candidates = [Header([], 1, 0)]
    widest = 1
    for line, cells in rows:
        names = [cell.strip() for cell in cells]
        while names and not names[-1]:
            names.pop()
        known = len(set(map(column_name, names)).intersection(options.known_names))
        width = sum(map(bool, names))
        if known == 1 and widest >= max(width, 2):  # Below a row as wide, one known word is likelier data.
            known = 0
        widest = max(widest, width)
        candidates.append(Header(names, line, known))
    # A title can have several cells too, such as "Exported" and a date, but it ends before most rows do.
    usual = statistics.median_low([len(header.names) for header in candidates if header.names] or [0])
    spanning = [header for header in candidates if header.known or len(header.names) >= usual]
    return max(spanning, key=lambda header: header.rank)


def table_records(rows: Cells, header: Header, path: str, options: ReadOptions) -> Rows:
    names = header.names
    if repeated := [name for name in names if column_name(name) in options.known_names and names.count(name) > 1]:
        raise UserError(f"{path}:{header.line}: two columns are named {quote(repeated[0])}. Rename one.")
    folded = list(map(column_name, names))
    keys = make_names_unique(names)
    for line, cells in rows:
        bare = [cell.strip() for cell in cells]
        if not any(bare) or bare[: len(names)] == names:
            continue
        if line == 1 and list(map(column_name, bare)) == folded:  # data.header repeats the file's own
            continue
        if any(bare[len(names) :]) or len(cells) < len(names):
            problem = f"the row has {len(cells)} cells and the header {len(names)}"
            yield line, BadRecord(f"{problem}. Give each column a cell, in quotes if it contains the delimiter.")
        elif not options.accept_ambiguous and _is_total_row(bare):
            yield line, build_total_row_error(bare)
        else:
            yield line, TableRow(zip(keys, cells, strict=False))


def build_total_row_error(cells: Iterable[str]) -> AmbiguousRecord:
    return AmbiguousRecord(f"the row {quote(list(cells))} looks like a total of other rows, not a record. Delete it.")


def _is_total_row(cells: list[str]) -> bool:
    label, *values = filter(None, cells)
    return bool(_TOTAL_LABEL.fullmatch(label)) and all(map(_QUANTITY.fullmatch, values))


def holds_table(file: TextFile, options: ReadOptions) -> bool:
    """Whether a .txt file is a table, as a spreadsheet saves one. It asks where that is in doubt."""
    delimiter, header = _find_delimiter(file, options, "\t,;|")
    if options.header:
        return True
    below = itertools.islice(io.StringIO(file.head), header.line, None)
    row = next((cells for cells in csv.reader(below, delimiter=delimiter) if any(cells)), [])
    if header.known >= 2 and header.line <= _TITLE_LINES and len(header.names) <= len(row):
        return not any(row[len(header.names) :])
    lines = [line.strip() for line in itertools.islice(io.StringIO(file.head), HEADER_LINES) if line.strip()]
    tabs = {line.count("\t") for line in lines}
    if len(lines) < 2 or len(tabs) > 1 or tabs == {0}:
        return False
    if header.known and header.line == 1:
        return True
    raise UserError(
        f"{file.path} has tabs as a table does, and starts with {quote(lines[0].split(chr(9)))}. For a table, name its "
        "columns with data.columns, or with data.header if it has no header row. For text, set data.documents to "
        "file or line."
    )


def read_table(file: TextFile, options: ReadOptions, delimiters: str) -> Rows:
    """`delimiters` are those to try, from the likeliest."""
    if not file.head.strip():
        return
    delimiter, header = _find_delimiter(file, options, delimiters)
    top_line = file.head.split("\n")[max(header.line - 1, 0)]
    padded = not options.header and any(cell != cell.strip() for cell in top_line.split(delimiter))
    quoted = delimiter != "\t" or _quotes_cells(file, header, padded, options)
    rows: Cells = _rows(file, header, delimiter, padded, quoted)
    if padded:
        rows = ((line, [cell.strip() for cell in cells]) for line, cells in rows)
    yield from table_records(rows, header, file.path, options)


def _find_delimiter(file: TextFile, options: ReadOptions, delimiters: str) -> tuple[str, Header]:
    csv.field_size_limit(max(csv.field_size_limit(), MAX_CHARACTERS))
    if options.header:
        widths = {
            delimiter: len(next(filter(any, csv.reader(io.StringIO(file.head), delimiter=delimiter)), []))
            for delimiter in delimiters
        }
        fitting = min(delimiters, key=lambda delimiter: abs(widths[delimiter] - len(options.header or ())))
        return fitting, Header(list(options.header), 0, 0)
    lines = list(itertools.islice(io.StringIO(file.head), HEADER_LINES))
    headers = {}
    for delimiter in delimiters:
        rows = (next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), []) for line in lines)
        headers[delimiter] = find_header(enumerate(rows, 1), options)
    return max(headers.items(), key=lambda item: item[1].rank)


def _rows(
    file: TextFile, header: Header, delimiter: str, padded: bool, quoted: bool
) -> Iterator[tuple[int, list[str]]]:
    reader = csv.reader(
        itertools.islice(file.lines(), header.line, None),
        delimiter=delimiter,
        quoting=csv.QUOTE_MINIMAL if quoted else csv.QUOTE_NONE,
        skipinitialspace=padded,
        strict=True,
    )
    line = header.line + 1
    try:
        for cells in reader:
            yield line, cells
            line = header.line + reader.line_num + 1
    except csv.Error as error:
        cure = 'Put the cell in quotes, and write each quote inside it as "".'
        raise BadRecord(f"{file.path}:{line}: a quote is unbalanced ({error}). {cure}") from None


def _quotes_cells(file: TextFile, header: Header, padded: bool, options: ReadOptions) -> bool:
    """Spreadsheets quote cells, but many tab-separated corpora treat quotes as text.

    Two such quotes can pass for one cell that swallows the rows between them. Then each of its lines is a full row.
    """
    try:
        spanning = [line for line, cells in _rows(file, header, "\t", padded, quoted=True) if "\n" in "".join(cells)]
    except BadRecord:
        return False
    if not spanning:
        return True
    width = len(header.names)
    rows = _rows(file, header, "\t", padded, quoted=False)
    filled = (cells for _, cells in rows if any(map(str.strip, cells)))
    if not all(len(cells) >= width > 1 and cells[0].strip() and not any(cells[width:]) for cells in filled):
        return True
    quoted = header.line > 0 and file.head.split("\n")[header.line - 1].startswith('"')
    reading = "as enclosing cells, although" if quoted else "as text, since"
    options.note(f"quotes are read {reading} each line is a full row (see {file.path}:{spanning[0]})")
    return quoted
