"""What a template leaves out of a chat beside its messages' text: parts of tools, arguments and speakers' names."""

import functools
import itertools
import json
import re
from collections.abc import Iterator
from typing import Any

from common.masking.chat import Chat, Message
from common.masking.template import ANSWERED, ASKED, Template

FIRST_MARK = 7_310_000
REWRITTEN = ("type", "required")  # templates say these in words of their own


def lost_parts(template: Template, chat: Chat) -> Iterator[str]:
    """Names each kind of part that does not reach the text."""
    if any(message.role != "tool" and "name" in message.extras for message in chat.messages):
        if not _keeps_names(template):
            yield "speaker's name dropped by the template"
    if any(call["arguments"] for message in chat.messages for call in message.tool_calls):
        if template.drops_arguments:
            yield "tool call's arguments dropped by the template"
    if chat.tools:
        marks: list[tuple[str, str]] = []
        tools = _marked(chat.tools, "tool", marks, itertools.count(FIRST_MARK))
        text = _tools_text(template, json.dumps(tools))
        shown = set(re.findall(r"\d+", text))
        lost = {key for key, mark in set(marks) if mark not in (shown if mark.isdigit() else text)}
        if "name" not in lost:  # else the whole list is, which is counted as such
            yield from (f"'{key}' of a tool dropped by the template" for key in sorted(lost))


@functools.lru_cache(64)
def _keeps_names(template: Template) -> bool:
    return ANSWERED in template.try_render([Message("user", ASKED, extras={"name": ANSWERED})])


@functools.lru_cache(1024)
def _tools_text(template: Template, tools: str) -> str:
    return template.try_render([Message("user", ASKED), Message("assistant", ANSWERED)], tools=json.loads(tools))


def _marked(value: Any, key: str, marks: list[tuple[str, str]], numbers: Iterator[int]) -> Any:
    """Returns a copy of a schema with a unique mark for each text, number and parameter's name, and adds each mark to
    `marks`, with the key that it stood under."""
    if key in REWRITTEN or value is None or value == "":
        return value
    if isinstance(value, list):
        return [_marked(item, key, marks, numbers) for item in value]
    if isinstance(value, dict) and key == "properties":
        return {_marked(name, key, marks, numbers): _marked(x, "property", marks, numbers) for name, x in value.items()}
    if isinstance(value, dict):
        return {name: _marked(item, name, marks, numbers) for name, item in value.items()}
    if isinstance(value, bool):  # it has no room for a mark, so its key has to show
        if value:
            marks.append((key, key))
        return value
    number = next(numbers)
    marks.append((key, str(number)))
    return f"m{number}" if isinstance(value, str) else number
