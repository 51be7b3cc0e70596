"""The shapes that a row may have, in one ordered table, and the reader of each."""

import os
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

from common.data.cells import as_json, as_text, by_name, pop_text
from common.data.messages import read_messages, read_tools, refuse_media
from common.data.rows import IGNORE
from common.data.vendors import text_of
from common.errors import BadRow
from common.masking.chat import Chat, Message

CHAT_COLUMNS = ("messages", "conversations", "conversation")
PAIRS = (
    ("prompt", "response"),
    ("prompt", "completion"),
    ("prompt", "output"),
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
FIELD_ADVICE = "Name the columns with --prompt_field and --response_field, with --messages_field, or with --text_field."
BEFORE_INPUT = ("instruction", "prompt", "question")  # beside one of these, `input` is a part of the prompt
SYSTEM_COLUMNS = ("system", "system_prompt", "systeminstruction", "system_instruction", "instructions")


class UnknownColumns(BadRow):
    """The row's columns are not understood. In a file's first row that means a missing flag, not a row to skip."""


@dataclass
class Tokens:
    """A row that is tokenised already."""

    input_ids: list[int]
    labels: list[int]


@dataclass
class Completion:
    """A text without a template, of which only the end is trained."""

    prompt: str
    answer: str


Example = Chat | Completion | list[Chat | Completion] | Tokens | str


# A reader takes a row, the shape's columns, and the names of what it leaves aside. It pops the columns that it uses.


def read_chat(row: dict[str, Any], columns: tuple[str, ...], unused: set[str]) -> Chat | str:
    items = as_json(row.pop(columns[0]), columns[0])
    if isinstance(items, list) and len(items) == 1 and isinstance(items[0], dict):
        if items[0].get("role") == "pretrain":  # xtuner's plain text
            return as_text(items[0].get("content"), "content")
    return _as_chat(read_messages(items, unused), row, unused)


def read_exchange(row: dict[str, Any], columns: tuple[str, ...], unused: set[str]) -> Chat:
    prompt, response = columns
    if prompt == response and isinstance(row[prompt], list):
        raise UnknownColumns(f"'{prompt}' holds a chat. Name it with --messages_field alone.")
    answer = _answer(row[response], response, unused)
    if response != prompt:
        del row[response]
    return _as_chat(_prompt(row, prompt, unused) + answer, row, unused)


def read_prompt(row: dict[str, Any], columns: tuple[str, ...], unused: set[str]) -> Chat:
    return _as_chat(_prompt(row, columns[0], unused), row, unused)


def read_preference(row: dict[str, Any], columns: tuple[str, ...], unused: set[str]) -> Chat | Completion:
    """Returns the answer in the first column, after its prompt. The row keeps the other columns."""
    for name in columns:
        if name in (*PREFERENCES[1], *PREFERENCES[2]):  # always messages, so text in them is JSON
            row[name] = as_json(row[name], name)
    if columns[0] in PREFERENCES[2] and isinstance(request := as_json(row.get("input"), "input"), dict):
        del row["input"]
        row |= by_name(request)
    side = row.pop(columns[0])
    others = [row[name] for name in columns[1:]]
    prompt = next((name for name in (*CHAT_COLUMNS, *PROMPT_COLUMNS, "input") if name in row), None)
    if not prompt and others and all(isinstance(text, str) for text in (side, *others)):
        return _after_shared_text(as_text(side, columns[0]), others)

    messages = _answer(side, columns[0], unused)
    if any(message.role == "user" for message in messages):  # it holds its own prompt
        chats = [read_messages(other, set()) for other in others if isinstance(other, list) and other]
        chats = [chat for chat in chats if any(message.role == "user" for message in chat)]
        _untrained(messages[: _shared_messages(messages, chats)])
        return _as_chat(messages, row, unused)
    if not prompt:
        raise UnknownColumns(f"'{columns[0]}' has no prompt beside it; the others are {sorted(row)}. {FIELD_ADVICE}")
    history = _untrained(_prompt(row, prompt, unused))
    if history[-1].role == "assistant":
        unused.add(f"the last answer in '{prompt}'")
        history.pop()
    return _as_chat(history + messages, row, unused)


def _shared_messages(messages: list[Message], others: list[list[Message]]) -> int:
    """Returns how many messages are the prompt: those before the chats first differ, as in TRL."""
    if all(other == messages for other in others):
        return max(index for index, message in enumerate(messages) if message.role == "user")
    shared = 0
    while shared < len(messages) and all(other[shared : shared + 1] == [messages[shared]] for other in others):
        shared += 1
    return shared


def _after_shared_text(text: str, others: list[str]) -> Completion:
    """Splits a text where it first differs from the others. As in TRL, a space there belongs to the answer."""
    prompt = os.path.commonprefix([text, *others]).removesuffix(" ")
    if not prompt:
        raise BadRow("the answers have no prompt beside them, and do not begin alike; add a column 'prompt'")
    return Completion(prompt, text[len(prompt) :])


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
    *(Shape(pair, read_exchange, unless=BEFORE_INPUT if "input" in pair else ()) for pair in PAIRS),
    Shape(("contents",), read_chat, unless=("text",)),  # Gemini
    *(Shape((chosen,), read_preference) for chosen, _ in PREFERENCES),
    *(Shape((name,), read_prompt) for name in PROMPT_COLUMNS),  # only where a model is to write the answers
    Shape(("text",), read_text, unless=ANSWER_COLUMNS),  # beside an answer it is probably the prompt, as in MBPP
)


def _as_chat(messages: list[Message], row: dict[str, Any], unused: set[str]) -> Chat:
    """Adds the row's system prompt, tools and template arguments."""
    refuse_media(row, "the row")
    for name in row.keys() & SYSTEM_COLUMNS:
        row[name] = text_of(row[name])
    system = pop_text(row, *SYSTEM_COLUMNS)
    if system.strip() and not (messages[0].role == "system" and messages[0].content == system):
        messages.insert(0, Message("system", system))
    tools = read_tools(row.pop("tools", None) or row.pop("functions", None) or row.pop("toolconfig", None))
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
    for extra in ("input", "context"):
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


def _template_options(value: Any) -> dict[str, Any]:
    options = as_json(value or {}, "chat_template_kwargs")
    if not isinstance(options, dict):
        raise BadRow("'chat_template_kwargs' must be a JSON object")
    return options
