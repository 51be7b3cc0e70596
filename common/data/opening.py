"""Opens a user's file as bytes or as text, and defines the record that every format yields."""

import bz2
import codecs
import gzip
import io
import lzma
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

import pyarrow as pa

from common.errors import UserError

MAX_ROW_CHARACTERS = 16 * 2**20
HEAD_CHARACTERS = 2**16
MAX_BLANK_BYTES = 2**21
TOO_LARGE = f"the row is longer than the limit of {MAX_ROW_CHARACTERS:,} characters"
# By a file's first bytes, since browsers unpack a download and keep its name.
DECOMPRESSORS: dict[bytes, Callable[[Path], Any]] = {
    rb"\x1f\x8b": gzip.open,
    rb"BZh\d1AY": bz2.open,
    rb"\xfd7zXZ": lzma.open,
    rb"\x28\xb5\x2f\xfd": lambda path: io.BufferedReader(pa.input_stream(path, "zstd")),  # type: ignore[type-var]
}
Warn = Callable[[str], None]


@dataclass
class Record:
    """One entry of a file, before its columns are understood."""

    origin: str  # file and line, for messages
    value: Any  # a BadRow where the file is broken
    continues: bool = False  # a piece of a long text that continues in the next record
    columns: dict[str, float] | None = None  # the numbers to carry, once they are taken out of `value`


def open_bytes(path: Path) -> IO[bytes]:
    """Opens a file, which may be compressed."""
    with path.open("rb") as file:
        start = file.read(8)
    opener = next((opener for magic, opener in DECOMPRESSORS.items() if re.match(magic, start)), None)
    return opener(path) if opener else path.open("rb")


class _BlankLimit(io.RawIOBase):
    """Refuses an endless run of white space, which a small compressed file can hold and no row's limit counts."""

    def __init__(self, file: IO[bytes], path: Path) -> None:
        self.file = file
        self.path = path
        self.blank = 0

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        block = self.file.read(len(buffer))
        self.blank = 0 if block.strip(b" \t\r\n\0") else self.blank + len(block)
        if self.blank > MAX_BLANK_BYTES:
            raise UserError(f"{self.path} has more than {MAX_BLANK_BYTES:,} blanks in a row. Remove them.")
        buffer[: len(block)] = block
        return len(block)


@contextmanager
def open_text(path: Path, encoding: str) -> Iterator[IO[str]]:
    """Opens a file as text. A bad byte becomes a surrogate, so that the row that holds them can be named."""
    encoding = "utf-8-sig" if codecs.lookup(encoding).name == "utf-8" else encoding
    with open_bytes(path) as file:
        yield io.TextIOWrapper(io.BufferedReader(_BlankLimit(file, path)), encoding, errors="surrogateescape")
