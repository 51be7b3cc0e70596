"""The rows of a JSON file: one a line, an array, objects that span lines, or an array inside an object."""

import itertools
import json
import re
from collections import Counter
from collections.abc import Generator, Iterator
from pathlib import Path
from typing import IO, Any, cast

from common.data.cells import column_name
from common.data.columns import Layout
from common.data.opening import HEAD_CHARACTERS, MAX_ROW_CHARACTERS, TOO_LARGE, Record, Warn, open_text
from common.errors import BadRow, UserError

MAX_NESTING = 64
MAX_SKIPPED = 16  # times a row's limit; the end of a longer line is not looked for
TOO_DEEP = f"the row nests deeper than the limit of {MAX_NESTING} levels"
WRAPPERS = ("data", "rows", "train")


class Decimal(float):
    """A JSON number that remembers its spelling, so that an answer of 1.50 stays 1.50."""

    spelling: str

    def __new__(cls, spelling: str) -> "Decimal":
        number = super().__new__(cls, spelling)
        number.spelling = str(spelling)
        return number

    def __repr__(self) -> str:
        return self.spelling


def _unique_keys(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    value = dict(pairs)
    if len(value) < len(pairs):
        value["\0repeated"] = Counter(key for key, _ in pairs).most_common(1)[0][0]
    return value


_DECODER = json.JSONDecoder(object_pairs_hook=_unique_keys, parse_float=Decimal, strict=False)


def _checked(value: Any) -> Any:
    """Returns the value, or the BadRow that says what is wrong with it."""
    level, containers = [value], (dict, list)
    for _ in range(MAX_NESTING + 1):
        level = [item for item in level if isinstance(item, containers)]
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


def read_json_rows(path: Path, encoding: str, head: str, note: Warn) -> Iterator[Record]:
    """Yields the rows of a JSON file of any shape, whose text begins with `head`."""
    start = head.lstrip()
    first = start.split("\n", 1)[0].strip()
    with open_text(path, encoding) as file:
        if opening := _large_wrapper(path, encoding, head):
            yield from _read_wrapped(path, file, opening, note)
            return
        if start.startswith("[") and not _is_a_chat_a_line(path, start):
            records: Iterator[Record] = _read_json_values(path, file, in_array=True)
        elif first == "{" or (first.endswith((",", "[", "{")) and isinstance(_parse_line(first.rstrip(",")), BadRow)):
            records = _read_json_values(path, file, in_array=False)
        else:
            records = _read_json_lines(path, file)
        for record in records:
            wrapped = [key for key in WRAPPERS if isinstance(record.value, dict) and key in record.value]
            rows = record.value[wrapped[0]] if wrapped else None
            if isinstance(rows, list) and rows and isinstance(rows[0], dict) and not Layout().knows(list(record.value)):
                _note_other_keys(path, wrapped[0], record.value, note)
                yield from (Record(f"{record.origin}, row {number}", row) for number, row in enumerate(rows, start=1))
            else:
                yield record


def _is_a_chat_a_line(path: Path, start: str) -> bool:
    """Whether a file that begins with a list has one list of messages on each line. Any other list holds the rows."""
    first, _, rest = (part.strip() for part in start.partition("\n"))
    if re.match(r'\[\s*\{\s*"(system|user|assistant)"\s*:\s*"(?:[^"\\]|\\.)*("\s*\}|\\?$)', first):  # jllm's
        return True
    has_lines = rest.startswith("[") or (not rest and bool({".jsonl", ".ndjson"} & set(path.suffixes)))
    try:
        item = _DECODER.raw_decode(first[1:].lstrip())[0]
    except (ValueError, RecursionError):  # it may be longer than the head
        return has_lines and bool(re.match(r'\[\s*\{\s*"(role|from|content)"', first))
    keys = set(map(column_name, item)) if isinstance(item, dict) else set()
    return has_lines and bool(keys & {"role", "from", "human"}) and not Layout().knows(list(keys))


def _note_other_keys(path: Path, used: str, wrapper: dict[str, Any], note: Warn) -> None:
    if others := [key for key in wrapper if key != used]:
        note(f"{path}: the rows are those under '{used}'; not used: {', '.join(others)}")


def _large_wrapper(path: Path, encoding: str, head: str) -> re.Match[str] | None:
    """Matches the key of the rows in a file that is one object around them, and too large to be parsed as one."""
    keys = re.finditer(rf'"({"|".join(WRAPPERS)})"\s*:\s*(?=\[\s*\{{)', head)
    key = next(
        (key for key in itertools.islice(keys, 9) if isinstance(_parse_line(head[: key.end()] + "0}"), dict)), None
    )
    if key:
        with open_text(path, encoding) as file:
            text = file.read(MAX_ROW_CHARACTERS)
        try:
            _DECODER.raw_decode(text.lstrip())
        except (ValueError, RecursionError):
            return key if len(text) == MAX_ROW_CHARACTERS else None
    return None


def _read_wrapped(path: Path, file: IO[str], key: re.Match[str], note: Warn) -> Iterator[Record]:
    before = file.read(key.end())
    after = yield from _read_json_values(path, file, in_array=True, line=1 + before.count("\n"), one_array=True)
    if isinstance(wrapper := _parse_line(f"{before}0{after}"), BadRow):
        raise UserError(f"{path}, after the rows under '{key[1]}': {wrapper}. Repair the file there.")
    _note_other_keys(path, key[1], wrapper, note)


def _read_json_lines(path: Path, file: IO[str]) -> Iterator[Record]:
    for number, line in enumerate(iter(lambda: file.readline(MAX_ROW_CHARACTERS + 1), ""), start=1):
        origin = f"{path}, line {number}"
        if len(line) > MAX_ROW_CHARACTERS:
            yield Record(origin, BadRow(TOO_LARGE))
            rest = (file.readline(MAX_ROW_CHARACTERS) for _ in range(MAX_SKIPPED))
            if not line.endswith("\n") and all(part and not part.endswith("\n") for part in rest):
                raise UserError(f"{origin}: {TOO_LARGE}, by far. Remove it.")
        elif line := line.strip().lstrip("\ufeff").rstrip(",\x1a"):  # joined files keep their byte-order marks
            yield Record(origin, _parse_line(line))


def _read_json_values(
    path: Path, file: IO[str], in_array: bool, line: int = 1, one_array: bool = False
) -> Generator[Record, None, str]:
    """Streams the items of an array, or objects that span lines. After a syntax error no row can be trusted.
    With `one_array`, it returns the text after the first array."""
    text, position, count, is_open = "", 0, 0, False
    gap = re.compile(r"[\s,\x1a]*")
    while True:
        start = cast(re.Match[str], gap.match(text, position)).end()
        line += text.count("\n", position, start)
        position = start
        if in_array and text[position : position + 1] == ("]" if is_open else "["):
            position, is_open = position + 1, not is_open
            if one_array and not is_open:
                return text[position:] + file.read()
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
                return ""
            cut_by_limit = unread > MAX_ROW_CHARACTERS and ("Unterminated" in error.msg or error.pos > len(text) - 9)
            cause = TOO_LARGE if cut_by_limit else f"invalid JSON ({error.msg if unread else 'the file ends early'})"
            line += text.count("\n", position, error.pos)
            raise UserError(f"{path}, line {line}: {cause}. Repair the file there.") from None
        except ValueError:  # Python's limit on the digits of an integer
            raise UserError(f"{path}, line {line}: a number has too many digits. Put it in quotes.") from None
        count += 1
        value = BadRow(TOO_LARGE) if end - position > MAX_ROW_CHARACTERS else _checked(value)
        yield Record(f"{path}, line {line} (row {count})", value)
        line += text.count("\n", position, end)
        position = end
