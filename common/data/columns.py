"""One record, in any of the usual shapes -> a chat, a text, or ready tokens."""

import codecs
import functools
from dataclasses import dataclass
from typing import Any

from common.data.cells import as_json, as_switch, as_text, by_name, column_name, pop_text
from common.data.messages import MARKS, read_messages, read_tools, refuse_media
from common.data.rows import IGNORE
from common.errors import BadRow, UserError
from common.masking.chat import Chat, Message

CHAT_COLUMNS = ("messages", "conversations", "conversation")
PAIRS = (
    ("prompt", "response"),
    ("prompt", "completion"),
    ("instruction", "output"),
    ("instruction", "response"),
    ("question", "answer"),
    ("input", "output"),
)
PROMPT_COLUMNS = ("prompt", "question", "instruction", "turns")
ANSWER_COLUMNS = ("code", "response", "completion", "output", "answer", "solution", "summary", "target")
PREFERENCE = ("chosen", "rejected")
TOKEN_COLUMNS = ("labels", "attention_mask", "completion_mask", "assistant_masks", "assistant_mask", "loss_mask")
VERDICTS = ("label", "kto_tag", "is_correct", "correct")  # on an answer
FIELD_ADVICE = "Name the columns with --prompt_field and --response_field, or with --text_field."


class UnknownColumns(BadRow):
    """The row's columns are not understood. In a file's first row that means a missing flag, not a row to skip."""


class Unwanted(Exception):
    """The row itself says that it is not to be trained."""


@dataclass
class Tokens:
    """A row that is tokenised already."""

    input_ids: list[int]
    labels: list[int]


Example = Chat | list[Chat] | Tokens | str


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
            self._choose(frozenset(map(column_name, columns)))
        except UnknownColumns:
            return False
        return True

    @functools.lru_cache(256)  # noqa: B019  (a layout is a few strings)
    def _choose(self, columns: frozenset[str]) -> tuple[str, ...]:
        """The columns to train on."""
        prompt, response, text = (
            column_name(name) if name else None for name in (self.prompt_field, self.response_field, self.text_field)
        )
        options: list[tuple[str, ...]]
        if self.group:
            if not columns.issuperset(self.group):
                raise UnknownColumns(
                    f"this recipe needs the columns {list(self.group)}; the row has {sorted(columns)}."
                )
            return self.group
        if text:
            options = [(text,)]
        elif prompt or response:
            options = list(dict.fromkeys((prompt or asked, response or answered) for asked, answered in PAIRS))
        else:
            options = [("input_ids",), *((name,) for name in CHAT_COLUMNS), *PAIRS]
        found = [option for option in options if columns.issuperset(option)]
        if not (prompt or response or text) and "chosen" in columns and ("rejected" in columns or not found):
            return PREFERENCE[:1]
        if len(found) > 1 and found[-1] == ("input", "output") and "instruction" in columns:
            found.pop()
        if len(found) > 1 and len(found[0]) == 2:
            raise UnknownColumns(
                f"the columns {sorted(columns)} can be read as {found[0]} or {found[1]}. {FIELD_ADVICE}"
            )
        if not found and self.prompts_suffice:
            found = [(name,) for name in ((prompt,) if prompt else PROMPT_COLUMNS) if name in columns]
        # Beside something that looks like an answer, `text` is probably the prompt, as in MBPP.
        if not (found or prompt or response or text) and "text" in columns and columns.isdisjoint(ANSWER_COLUMNS):
            found = [("text",)]
        if not found:
            named = [name for name in (self.prompt_field, self.response_field, self.text_field) if name]
            problem = f"the row lacks one of {named}" if named else "cannot tell what to train on"
            raise UnknownColumns(f"{problem}; the columns are {sorted(columns)}. {FIELD_ADVICE}")
        return found[0]

    def recognise(self, value: Any, unused: set[str] | None = None) -> "Example":
        """Returns a record's chat or chats, ready tokens or text, and adds what it leaves aside to `unused`."""
        unused = set() if unused is None else unused
        if isinstance(value, BadRow):
            raise value
        if isinstance(value, list) and not self.group:
            return Chat(read_messages(value, unused))
        if not isinstance(value, dict):
            raise BadRow(f"a row must be an object or a list of messages, not {str(value)[:40]!r}")
        row = by_name(value)
        chosen = self._choose(frozenset(row))
        example: Example
        if self.group:
            if self.prompt_field and column_name(self.prompt_field) in row:
                row["prompt"] = row.pop(column_name(self.prompt_field))
            answers = {name: row.pop(name) for name in chosen}
            copies = {name: row | {name: answer} for name, answer in answers.items()}
            example, row = [_chat(own, (name,), unused, True) for name, own in copies.items()], copies[chosen[0]]
        elif self.text_field or (chosen == ("text",) and not self.prompt_field):
            example = as_text(row.pop(chosen[0]), chosen[0])
        else:
            example = _tokens(row) if chosen == ("input_ids",) else _chat(row, chosen, unused)
        _require_wanted(row, has_answers=isinstance(example, Chat) and not self.prompts_suffice)
        unused.update(f"column '{name}'" for name in row)
        return example


