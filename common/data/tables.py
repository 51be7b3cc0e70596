"""The rows of a table: CSV, TSV or a workbook. Every cell is text."""

import csv
import io
import itertools
from collections import Counter
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import IO, Any, NamedTuple

from common.data.cells import column_name
from common.data.columns import Layout
from common.data.opening import MAX_ROW_CHARACTERS, TOO_LARGE, Record, Warn, open_bytes
from common.data.splits import HELD_OUT_WORDS
from common.errors import BadRow, UserError

DELIMITERS = ",;\t|"
HEADER_LINES = 30
UNREAD_SHEET = "has rows to train on too, but only one sheet is read."


def _known_header(lines: list[list[str]], layout: Layout) -> int | None:
    """Returns the first line that names known columns and has only a title above it, given each line's filled cells."""
    for index, cells in enumerate(lines):
        if layout.knows(cells):
            # Under a line that is as wide, it is more likely a row of data with a word such as "text" in it.
            is_widest = all(len(above) < max(len(cells), 2) for above in lines[:index])
            is_pair = len(cells) > 1 and not any(layout.knows([cell]) for cell in cells)
            if is_widest or (is_pair and (len(cells) == 2 or not lines[index - 1])):
                return index
    return None


def _filled(cells: Iterable[str]) -> list[str]:
    return [cell for cell in cells if cell.strip()]


class Header(NamedTuple):
    """A line that may be a table's header."""

    lines_above: int
    delimiter: str
    columns: int


def find_header(head: str, layout: Layout, named_as_table: bool) -> Header | None:
    """Returns a table's header, or None if the text is no table. A file that is not `named_as_table` is one only if its
    first line names known columns, and the next lines fit it."""
    lines = [line[:4096] for line in head.split("\n")[:HEADER_LINES]]
    known: list[Header] = []  # for each delimiter, the first line that names known columns
    split: list[Header] = []  # and the first that it splits at all
    for delimiter in DELIMITERS:
        cells = [_filled(next(csv.reader([line], delimiter=delimiter), [])) for line in lines]
        above = _known_header(cells if named_as_table else cells[:1], layout)
        if above is not None and (named_as_table or _fits_first_line(head, delimiter)):
            known.append(Header(above, delimiter, len(cells[above])))
        above = next((index for index, line in enumerate(cells) if len(line) > 1), None)
        if above is not None:
            split.append(Header(above, delimiter, len(cells[above])))

    # A lone "text" is no header where another delimiter shows a table above it.
    table_start = min((header.lines_above for header in split), default=len(lines))
    known = [header for header in known if header.columns > 1 or header.lines_above <= table_start + 1]
    if not known and not named_as_table:
        return None
    # Without a known column, the first line with cells still makes the error list what it found.
    candidates = known or split or [Header(0, ",", 1)]
    return min(candidates, key=lambda header: (header.lines_above, -header.columns))  # the first, then the widest


def _fits_first_line(head: str, delimiter: str) -> bool:
    csv.field_size_limit(MAX_ROW_CHARACTERS)
    header, *rows = filter(None, itertools.islice(csv.reader(io.StringIO(head), delimiter=delimiter), HEADER_LINES))
    complete = rows[:-1] or rows  # the head may end inside the last
    return len(_filled(header)) > 1 and bool(rows) and all(len(row) == len(header) for row in complete if _filled(row))


def _records(place: str, header: list[str], rows: Iterable[tuple[str, list[str]]], fix: str) -> Iterator[Record]:
    names = [column_name(name) for name in header]
    if repeated := {name for name, count in Counter(names).items() if name and count > 1}:
        raise UserError(f"{place}: the column {sorted(repeated)} appears twice. Rename one.")
    while names and not names[-1]:
        names.pop()
    for origin, cells in rows:
        if not any(cell.strip(" \t\x1a") for cell in cells) or cells == header:
            continue  # an empty row, or the header again where two exports were joined
        if len(cells) < len(names) - 1 or any(cell.strip() for cell in cells[len(names) :]):
            yield Record(origin, BadRow(f"{len(cells)} cells under {len(names)} columns; {fix}"))
        else:
            pairs = enumerate(zip(names, cells, strict=False), start=1)
            yield Record(origin, {name or f"(unnamed_{n})": cell for n, (name, cell) in pairs if name or cell.strip()})


