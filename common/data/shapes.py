"""The shapes that a row may have, in one ordered table, and the reader of each."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

from common.data.cells import as_json, as_text, by_name, pop_text
from common.data.messages import read_messages, read_tools, refuse_media
from common.data.rows import IGNORE
from common.errors import BadRow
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
PREFERENCES = (
    ("chosen", "rejected"),
    ("chosen_messages", "rejected_messages"),
    ("preferred_output", "non_preferred_output"),
)
TOKEN_COLUMNS = ("labels", "attention_mask", "completion_mask", "assistant_masks", "assistant_mask", "loss_mask")
FIELD_ADVICE = "Name the columns with --prompt_field and --response_field, or with --text_field."


class UnknownColumns(BadRow):
    """The row's columns are not understood. In a file's first row that means a missing flag, not a row to skip."""


@dataclass
class Tokens:
    """A row that is tokenised already."""

    input_ids: list[int]
    labels: list[int]


Example = Chat | list[Chat] | Tokens | str


# A reader takes a row, the shape's columns, and the names of what it leaves aside. It pops the columns that it uses.


def read_chat(row: dict[str, Any], columns: tuple[str, ...], unused: set[str]) -> Chat:
    return _as_chat(read_messages(as_json(row.pop(columns[0]), columns[0]), unused), row, unused)


def read_exchange(row: dict[str, Any], columns: tuple[str, ...], unused: set[str]) -> Chat:
    prompt, response = columns
    answer = _answer(row[response], response, unused)
    if response != prompt:
        del row[response]
    return _as_chat(_prompt(row, prompt, unused) + answer, row, unused)


def read_prompt(row: dict[str, Any], columns: tuple[str, ...], unused: set[str]) -> Chat:
    return _as_chat(_prompt(row, columns[0], unused), row, unused)


def read_preference(row: dict[str, Any], columns: tuple[str, ...], unused: set[str]) -> Chat:
    """Returns the chat that ends with the answer in the first column."""
    side = columns[0]
    if side in (*PREFERENCES[1], *PREFERENCES[2]):  # always messages, so text in them is JSON
        row[side] = as_json(row[side], side)
    if side in PREFERENCES[2] and isinstance(request := as_json(row.get("input"), "input"), dict):
        del row["input"]
        row |= by_name(request)
    return _as_chat(preference_chat(row, side, unused), row, unused)


def read_text(row: dict[str, Any], columns: tuple[str, ...], unused: set[str]) -> str:
    return as_text(row.pop(columns[0]), columns[0])


def read_tokens(row: dict[str, Any], columns: tuple[str, ...], unused: set[str]) -> Tokens:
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


class Shape(NamedTuple):
    columns: tuple[str, ...]  # a row has this shape if it has all of these
    read: Callable[[dict[str, Any], tuple[str, ...], set[str]], Example]
    unless: tuple[str, ...] = ()  # and none of these

    def fits(self, columns: frozenset[str]) -> bool:
        return columns.issuperset(self.columns) and columns.isdisjoint(self.unless)


# The first that fits a row is its shape.
SHAPES = (
    *(Shape(pair, read_preference) for pair in PREFERENCES),
    Shape(("input_ids",), read_tokens),
    *(Shape((name,), read_chat) for name in CHAT_COLUMNS),
    *(Shape(pair, read_exchange, unless=("instruction",) if "input" in pair else ()) for pair in PAIRS),
    *(Shape((chosen,), read_preference) for chosen, _ in PREFERENCES),
    *(Shape((name,), read_prompt) for name in PROMPT_COLUMNS),  # only where a model is to write the answers
    Shape(("text",), read_text, unless=ANSWER_COLUMNS),  # beside an answer it is probably the prompt, as in MBPP
)


def _as_chat(messages: list[Message], row: dict[str, Any], unused: set[str]) -> Chat:
    """Adds the row's system prompt, tools and template arguments."""
    refuse_media(row, "the row")
    system = pop_text(row, "system", "system_prompt")
    if system.strip() and not (messages[0].role == "system" and messages[0].content == system):
        messages.insert(0, Message("system", system))
    tools = read_tools(row.pop("tools", None) or row.pop("functions", None))
    return Chat(messages, tools, _template_options(row.pop("chat_template_kwargs", None)))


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
    if isinstance(value, list) or (isinstance(value, dict) and any(name in pair for pair in PREFERENCES)):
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
        if history[-1].role == "assistant":
            unused.add(f"the last answer in '{prompt}'")
            history.pop()
        return history + messages
    _untrained(messages[: max(index for index, message in enumerate(messages) if message.role == "user")])
    return messages


def _template_options(value: Any) -> dict[str, Any]:
    options = as_json(value or {}, "chat_template_kwargs")
    if not isinstance(options, dict):
        raise BadRow("'chat_template_kwargs' must be a JSON object")
    return options
