"""One file -> its records. The suffix decides the format, and the content decides only what a suffix leaves open."""

import json
import lzma
import re
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any

import pyarrow as pa
import pyarrow.parquet as pq

from common.console import warn
from common.data.cells import BAD_BYTE, NOT_TEXT
from common.data.columns import Layout
from common.data.json_files import read_json_rows
from common.data.opening import HEAD_CHARACTERS, Record, Warn, open_bytes, open_text
from common.data.tables import find_header, read_table, read_workbook
from common.errors import UserError

TEXT_PIECE_CHARACTERS = 2**18
SUFFIXES = {
    "JSON": ".json .jsonl .ndjson .jsonlines", "a table": ".csv .tsv .tab", "a workbook": ".xlsx .xlsm .xls .ods",
    "parquet": ".parquet .pq", "Arrow": ".arrow .feather", "text": ".txt .text",
}  # fmt: skip
FORMATS = {suffix: name for name, suffixes in SUFFIXES.items() for suffix in suffixes.split()}
COMPRESSED = re.compile(r"\.(gz|gzip|bz2|xz|zst|zstd)$", re.IGNORECASE)
MAGIC_BYTES = {
    rb"PAR1": "parquet",
    rb"ARROW1|\xff{4}": "Arrow",
    rb"PK\x03\x04|\xd0\xcf\x11\xe0": "a workbook",
    rb"%PDF-": "a PDF. Save its text as .txt",
    rb"(?s).{257}ustar[ \0]": "a tar archive. Unpack it",
    rb"version https://git-lfs": "a Git LFS pointer, not the data. Run `git lfs pull`",
    rb"(?i)\s*<(!doctype html|html)": "an HTML page, perhaps of a failed download. Download it again, or name it .html",
}


class Prose(str):
    """The content of a plain text file."""


def format_of(path: Path) -> str | None:
    """Returns the format that a file's suffix names, if it names one."""
    return FORMATS.get(Path(COMPRESSED.sub("", path.name)).suffix.lower())


def read_file(path: Path, layout: Layout, note: Warn = warn) -> Iterator[Record]:
    """Yields the records of one file in any format that we read. `note` takes the warnings."""
    try:
        with open_bytes(path) as file:
            head = file.read(2**20)
        named = format_of(path)
        found = next((name for magic, name in MAGIC_BYTES.items() if re.match(magic, head)), None)
        if found and found not in SUFFIXES and not (".htm" in path.name.lower() and "HTML" in found):
            raise UserError(f"{path} is {found}.")
        if found == "a workbook" and named != found:
            raise UserError(f"{path} is a workbook or a zip archive. Name a workbook .xlsx; unpack an archive.")
        if named and (found or named in MAGIC_BYTES.values()) and found != named:
            raise UserError(f"{path} is named as {named}, but is {found or 'not'}. Download it again, or rename it.")
        if found in ("parquet", "Arrow"):
            yield from _read_columns(path, head)
        elif found == "a workbook":
            yield from read_workbook(path, layout, note)
        else:
            yield from _read_text(path, layout.encoding or json.detect_encoding(head), layout, note)
    except (OSError, EOFError, zlib.error, lzma.LZMAError, pa.ArrowException) as error:
        raise UserError(f"Cannot read {path}: {error}. If it is cut short or damaged, copy it again.") from None
    except UnicodeError as error:
        raise UserError(f"{path} is not valid text ({error}). Save it as UTF-8, or give its --encoding.") from None


def _read_text(path: Path, encoding: str, layout: Layout, note: Warn) -> Iterator[Record]:
    with open_text(path, encoding) as file:
        head, named = file.read(HEAD_CHARACTERS), format_of(path)
    if head.count("\0") > 1 + len(head) / 1000:
        raise UserError(f"{path} is a binary file, or text that needs --encoding. Give JSON, CSV, parquet or text.")
    if named == "JSON" and head.strip() and not re.search(r"[{\[]", head):
        raise UserError(f"{path}, line 1: no JSON in this file. If it is a table or plain text, name it .csv or .txt.")
    if named == "JSON" or re.match(r'\s*(\{\s*"|\[\s*(\{\s*"|\[\s*\{))', head):
        yield from read_json_rows(path, encoding, head, note)
        return
    with open_text(path, encoding) as file:
        if header := find_header(head, layout, named == "a table"):
            if title := [line for line in head.split("\n")[: header.lines_above] if line.strip(",;\t |")]:
                note(f"{path}: the header is line {header.lines_above + 1}; not used above it: {title[0][:60]!r}")
            yield from read_table(path, file, header.lines_above, header.delimiter)
        else:
            yield from _read_prose(path, file, layout.split_text)


def without_nulls(value: Any) -> Any:
    """Removes null entries: Arrow gives every row every key of its column, also those that it never had."""
    if isinstance(value, dict):
        return {key: without_nulls(item) for key, item in value.items() if item is not None}
    return [without_nulls(item) for item in value] if isinstance(value, list) else value


def _read_columns(path: Path, head: bytes) -> Iterator[Record]:
    with open_bytes(path) as file:
        if head.startswith(b"PAR1"):
            batches = pq.ParquetFile(file).iter_batches(batch_size=256)
        elif head.startswith(b"ARROW1"):
            reader = pa.ipc.open_file(file)
            batches = (reader.get_batch(index) for index in range(reader.num_record_batches))
        else:
            batches = pa.ipc.open_stream(file)
        for number, row in enumerate((row for batch in batches for row in batch.to_pylist()), start=1):
            yield Record(f"{path}, row {number}", without_nulls(row))


def _read_prose(path: Path, file: IO[str], split_text: bool) -> Iterator[Record]:
    """Yields one document, or one for each paragraph, in pieces of bounded size that end before a line break."""
    piece: list[str] = []
    size, first_line, number, after_blank = 0, 1, 1, False
    for line in iter(lambda: file.readline(TEXT_PIECE_CHARACTERS), ""):
        if not line.isascii() and BAD_BYTE.search(line):
            raise UserError(f"{path}, line {number} {NOT_TEXT}.")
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
