"""What one cell or key of a user's row means: its name, its text, its JSON, or a mark that says "do not train"."""

import contextlib
import functools
import json
import math
import re
from typing import Any

from common.errors import BadRow

BAD_BYTE = re.compile("[\ud800-\udfff]")  # as `open_text` leaves one
NOT_TEXT = "holds bytes that are not valid text; save the file as UTF-8, or give its --encoding, such as cp1252"
TRUTH = dict.fromkeys(("1", "1.0", "true", "yes"), True) | dict.fromkeys(("0", "0.0", "false", "no"), False)


@functools.lru_cache(4096)
def column_name(name: str) -> str:
    """Returns a column's name without differences in case, spaces and hyphens."""
    return re.sub(r"[\s_-]+", "_", name.replace("\ufeff", "").strip().lower())


def by_name(value: dict[str, Any]) -> dict[str, Any]:
    """Returns a copy with plain names, from which the reader pops what it uses. NaN is pandas' empty cell."""
    row = {column_name(key): item if item == item else "" for key, item in value.items()}
    if len(row) < len(value):
        raise BadRow(f"two of the keys {list(value)} differ only in case or spaces")
    return row


def as_text(value: Any, name: str) -> str:
    """Returns a cell as text; a number keeps its spelling. `name` is for the error."""
    if isinstance(value, str) and value.isascii():
        return value
    if isinstance(value, bool | int | float):
        return getattr(value, "spelling", None) or json.dumps(value)
    if not isinstance(value, str):
        raise BadRow(f"'{name}' must be text, but is {'null' if value is None else type(value).__name__}")
    if BAD_BYTE.search(value):
        raise BadRow(f"'{name}' {NOT_TEXT}")
    return value


def as_number(value: Any, name: str) -> float:
    """Returns a cell as a finite number, which a table holds as text."""
    with contextlib.suppress(TypeError, ValueError, OverflowError):
        if math.isfinite(number := float(value)):
            return number
    raise BadRow(f"this recipe needs a number in the column '{name}', but the row has {str(value)[:40]!r}")


def pop_text(row: dict[str, Any], *names: str) -> str:
    """Removes and returns the first of these cells that holds any text. 0 is text, and null is not."""
    for name in names:
        if name in row and (value := row.pop(name)) not in (None, "", [], {}):
            return as_text(value, name)
    return ""


def as_json(value: Any, name: str) -> Any:
    """Parses JSON that is held in a string, as in CSV cells and OpenAI's arguments."""
    if not isinstance(value, str):
        return value
    try:
        return json.loads(as_text(value, name))
    except (ValueError, RecursionError):
        raise BadRow(f"'{name}' must hold JSON, but is {value[:40]!r}") from None


def as_switch(value: Any) -> bool | None:
    """Returns a cell that says yes or no, in any spelling; else None."""
    return TRUTH.get(str(float(value) if isinstance(value, float) else value).strip().lower())
