"""A source whose raw rows pass through a recipe's own function."""

import traceback
from collections.abc import Callable, Iterator
from typing import Any

import xxhash
from transformers import set_seed

from common.console import warn
from common.data.columns import Layout, Unwanted
from common.data.file_formats import Prose
from common.data.opening import Record, Warn
from common.data.sources import Source
from common.errors import BadRow, UserError

Transform = Callable[[Any], Any]  # a raw row -> the row to read, or None to drop it


class Transformed(Source):
    """It is known by what the function returns, so no change of its code, or of anything that it reads, finds a stale
    cache. That costs one pass over the raw rows at each start."""

    def __init__(self, source: Source, transform: Transform, layout: Layout) -> None:
        vars(self).update(vars(source))
        self.transform = transform
        self.layout = layout
        self._returned: str | None = None  # a digest of the last complete pass

    def fingerprint(self) -> list[str]:
        if self._returned is None:
            for _ in self.records(self.layout, lambda message: None):
                pass
        return [*super().fingerprint(), str(self._returned)]

    def records(self, layout: Layout, note: Warn = warn) -> Iterator[Record]:
        hasher = xxhash.xxh3_64()
        set_seed(0)  # a function that draws at random draws alike in each pass
        for record in super().records(layout, note):
            if not isinstance(record.value, BadRow):
                record.value = self._apply(record)
            hasher.update(repr(record.value).encode(errors="surrogatepass"))
            yield record
        if self._returned not in (None, hasher.hexdigest()):
            raise UserError(f"The transform gave other rows in a second pass over {self.name}. Have it keep no state.")
        self._returned = hasher.hexdigest()

    def _apply(self, record: Record) -> Any:
        is_prose = isinstance(record.value, Prose)
        try:
            row = self.transform({"text": str(record.value)} if is_prose else record.value)
        except Exception:  # it is the recipe's own code
            cause = traceback.format_exc(limit=-1).split("\n", 1)[1]
            raise UserError(f"{record.origin}: the transform fails on this row. Fix it there:\n{cause}") from None
        if row is None:
            return Unwanted("row for which the transform returns None")
        return Prose(row["text"]) if is_prose and isinstance(row, dict) and row.keys() == {"text"} else row
