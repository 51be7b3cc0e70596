"""One record, in any of the usual shapes -> a chat, a text, or ready tokens."""

import json
import re
from dataclasses import dataclass
from typing import Any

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
ROLES = {
    "system": "system", "developer": "system", "user": "user", "human": "user", "assistant": "assistant",
    "gpt": "assistant", "model": "assistant", "bot": "assistant", "chatgpt": "assistant",
    "function_call": "assistant", "tool": "tool", "function": "tool", "observation": "tool",
}  # fmt: skip
FIELD_ADVICE = "Name the columns with --prompt_field and --response_field, or with --text_field."


class UnknownColumns(BadRow):
    """The row's columns are not understood. In a file's first row that means a missing flag, not a row to skip."""


@dataclass
class Tokens:
    """A row that is tokenised already."""

    input_ids: list[int]
    labels: list[int]


def column_name(name: str) -> str:
    """Returns a column's name without differences in case, spaces and hyphens."""
    return re.sub(r"[\s_-]+", "_", name.replace("\ufeff", "").strip().lower())


@dataclass(frozen=True)
class Layout:
    """Which columns to train on: those that the user named, or else the usual ones."""

    prompt_field: str | None = None
    response_field: str | None = None
    text_field: str | None = None
    split_text: bool = False
    prompts_suffice: bool = False

    def __post_init__(self) -> None:
        if self.text_field and (self.prompt_field or self.response_field):
            raise UserError("Give --text_field, or --prompt_field with --response_field, but not both.")

    def knows(self, columns: list[str]) -> bool:
        """Whether a record with these columns can be trained on."""
        try:
            self._choose({column_name(column) for column in columns})
        except UnknownColumns:
            return False
        return True

    def _choose(self, columns: set[str]) -> tuple[str, ...]:
        """The columns to train on."""
        prompt, response, text = (
            column_name(name) if name else None for name in (self.prompt_field, self.response_field, self.text_field)
        )
        options: list[tuple[str, ...]]
        if text:
            options = [(text,)]
        elif prompt or response:
            options = list(dict.fromkeys((prompt or asked, response or answered) for asked, answered in PAIRS))
        else:
            options = [("input_ids",), *((name,) for name in CHAT_COLUMNS), *PAIRS]
        found = [option for option in options if columns.issuperset(option)]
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

    def recognise(self, value: Any) -> Chat | Tokens | str:
        """Returns the chat, the ready tokens or the text in one record."""
        if isinstance(value, BadRow):
            raise value
        if isinstance(value, list):
            return Chat(_messages(value))
        if not isinstance(value, dict):
            raise BadRow(f"a row must be an object or a list of messages, not {str(value)[:40]!r}")
        row = {column_name(key): item for key, item in value.items()}
        if len(row) < len(value):
            raise BadRow(f"two of the keys {list(value)} differ only in case or spaces")
        chosen = self._choose(set(row))
        first = chosen[0]
        if self.text_field or (chosen == ("text",) and not self.prompt_field):
            return as_text(row[first], first)
        if chosen == ("input_ids",):
            return _tokens(row)
        if first in CHAT_COLUMNS:
            messages = _messages(_decoded(row[first], first))
        else:
            messages = _exchange(row, *chosen)
        system = as_text(row.get("system") or row.get("system_prompt") or "", "system")
        if system.strip() and not (messages[0].role == "system" and messages[0].content == system):
            messages.insert(0, Message("system", system))
        return Chat(messages, _tools(row.get("tools") or row.get("functions")))


def as_text(value: Any, name: str) -> str:
    """Returns a cell as text; a number keeps its spelling. `name` is for the error."""
    if isinstance(value, bool | int | float):
        return getattr(value, "spelling", None) or json.dumps(value)
    if not isinstance(value, str):
        raise BadRow(f"'{name}' must be text, but is {'null' if value is None else type(value).__name__}")
    if not value.isascii() and re.search("[\ud800-\udfff]", value):
        raise BadRow(f"'{name}' holds bytes that are not valid text; save the file as UTF-8")
    return value


def _decoded(value: Any, name: str) -> Any:
    """Parses JSON that is held in a string, as in CSV cells and OpenAI's arguments."""
    if not isinstance(value, str):
        return value
    try:
        return json.loads(as_text(value, name))
    except (ValueError, RecursionError):
        raise BadRow(f"'{name}' must hold JSON, but is {value[:40]!r}") from None