def _chat(row: dict[str, Any], chosen: tuple[str, ...], unused: set[str], in_group: bool = False) -> Chat:
    refuse_media(row, "the row")
    if in_group or chosen == PREFERENCE[:1]:
        messages = preference_chat(row, chosen[0], unused)
    elif chosen[0] in CHAT_COLUMNS and len(chosen) == 1:
        messages = read_messages(as_json(row.pop(chosen[0]), chosen[0]), unused)
    else:
        answer = _answer(row[chosen[1]], chosen[1], unused) if chosen[1:] else []
        for name in set(chosen) - {chosen[0]}:
            del row[name]
        messages = _prompt(row, chosen[0], unused) + answer
    system = pop_text(row, "system", "system_prompt")
    if system.strip() and not (messages[0].role == "system" and messages[0].content == system):
        messages.insert(0, Message("system", system))
    tools = read_tools(row.pop("tools", None) or row.pop("functions", None))
    return Chat(messages, tools, _template_options(row.pop("chat_template_kwargs", None)))


def _require_wanted(row: dict[str, Any], has_answers: bool) -> None:
    """Honours a row's marks. Any other value of such a column, as a class's number is, leaves it unused."""
    marks = [name for name in row if name in MARKS or (has_answers and name in VERDICTS)]
    for name in marks:
        wanted = as_switch(row[name])
        if wanted is not None and (name != "label" or str(row[name]).strip().lower() in ("true", "false")):
            del row[name]
            if wanted != MARKS.get(name, True):
                raise Unwanted(f"row that its '{name}' marks as not to be trained")


def _tokens(row: dict[str, Any]) -> Tokens:
    ids = as_json(row.pop("input_ids"), "input_ids")
    lists = {"input_ids": ids} | {name: as_json(row.pop(name) or None, name) for name in TOKEN_COLUMNS if name in row}
    lists = {name: values for name, values in lists.items() if values is not None or name == "input_ids"}
    for name, values in lists.items():
        is_mask = name not in ("input_ids", "labels")
        if not isinstance(values, list) or not all(x in (0, 1) if is_mask else type(x) is int for x in values):
            raise BadRow(f"'{name}' must be a list of {'zeros and ones' if is_mask else 'whole numbers'}")
        if len(values) != len(ids):
            raise BadRow(f"'{name}' has {len(values)} entries, but 'input_ids' has {len(ids)}")
    labels, seen = lists.pop("labels", ids), lists.pop("attention_mask", None)
    for mask in list(lists.values())[1:]:
        labels = [label if trained else IGNORE for label, trained in zip(labels, mask, strict=True)]
    if seen:
        ids, labels = ([item for item, real in zip(values, seen, strict=True) if real] for values in (ids, labels))
    return Tokens(ids, labels)


def _untrained(messages: list[Message]) -> list[Message]:
    for message in messages:
        message.trained = False
    return messages


def _prompt(row: dict[str, Any], name: str, unused: set[str]) -> list[Message]:
    value = row.pop(name)
    if name == "turns" and isinstance(value, list) and value:  # MT-bench: only user turns
        return [Message("user", as_text(turn, name)) for turn in value]
    if isinstance(value, list) or name in CHAT_COLUMNS:
        return _untrained(read_messages(as_json(value, name), unused))
    question = as_text(value, name)
    for extra in ("input", "context") if name == "instruction" else ("context",):
        if (more := pop_text(row, extra)).strip():
            question += f"\n\n{more}"
    history = as_json(row.pop("history", None) or [], "history")
    if not isinstance(history, list) or any(not isinstance(pair, list) or len(pair) != 2 for pair in history):
        raise BadRow("'history' must be a list of [prompt, response] pairs")
    roles = ("user", "assistant")
    earlier = [Message(role, as_text(pair[i], "history")) for pair in history for i, role in enumerate(roles)]
    return [*earlier, Message("user", question)]


def _answer(value: Any, name: str, unused: set[str]) -> list[Message]:
    if isinstance(value, list) or (isinstance(value, dict) and name in PREFERENCE):
        return read_messages(value if isinstance(value, list) else [value], unused)
    return [Message("assistant", as_text(value, name))]


def preference_chat(row: dict[str, Any], side: str, unused: set[str]) -> list[Message]:
    """Returns a preference row's chat with its chosen or its rejected answer, which alone is trained."""
    messages = _answer(row.pop(side), side, unused)
    if not any(message.role == "user" for message in messages):  # else it holds its own prompt
        if not (prompt := next((name for name in (*CHAT_COLUMNS, *PROMPT_COLUMNS, "input") if name in row), None)):
            raise UnknownColumns(
                f"'{side}' has no prompt beside it; the other columns are {sorted(row)}. {FIELD_ADVICE}"
            )
        history = _untrained(_prompt(row, prompt, unused))
        return history[: -1 if history[-1].role == "assistant" else None] + messages
    _untrained(messages[: max(index for index, message in enumerate(messages) if message.role == "user")])
    return messages


def _template_options(value: Any) -> dict[str, Any]:
    options = as_json(value or {}, "chat_template_kwargs")
    if not isinstance(options, dict):
        raise BadRow("'chat_template_kwargs' must be a JSON object")
    return options