def read_table(path: Path, file: IO[str], lines_above: int, delimiter: str) -> Iterator[Record]:
    """Yields the records of a CSV or TSV file."""
    csv.field_size_limit(MAX_ROW_CHARACTERS)
    lines = itertools.islice(iter(lambda: file.readline(MAX_ROW_CHARACTERS + 2), ""), lines_above, None)
    header_line = next(lines, "")
    spaced = f"{delimiter} " in header_line  # typed by hand as `a, b`
    header = next(csv.reader([header_line], delimiter=delimiter, skipinitialspace=spaced), [])
    reader = csv.reader(lines, delimiter=delimiter, strict=True, skipinitialspace=spaced)

    def rows() -> Iterator[tuple[str, list[str]]]:
        origin = f"{path}, line {lines_above + 2}"
        try:
            for cells in reader:
                if delimiter == "\t" and _swallows_rows(cells):
                    raise csv.Error("an opening quote takes in the next row")
                yield origin, cells
                origin = f"{path}, line {lines_above + reader.line_num + 2}"
        except csv.Error as error:
            cause = TOO_LARGE if "limit" in str(error) else f"broken quotes ({error})"
            raise UserError(f'{origin}: {cause}. Put the cell in quotes and double each " inside it.') from None

    return _records(f"{path}, line {lines_above + 1}", header, rows(), f"quote cells with {delimiter!r}")


def _swallows_rows(cells: list[str]) -> bool:
    """Whether each line of a quoted cell would be a row of its own. Many TSV files never quote."""
    lines = [line.split("\t") for line in "\t".join(cells).split("\n") if line]
    return len(cells) > 1 and len(lines) > 1 and all(len(line) == len(cells) and line[0] for line in lines)


def read_workbook(path: Path, layout: Layout, note: Warn) -> Iterator[Record]:
    """Yields the records of the first sheet that has known columns."""
    from python_calamine import CalamineError, CalamineWorkbook

    def text(cell: Any) -> str:
        return f"{cell:.15g}" if isinstance(cell, float) else str(cell).replace("\r\n", "\n")  # as Excel shows it

    try:
        with open_bytes(path) as file:
            book = CalamineWorkbook.from_filelike(file)
        sheets = {name: book.get_sheet_by_name(name).to_python(skip_empty_area=False) for name in book.sheet_names}
    except CalamineError as error:
        raise UserError(f"Cannot read {path} as a workbook: {error}. Save it again, or as CSV.") from None
    tables = {name: [list(map(text, row)) for row in rows] for name, rows in sheets.items() if rows}
    headers = {name: _known_header(list(map(_filled, rows[:HEADER_LINES])), layout) for name, rows in tables.items()}
    if not tables:
        return
    name = min(tables, key=lambda name: (headers[name] is None, name.lower() in HELD_OUT_WORDS))
    if others := [other for other in tables if other != name]:
        note(f"{path}: the rows are those of the sheet '{name}'; not read: {', '.join(others)}")
    for other in others:
        if headers[other] is not None and other.lower() not in HELD_OUT_WORDS:
            note(f"{path}: the sheet '{other}' {UNREAD_SHEET}")
    above = headers[name] or next(index for index, row in enumerate(tables[name]) if _filled(row))
    rows = [(f"{path}, sheet {name}, row {number}", row) for number, row in enumerate(tables[name], start=1)][above:]
    yield from _records(*rows[0], rows[1:], "give every column a name")