def _tokens(row: dict[str, Any]) -> Tokens:
    ids = _decoded(row["input_ids"], "input_ids")
    labels = _decoded(row.get("labels", ids), "labels")
    seen = _decoded(row.get("attention_mask"), "attention_mask")
    for name, values in (("input_ids", ids), ("labels", labels), ("attention_mask", seen or ids)):
        if not isinstance(values, list) or any(type(item) is not int for item in values):
            raise BadRow(f"'{name}' must be a list of whole numbers")
        if len(values) != len(ids):
            raise BadRow(f"'{name}' has {len(values)} entries, but 'input_ids' has {len(ids)}")
    if seen:
        ids, labels = ([item for item, real in zip(values, seen, strict=True) if real] for values in (ids, labels))
    return Tokens(ids, labels)


def _exchange(row: dict[str, Any], prompt: str, response: str | None = None) -> list[Message]:
    if prompt == "turns" and isinstance(row[prompt], list) and row[prompt]:  # MT-bench: only user turns
        return [Message("user", as_text(turn, prompt)) for turn in row[prompt]]
    if isinstance(row[prompt], list):
        messages = _messages(row[prompt])
        for message in messages:
            message.trained = False
    else:
        question = as_text(row[prompt], prompt)
        for extra in ("input", "context") if prompt == "instruction" else ("context",):
            if extra != response and (more := as_text(row.get(extra) or "", extra)).strip():
                question += f"\n\n{more}"
        history = _decoded(row.get("history") or [], "history")
        if not isinstance(history, list) or any(not isinstance(pair, list) or len(pair) != 2 for pair in history):
            raise BadRow("'history' must be a list of [prompt, response] pairs")
        roles = ("user", "assistant")
        messages = [Message(role, as_text(pair[i], "history")) for pair in history for i, role in enumerate(roles)]
        messages.append(Message("user", question))
    if response is None:
        return messages
    if isinstance(row[response], list):
        return messages + _messages(row[response])
    return [*messages, Message("assistant", as_text(row[response], response))]


def _messages(value: Any) -> list[Message]:
    if not isinstance(value, list) or not value:
        raise BadRow("a chat must be a list of at least one message")
    return [_message(item, number) for number, item in enumerate(value, start=1)]


def _message(value: Any, number: int) -> Message:
    if not isinstance(value, dict):
        raise BadRow(f"message {number} must be an object with a role and content")
    item = {column_name(key): entry for key, entry in value.items()}
    if len(item) == 1 and next(iter(item)) in ROLES:  # jllm
        item = {"role": next(iter(item)), "content": next(iter(item.values()))}
    speaker = column_name(str(item.get("role", item.get("from"))))
    if speaker not in ROLES:
        raise BadRow(f"message {number} has the role '{speaker}'; the known ones are {', '.join(ROLES)}")
    content = item.get("content", item.get("value"))
    calls = _decoded(item.get("tool_calls") or item.get("function_call") or [], "tool_calls")
    if speaker == "function_call":
        content, calls = "", _decoded(content, "function_call")
    if content is None and not calls:
        raise BadRow(f"message {number} has no content")
    if ROLES[speaker] == "tool" and isinstance(content, dict):
        content = json.dumps(content, ensure_ascii=False)
    if isinstance(content, list):
        content = "".join(_part(part, number) for part in content)
    weight = item.get("weight")
    if weight not in (None, 0, 1):
        raise BadRow(f"message {number} has the weight {weight!r}; only 0 and 1 are defined")
    if calls and ROLES[speaker] != "assistant":
        raise BadRow(f"message {number} has tool calls, but is not the assistant's")
    return Message(
        ROLES[speaker],
        as_text("" if content is None else content, f"message {number}"),
        as_text(item.get("reasoning_content") or item.get("thinking") or item.get("reasoning") or "", "reasoning"),
        [_call(call) for call in (calls if isinstance(calls, list) else [calls])],
        {key: as_text(item[key], key) for key in ("name", "tool_call_id") if item.get(key)},
        trained=weight != 0,
    )


def _part(part: Any, number: int) -> str:
    if isinstance(part, dict) and "text" not in part:
        raise BadRow(f"message {number} has a part of type {part.get('type')!r}; only text can be trained")
    return as_text(part["text"] if isinstance(part, dict) else part, f"message {number}")


def _call(value: Any) -> dict[str, Any]:
    function = value.get("function", value) if isinstance(value, dict) else None
    if not isinstance(function, dict) or not function.get("name"):
        raise BadRow("a tool call needs a function name")
    arguments = _decoded(function.get("arguments") or {}, "arguments")
    if not isinstance(arguments, dict):
        raise BadRow("a tool call's arguments must be a JSON object")
    return {"name": as_text(function["name"], "name"), "arguments": arguments, "id": value.get("id")}


def _tools(value: Any) -> list[Any] | None:
    tools = _decoded(value or [], "tools")
    if not isinstance(tools, list) or any(not isinstance(tool, dict) for tool in tools):
        raise BadRow("'tools' must be a list of objects")
    return [tool if "function" in tool else {"type": "function", "function": tool} for tool in tools] or None
