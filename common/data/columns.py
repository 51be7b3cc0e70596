"""Which shape a record has, by the flags and by its columns, and whether it asks not to be trained."""

import codecs
import functools
from dataclasses import dataclass
from typing import Any

from common.data.cells import as_switch, by_name, column_name
from common.data.messages import MARKS, read_messages
from common.data.shapes import (
    FIELD_ADVICE,
    PAIRS,
    PREFERENCES,
    SHAPES,
    Example,
    Shape,
    UnknownColumns,
    read_exchange,
    read_preference,
    read_prompt,
    read_text,
)
from common.errors import BadRow, UserError
from common.masking.chat import Chat

VERDICTS = ("label", "kto_tag", "is_correct", "correct")  # on an answer


class Unwanted(Exception):
    """The row itself says that it is not to be trained."""


@dataclass(frozen=True)
class Layout:
    """Which columns to train on: those that the user named, or else the usual ones."""

    prompt_field: str | None = None
    response_field: str | None = None
    text_field: str | None = None
    split_text: bool = False
    prompts_suffice: bool = False
    encoding: str | None = None  # of text files
    group: tuple[str, ...] = ()  # columns with several answers to one prompt

    def __post_init__(self) -> None:
        try:
            codecs.lookup(self.encoding or "utf-8")
        except LookupError:
            raise UserError(
                f"--encoding {self.encoding} is unknown. Give a name such as cp1250 or shift_jis."
            ) from None
        if self.group and (self.text_field or self.response_field):
            raise UserError(f"The answers are in {list(self.group)}. Remove --response_field and --text_field.")
        if self.text_field and (self.prompt_field or self.response_field):
            raise UserError("Give --text_field, or --prompt_field with --response_field, but not both.")

    def knows(self, columns: list[str]) -> bool:
        """Whether a record with these columns can be trained on."""
        try:
            self._shape_of(frozenset(map(column_name, columns)))
        except UnknownColumns:
            return False
        return True

    def _shapes(self) -> list[Shape]:
        """Returns the shapes that the flags and the recipe allow, in order."""
        prompt = column_name(self.prompt_field or "")
        response = column_name(self.response_field or "")
        if self.group:
            names = PREFERENCES if self.group == PREFERENCES[0] else [self.group]
            return [Shape(columns, read_preference) for columns in names]
        if self.text_field:
            return [Shape((column_name(self.text_field),), read_text)]
        shapes = list(SHAPES)
        if prompt or response:
            pairs = dict.fromkeys((prompt or asked, response or answered) for asked, answered in PAIRS)
            shapes = []
            for pair in pairs:
                may_be_alpaca = pair[0] == "input" and not prompt  # whose `input` belongs to its `instruction`
                shapes.append(Shape(pair, read_exchange, unless=("instruction",) if may_be_alpaca else ()))
            shapes += [Shape((prompt,), read_prompt)] if prompt else [x for x in SHAPES if x.read is read_prompt]
        return [shape for shape in shapes if self.prompts_suffice or shape.read is not read_prompt]

    @functools.lru_cache(256)  # noqa: B019  (a layout is a few strings)
    def _shape_of(self, columns: frozenset[str]) -> Shape:
        found = [shape for shape in self._shapes() if shape.fits(columns)]
        if not found and self.group:
            raise UnknownColumns(f"this recipe needs the columns {list(self.group)}; the row has {sorted(columns)}.")
        if not found:
            named = [name for name in (self.prompt_field, self.response_field, self.text_field) if name]
            problem = f"the row lacks one of {named}" if named else "cannot tell what to train on"
            raise UnknownColumns(f"{problem}; the columns are {sorted(columns)}. {FIELD_ADVICE}")
        if [shape.read for shape in found[:2]] == [read_exchange, read_exchange]:
            readings = f"{found[0].columns} or {found[1].columns}"
            raise UnknownColumns(f"the columns {sorted(columns)} can be read as {readings}. {FIELD_ADVICE}")
        return found[0]

    def recognise(self, value: Any, unused: set[str] | None = None) -> Example:
        """Returns a record's chat or chats, ready tokens or text, and adds what it leaves aside to `unused`."""
        unused = set() if unused is None else unused
        if isinstance(value, BadRow | Unwanted):
            raise value
        if isinstance(value, list) and not self.group:
            return Chat(read_messages(value, unused))
        if not isinstance(value, dict):
            raise BadRow(f"a row must be an object or a list of messages, not {str(value)[:40]!r}")
        row = by_name(value)
        shape = self._shape_of(frozenset(row))
        example: Example
        if self.group:
            example = self._read_group(row, shape.columns, unused)
        else:
            example = shape.read(row, shape.columns, unused)
        _require_wanted(row, has_answers=isinstance(example, Chat) and not self.prompts_suffice)
        unused.update(f"column '{name}'" for name in row)
        return example

    def _read_group(self, row: dict[str, Any], columns: tuple[str, ...], unused: set[str]) -> list[Chat]:
        """Returns a chat for each answer."""
        if self.prompt_field and column_name(self.prompt_field) in row:
            row["prompt"] = row.pop(column_name(self.prompt_field))
        answers = {name: row.pop(name) for name in columns}
        chats = [read_preference(row | {name: answers[name]}, (name,), unused) for name in columns[1:]]
        row[columns[0]] = answers[columns[0]]
        return [read_preference(row, columns[:1], unused), *chats]


def _require_wanted(row: dict[str, Any], has_answers: bool) -> None:
    """Honours a row's marks. Any other value of such a column, as a class's number is, leaves it unused."""
    marks = [name for name in row if name in MARKS or (has_answers and name in VERDICTS)]
    for name in marks:
        wanted = as_switch(row[name])
        if wanted is not None and (name != "label" or str(row[name]).strip().lower() in ("true", "false")):
            del row[name]
            if wanted != MARKS.get(name, True):
                raise Unwanted(f"row that its '{name}' marks as not to be trained")
