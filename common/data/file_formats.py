"""One file -> its records. The content decides the format and the encoding; the suffix only breaks ties."""

import csv
import gzip
import io
import itertools
import json
import re
import zlib
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any, cast

import pyarrow as pa
import pyarrow.parquet as pq
from charset_normalizer import from_bytes

from common.console import warn
from common.data.columns import Layout, column_name
from common.errors import BadRow, UserError

MAX_ROW_CHARACTERS = 16 * 2**20
MAX_NESTING = 64
TEXT_PIECE_CHARACTERS = 2**18
HEAD_CHARACTERS = 2**16
TOO_LARGE = f"the row is longer than the limit of {MAX_ROW_CHARACTERS:,} characters"
TOO_DEEP = f"the row nests deeper than the limit of {MAX_NESTING} levels"
DELIMITERS = ",;\t|"


@dataclass
class Record:
    """One entry of a file, before its columns are understood."""

    origin: str  # file and line, for messages
    value: Any  # a BadRow where the file is broken
    continues: bool = False  # a piece of a long text that goes on in the next record


class Prose(str):
    """The content of a plain text file."""


class Decimal(float):
    """A JSON number that remembers its spelling, so that an answer of 1.50 stays 1.50."""

    spelling: str

    def __new__(cls, spelling: str) -> "Decimal":
        number = super().__new__(cls, spelling)
        number.spelling = str(spelling)
        return number


def read_file(path: Path, layout: Layout) -> Iterator[Record]:
    """Yields the records of one file in any format that we read."""
    try:
        with _open(path) as file:
            magic = file.read(8)
            file.seek(0)
            if magic.startswith((b"PAR1", b"ARROW1", b"\xff\xff\xff\xff")):
                yield from _read_columns(path, file, magic)
            elif magic.startswith((b"PK\x03\x04", b"\xd0\xcf\x11\xe0", b"%PDF-")):
                raise UserError(f"{path} is a workbook, an archive or a PDF. Save it as CSV, JSON Lines or text.")
            else:
                yield from _read_text(path, decode(path, file), layout)
    except (OSError, EOFError, zlib.error, pa.ArrowException) as error:
        raise UserError(f"Cannot read {path}: {error}. If it is cut short or damaged, copy it again.") from None
    except UnicodeError as error:
        raise UserError(f"{path} is not valid text ({error}). Save it as UTF-8.") from None


def _open(path: Path) -> IO[bytes]:
    with path.open("rb") as file:
        zipped = file.read(2) == b"\x1f\x8b"
    return cast(IO[bytes], gzip.open(path)) if zipped else path.open("rb")


def decode(path: Path, file: IO[bytes]) -> IO[str]:
    """Opens the bytes as text. Stray bytes survive as surrogates, so that the row that holds them can be named."""
    head = file.read(2**20)
    file.seek(0)
    # Almost any bytes are valid UTF-16 and Windows-1252, so one stray byte in UTF-8 must not bring them into play.
    allowed = ["utf_8", "utf_16", "utf_32"] + ["utf_16_le", "utf_16_be"] * (head.count(0) > len(head) / 8)
    allowed += ["cp1252"] * head.decode(errors="ignore").isascii()
    whole = (head[: len(head) - cut] for cut in range(4))  # the head may end inside a character
    matches = (from_bytes(part, cp_isolation=allowed, preemptive_behaviour=False).best() for part in whole)
    encoding = next((match.encoding for match in matches if match), "utf_8")
    if encoding == "cp1252":
        warn(f"{path} is not UTF-8; reading it as Windows-1252. Check its accents with --dry_run.")
    return io.TextIOWrapper(file, "utf-8-sig" if encoding == "utf_8" else encoding, errors="surrogateescape")


def _read_text(path: Path, file: IO[str], layout: Layout) -> Iterator[Record]:
    head = file.read(HEAD_CHARACTERS)
    file.seek(0)
    suffix = Path(path.name.lower().removesuffix(".gz")).suffix
    start = head.lstrip()
    if re.match(r'\{\s*"|\[\s*(\{\s*"|\[\s*\{)', start):
        yield from _read_json(path, file, start)
    elif header := find_header(head, layout, suffix in (".csv", ".tsv")):
        yield from read_table(path, file, *header)
    elif suffix in (".json", ".jsonl", ".ndjson") and not re.match(r"[^{\[]*$", start):
        yield from _read_json(path, file, start)
    elif head.count("\0") > 1 + len(head) / 1000:
        raise UserError(f"{path} is a binary file. Give JSON, JSON Lines, CSV, TSV, parquet or text.")
    elif suffix in (".json", ".jsonl", ".ndjson") and start:
        raise UserError(f"{path}, line 1: no JSON in this file. If it is plain text, name it .txt.")
    else:
        yield from _read_prose(path, file, layout.split_text)


