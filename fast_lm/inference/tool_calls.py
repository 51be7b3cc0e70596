"""Reads tool calls out of an answer, in the format that a chat template writes them in."""

import contextlib
import json
import re
from collections.abc import Callable, Iterator
from typing import Any

from common.errors import BadRow, UserError
from common.masking.chat import Chat, Message
from common.masking.template import ASKED, PROBE_TOOLS, Template
from common.masking.turns import render_with_spans

NAME = "probename"
ARGUMENTS = {"probefirst": 7310001, "probesecond": 7310002}
OTHERS = {"probefirst": "some text", "probesecond": 5}  # on which a reader is tried
Call = tuple[str, dict[str, Any]]


def written_call(template: Template, arguments: dict[str, Any] = ARGUMENTS) -> str:
    """Returns how the model has to write a call of NAME; empty if the template drops calls."""
    answer = Message("assistant", tool_calls=[{"name": NAME, "arguments": arguments, "id": None}])
    with contextlib.suppress(BadRow):
        rendered = render_with_spans(template, Chat([Message("user", ASKED), answer], PROBE_TOOLS))
        return "".join(rendered.text[start:end] for start, end in rendered.trained)
    return ""


def _objects(text: str) -> Iterator[tuple[int, dict[str, Any]]]:
    """Yields the outermost JSON objects of a text, each with its place."""
    end = 0
    while (start := text.find("{", end)) >= 0:
        try:
            value, end = json.JSONDecoder().raw_decode(text, start)
            yield start, value
        except (ValueError, RecursionError):
            end = start + 1


def _loose(text: str) -> str:
    """Returns a pattern of this text in any spacing."""
    parts = re.findall(r"false|\S", text)  # DeepSeek says beside each value whether it is a string
    return r"\s*" + "".join(("(?:true|false)" if part == "false" else re.escape(part)) + r"\s*" for part in parts)


def _last_tag(text: str) -> str:
    """Returns the end of a text, from its last tag or word on."""
    found = re.search(r"(<[^<>]*>?[^<>]*|\[[A-Z_]+\][^<>]*|\S+)$", text.rpartition("</think>")[2].strip())
    return found[0] if found else ""


def _plain(value: Any) -> Any:
    with contextlib.suppress(TypeError, ValueError):
        return json.loads(value)
    return value


def call_reader(template: Template) -> Callable[[str], list[Call]]:
    """Returns a function from an answer to its calls. It learns the format from a call that the template writes."""
    text = written_call(template)
    if not all(str(part) in text for part in (NAME, *ARGUMENTS, *ARGUMENTS.values())):
        raise UserError("This chat template writes no tool calls to score. Train with --chat_template chatml_tools.")
    with contextlib.suppress(ValueError, StopIteration):
        read = _reader(text)
        # Some formats quote text in their own way, which is as good for comparing.
        found = [(name, own.keys(), own.get("probesecond")) for name, own in read(written_call(template, OTHERS))]
        if found == [(NAME, OTHERS.keys(), 5)] and read(text) == [(NAME, ARGUMENTS)]:
            return read
    raise UserError(f"The tool calls of this template cannot be read: {text!r}. Give your own FILE.py:function.")


def _reader(text: str) -> Callable[[str], list[Call]]:
    for start, call in _objects(text):
        if NAME in call.values():  # the whole call is JSON
            name_key, arguments_key = (next(key for key in call if _plain(call[key]) == x) for x in (NAME, ARGUMENTS))
            return _json_reader(_last_tag(text[:start].rpartition(NAME)[2]), name_key, arguments_key)

    before, _, after = text.rpartition(NAME)
    opening = re.compile(_loose(_last_tag(before)) + r"([\w.-]+)")
    read_arguments = _first_object if any(own == ARGUMENTS for _, own in _objects(after)) else _pair_reader(after)

    def read(answer: str) -> list[Call]:
        _, *parts = opening.split(answer)
        return [(name, read_arguments(rest)) for name, rest in zip(parts[::2], parts[1::2], strict=True)]

    return read


def _json_reader(opening: str, name_key: str, arguments_key: str) -> Callable[[str], list[Call]]:
    def read(answer: str) -> list[Call]:
        opened = re.search(_loose(opening), answer)
        objects = [own for _, own in _objects(answer[opened.end() :] if opened else "")]
        return [(own[name_key], _plain(own.get(arguments_key, {}))) for own in objects if name_key in own]

    return read


def _first_object(text: str) -> dict[str, Any]:
    return next(_objects(text), (0, {}))[1]


def _pair_reader(written: str) -> Callable[[str], dict[str, Any]]:
    """Returns a reader of arguments that stand one by one, as in <key>a</key><value>1</value>."""
    marks = "|".join(map(str, [*ARGUMENTS, *ARGUMENTS.values()]))
    first, within, between, _, last = re.split(marks, written)[:5]
    key = re.compile(rf"(?:^{_loose(first)}|{_loose(between)})([\w.-]+){_loose(within)}")
    end = re.compile(_loose("".join(re.findall(r"<[^<>]*>|\S", last)[:1])))

    def read(text: str) -> dict[str, Any]:
        _, *parts = key.split(text)
        if parts and (ends := list(end.finditer(parts[-1]))):
            parts[-1] = parts[-1][: ends[-1 if len(ends[0][0].strip()) == 1 else 0].start()]
        return {name: _plain(value.strip()) for name, value in zip(parts[::2], parts[1::2], strict=True)}

    return read
