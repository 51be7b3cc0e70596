"""Which shape a record has, by the flags and by its columns, and whether it asks not to be trained."""

import codecs
import functools
from dataclasses import dataclass
from typing import Any

from common.data.cells import as_switch, by_name, column_name
from common.data.messages import MARKS, MEDIA, REASONING, read_messages
from common.data.shapes import (
    BEFORE_INPUT,
    FIELD_ADVICE,
    PAIRS,
    PREFERENCES,
    SHAPES,
    SYSTEM_COLUMNS,
    Completion,
    Example,
    Shape,
    UnknownColumns,
    read_chat,
    read_exchange,
    read_preference,
    read_prompt,
    read_text,
)
from common.errors import BadRow, UserError
from common.masking.chat import Chat

VERDICTS = ("label", "kto_tag", "is_correct", "correct")  # on an answer
# Columns without which a prompt or an answer may mean something else.
PARTS_OF_A_ROW = {
    *REASONING,
    *SYSTEM_COLUMNS,
    *"choices options rationale cot input context instruction passage schema".split(),
}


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
    messages_field: str | None = None

    def __post_init__(self) -> None:
        try:
            codecs.lookup(self.encoding or "utf-8")
        except LookupError:
            raise UserError(
                f"--encoding {self.encoding} is unknown. Give a name such as cp1250 or shift_jis."
            ) from None
        if self.group and (self.text_field or self.response_field):
            raise UserError(f"The answers are in {list(self.group)}. Remove --response_field and --text_field.")
        if self.messages_field and (self.text_field or self.prompt_field or self.response_field):
            raise UserError("--messages_field names the whole chat. Remove the other flags that name columns.")
        if self.text_field and (self.prompt_field or self.response_field):
            raise UserError("Give --text_field, or --prompt_field with --response_field, but not both.")

    @property
    def named(self) -> list[str]:
        """The columns that flags have named."""
        return [name for name in (self.prompt_field, self.response_field, self.text_field, self.messages_field) if name]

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
        if self.messages_field:
            return [Shape((column_name(self.messages_field),), read_chat)]
        shapes = list(SHAPES)
        if prompt or response:
            pairs = dict.fromkeys((prompt or asked, response or answered) for asked, answered in PAIRS)
            shapes = []
            for pair in pairs:
                is_guessed_input = pair[0] == "input" and not prompt
                shapes.append(Shape(pair, read_exchange, unless=BEFORE_INPUT if is_guessed_input else ()))
            shapes += [Shape((prompt,), read_prompt)] if prompt else [x for x in SHAPES if x.read is read_prompt]
        return [shape for shape in shapes if self.prompts_suffice or shape.read is not read_prompt]

    @functools.lru_cache(256)  # noqa: B019  (a layout is a few strings)
    def _shape_of(self, columns: frozenset[str]) -> Shape:
        found = [shape for shape in self._shapes() if shape.fits(columns)]
        if not found and self.group:
            raise UnknownColumns(f"this recipe needs the columns {list(self.group)}; the row has {sorted(columns)}.")
        if not found:
            problem = "cannot tell what to train on"
            if self.named:
                is_missing = not columns.issuperset(map(column_name, self.named))
                problem = f"the row lacks one of {self.named}" if is_missing else f"{self.named} is not a full exchange"
            raise UnknownColumns(f"{problem}; the columns are {sorted(columns)}. {FIELD_ADVICE}")
        if [shape.read for shape in found[:2]] == [read_exchange, read_exchange]:
            readings = f"{found[0].columns} or {found[1].columns}"
            raise UnknownColumns(f"the columns {sorted(columns)} can be read as {readings}. {FIELD_ADVICE}")
        return found[0]

    def recognise(self, value: Any, unused: set[str] | None = None, doubtful: set[str] | None = None) -> Example:
        """Returns a record's chat or chats, ready tokens or text. It adds what it leaves aside to `unused`, and those
        columns among that which may change the row's meaning to `doubtful`."""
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
        is_completion = isinstance(example[0] if isinstance(example, list) else example, Completion)
        if doubtful is not None and is_completion:  # any other text may be its prompt
            doubtful.update(name for name in row.keys() - shape.columns if isinstance(row[name], str) and name != "id")
        if doubtful is not None and not self.named:
            doubtful.update(name for name in row if _may_change_meaning(name, row[name], not isinstance(example, str)))
        unused.update(f"column '{name}'" for name in row)
        return example

    def _read_group(self, row: dict[str, Any], columns: tuple[str, ...], unused: set[str]) -> list[Chat | Completion]:
        """Returns each answer, after the prompt."""
        named = column_name(self.prompt_field or self.messages_field or "")
        if named in row:
            row["messages" if self.messages_field else "prompt"] = row.pop(named)
        orders = [(name, *(other for other in columns if other != name)) for name in columns[1:]]
        later = [read_preference(dict(row), order, unused) for order in orders]
        first = read_preference(row, columns, unused)
        for name in columns[1:]:
            del row[name]
        return [first, *later]


def _may_change_meaning(name: str, value: Any, has_answer: bool) -> bool:
    """Whether training a row without this cell may teach something else than the row says."""
    if value in (None, "", [], {}, "[]"):
        return False
    if name in MARKS or name in MEDIA:  # a mark that was 0 or 1 has been honoured
        return True
    return has_answer and (name in PARTS_OF_A_ROW or (name in VERDICTS and as_switch(value) is False))


def _require_wanted(row: dict[str, Any], has_answers: bool) -> None:
    """Honours a row's marks. Any other value of such a column, as a class's number is, leaves it unused."""
    marks = [name for name in row if name in MARKS or (has_answers and name in VERDICTS)]
    for name in marks:
        wanted = as_switch(row[name])
        if wanted is not None and (name != "label" or str(row[name]).strip().lower() in ("true", "false")):
            del row[name]
            if wanted != MARKS.get(name, True):
                raise Unwanted(f"row that its '{name}' marks as not to be trained")