# ---- JSON


def _unique_keys(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    value = dict(pairs)
    if len(value) < len(pairs):
        keys = [key for key, _ in pairs]
        value["\0repeated"] = next(key for key in value if keys.count(key) > 1)
    return value


_DECODER = json.JSONDecoder(object_pairs_hook=_unique_keys, parse_float=Decimal, strict=False)


def _checked(value: Any) -> Any:
    """Returns the value, or the BadRow that says what is wrong with it."""
    level = [value]
    for _ in range(MAX_NESTING + 1):
        level = [item for item in level if isinstance(item, dict | list)]
        if not level:
            return value
        for item in level:
            if isinstance(item, dict) and "\0repeated" in item:
                return BadRow("the key '{}' appears twice".format(item["\0repeated"]))
        level = [child for item in level for child in (item.values() if isinstance(item, dict) else item)]
    return BadRow(TOO_DEEP)


def _parse_line(line: str) -> Any:
    try:
        return _checked(_DECODER.decode(line))
    except RecursionError:
        return BadRow(TOO_DEEP)
    except ValueError as error:
        return BadRow(f"invalid JSON ({getattr(error, 'msg', error)}, column {getattr(error, 'colno', 1)})")


def _read_json(path: Path, file: IO[str], start: str) -> Iterator[Record]:
    first = start.split("\n", 1)[0].strip()
    # jllm's lines are lists of one-key objects; any other list holds the rows themselves.
    is_chat = re.match(r'\[\s*\{\s*"(system|user|assistant)"\s*:\s*"(?:[^"\\]|\\.)*("\s*\}|\\?$)', first)
    if start.startswith("[") and not is_chat:
        records = _read_json_values(path, file, in_array=True)
    elif first == "{" or (first.endswith((",", "[", "{")) and isinstance(_parse_line(first.rstrip(",")), BadRow)):
        records = _read_json_values(path, file, in_array=False)
    else:
        records = _read_json_lines(path, file)
    for record in records:
        wrapped = [key for key in ("data", "rows", "train") if isinstance(record.value, dict) and key in record.value]
        rows = record.value[wrapped[0]] if wrapped else None
        if isinstance(rows, list) and rows and isinstance(rows[0], dict) and not Layout().knows(list(record.value)):
            yield from (Record(f"{record.origin}, row {number}", row) for number, row in enumerate(rows, start=1))
        else:
            yield record


def _read_json_lines(path: Path, file: IO[str]) -> Iterator[Record]:
    for number, line in enumerate(iter(lambda: file.readline(MAX_ROW_CHARACTERS + 1), ""), start=1):
        origin = f"{path}, line {number}"
        if len(line) > MAX_ROW_CHARACTERS:
            yield Record(origin, BadRow(TOO_LARGE))
            while line and not line.endswith("\n"):
                line = file.readline(MAX_ROW_CHARACTERS)
        elif line := line.strip().lstrip("\ufeff").rstrip(",\x1a"):  # joined files keep their byte-order marks
            yield Record(origin, _parse_line(line))


def _read_json_values(path: Path, file: IO[str], in_array: bool) -> Iterator[Record]:
    """Streams the items of an array, or objects that span lines. After a syntax error no row can be trusted."""
    text, position, line, count, is_open = "", 0, 1, 0, False
    gap = re.compile(r"[\s,\x1a]*")
    while True:
        start = cast(re.Match[str], gap.match(text, position)).end()
        line += text.count("\n", position, start)
        position = start
        if in_array and text[position : position + 1] == ("]" if is_open else "["):
            position, is_open = position + 1, not is_open
            continue
        try:
            value, end = _DECODER.raw_decode(text, position)
        except RecursionError:
            raise UserError(f"{path}, line {line}: {TOO_DEEP}. Remove it.") from None
        except json.JSONDecodeError as error:
            unread = len(text) - position
            more = file.read(max(unread, HEAD_CHARACTERS)) if unread <= MAX_ROW_CHARACTERS else ""
            if more:
                text, position = text[position:] + more, 0
                continue
            if not unread and not is_open:
                return
            cut_by_limit = unread > MAX_ROW_CHARACTERS and ("Unterminated" in error.msg or error.pos > len(text) - 9)
            cause = TOO_LARGE if cut_by_limit else f"invalid JSON ({error.msg if unread else 'the file ends early'})"
            line += text.count("\n", position, error.pos)
            raise UserError(f"{path}, line {line}: {cause}. Repair the file there.") from None
        count += 1
        value = BadRow(TOO_LARGE) if end - position > MAX_ROW_CHARACTERS else _checked(value)
        yield Record(f"{path}, line {line} (row {count})", value)
        line += text.count("\n", position, end)
        position = end


# ---- tables


def find_header(head: str, layout: Layout, named_as_table: bool) -> tuple[int, str] | None:
    """Returns the count of lines above a table's header and its delimiter, or None if the text is no table."""
    lines = [line[:4096] for line in head.split("\n")[:30]]
    candidates = [
        (above, delimiter, [cell for cell in next(csv.reader([line], delimiter=delimiter), []) if cell.strip()])
        for above, line in enumerate(lines)
        for delimiter in DELIMITERS
    ]
    known = [entry for entry in candidates if layout.knows(entry[2]) and (named_as_table or len(entry[2]) > 1)]
    if not known and not named_as_table:
        return None
    if known:
        first = known[0][0]
        known = [entry for entry in known if entry[0] == first]
    # Without a known column, the first line with cells still makes the error list what it found.
    options = known or [entry for entry in candidates if len(entry[2]) > 1][:1] or candidates
    above, delimiter, _ = max(options, key=lambda entry: len(entry[2]))
    return above, delimiter


def read_table(path: Path, file: IO[str], lines_above: int, delimiter: str) -> Iterator[Record]:
    """Yields the records of a CSV or TSV file. Every cell is text."""
    csv.field_size_limit(MAX_ROW_CHARACTERS)
    lines = itertools.islice(iter(lambda: file.readline(MAX_ROW_CHARACTERS + 2), ""), lines_above, None)
    header_line = next(lines, "")
    spaced = f"{delimiter} " in header_line  # typed by hand as `a, b`
    header = next(csv.reader([header_line], delimiter=delimiter, skipinitialspace=spaced), [])
    names = [column_name(name) for name in header]
    if repeated := {name for name in names if name and names.count(name) > 1}:
        raise UserError(f"{path}, line {lines_above + 1}: the column {sorted(repeated)} appears twice. Rename one.")
    while names and not names[-1]:
        names.pop()
    reader = csv.reader(lines, delimiter=delimiter, strict=True, skipinitialspace=spaced)
    while True:
        origin = f"{path}, line {lines_above + reader.line_num + 2}"
        try:
            cells = next(reader, None)
        except csv.Error as error:
            cause = TOO_LARGE if "limit" in str(error) else f"broken quotes ({error})"
            raise UserError(f'{origin}: {cause}. Put the cell in quotes and double each " inside it.') from None
        if cells is None:
            return
        if not any(cell.strip(" \t\x1a") for cell in cells) or cells == header:
            continue  # an empty row, or the header again where two exports were joined
        if len(cells) < len(names) - 1 or any(cell.strip() for cell in cells[len(names) :]):
            yield Record(
                origin, BadRow(f"{len(cells)} cells under {len(names)} columns; quote cells with {delimiter!r}")
            )
        else:
            yield Record(origin, {name: cell for name, cell in zip(names, cells, strict=False) if name})


def without_nulls(value: Any) -> Any:
    """Removes null entries: Arrow gives every row every key of its column, also those that it never had."""
    if isinstance(value, dict):
        return {key: without_nulls(item) for key, item in value.items() if item is not None}
    return [without_nulls(item) for item in value] if isinstance(value, list) else value


def _read_columns(path: Path, file: IO[bytes], magic: bytes) -> Iterator[Record]:
    if magic.startswith(b"PAR1"):
        batches = pq.ParquetFile(file).iter_batches(batch_size=256)
    elif magic.startswith(b"ARROW1"):
        reader = pa.ipc.open_file(file)
        batches = (reader.get_batch(index) for index in range(reader.num_record_batches))
    else:
        batches = pa.ipc.open_stream(file)
    for number, row in enumerate((row for batch in batches for row in batch.to_pylist()), start=1):
        yield Record(f"{path}, row {number}", without_nulls(row))


# ---- plain text


def _read_prose(path: Path, file: IO[str], split_text: bool) -> Iterator[Record]:
    """Yields one document, or one for each paragraph, in pieces of bounded size that end before a line break."""
    piece: list[str] = []
    size, first_line, number, after_blank = 0, 1, 1, False
    for line in iter(lambda: file.readline(TEXT_PIECE_CHARACTERS), ""):
        if line.strip():
            ends = split_text and after_blank
            if piece and (ends or size >= TEXT_PIECE_CHARACTERS):
                text = "".join(piece)
                yield Record(f"{path}, line {first_line}", Prose(text.rstrip()), continues=not ends)
                piece, size = [] if ends else [text[len(text.rstrip()) :]], 0
                first_line = number
            first_line = first_line if piece else number
        after_blank = not line.strip()
        if piece or not after_blank:
            piece.append(line)
            size += len(line)
        number += line.endswith("\n")
    if piece:
        yield Record(f"{path}, line {first_line}", Prose("".join(piece).rstrip()))
