"""A Modelfile for Ollama. Its template is in Go's language, and is derived from what ours puts around messages."""

import json
import os
import re
import uuid

from transformers import PreTrainedTokenizerFast

from common.console import say, warn
from common.data.tokenizer import adds_bos
from common.errors import BadRow
from common.masking.chat import Chat, Message
from common.masking.template import Template

MARK = f"probe{uuid.uuid4().hex}"  # stands for any text
TOOL = {"type": "function", "function": {"name": "probe", "description": "Asks", "parameters": {"type": "object"}}}
USER, ANSWER, RESULT, SYSTEM = (Message(role, MARK) for role in ("user", "assistant", "tool", "system"))


def modelfile(name: str, tokenizer: PreTrainedTokenizerFast, stops: list[int], opening: Chat | None) -> str | None:
    """Returns Ollama's description of a model, or None if Ollama would prompt it wrongly. `opening` is how its chats
    begin; None for a model of plain text."""
    lines = [f"FROM ./{name}", "PARAMETER repeat_penalty 1"]  # its default of 1.1 would change every answer
    for stop in (tokenizer.decode([token]) for token in stops):
        quotes = '"""' if '"' in stop or "\n" in stop else '"'  # a Modelfile has no escapes
        lines.append(f"PARAMETER stop {quotes}{stop}{quotes}")
    try:
        lines += [f'TEMPLATE """{_GoTemplate(tokenizer, opening).source()}"""'] if opening else []
    except (BadRow, ValueError):
        say("There is no Modelfile: Ollama's language cannot express this chat template. Serve it with llama.cpp.")
        return None
    return "\n".join(lines) + "\n"


def _quoted(text: str) -> str:
    return "{{ " + json.dumps(text, ensure_ascii=False) + " }}"


def _either(condition: str, then: str, otherwise: str = "") -> str:
    return f"{{{{ if {condition} }}}}{then}{{{{ else }}}}{otherwise}{{{{ end }}}}"


def _calls(count: int) -> Message:
    return Message("assistant", tool_calls=[{"name": MARK, "arguments": {"probe": 1}, "id": None}] * count)


class _GoTemplate:
    """Each method raises a ValueError if the template does not have the form that it expects."""

    def __init__(self, tokenizer: PreTrainedTokenizerFast, opening: Chat) -> None:
        self.template, self.opening = Template(tokenizer), opening
        self.bos = tokenizer.bos_token if adds_bos(tokenizer) else ""  # Ollama adds it

    def gaps(self, *messages: Message, tools: int = 0) -> list[str]:
        """Returns the texts between the marks, the calls' arguments and the tools."""
        chat = Chat(list(messages), [TOOL] * tools or None, self.opening.options)
        text = self.template.render(chat, prompt=True).removeprefix(self.bos)
        return re.split("|".join(map(re.escape, [MARK, json.dumps(TOOL), '{"probe": 1}'])), text)

    def head(self, tools: bool) -> str:
        """Returns all before the first question."""
        with_system = self.gaps(SYSTEM, USER, tools=2 * tools)[:-1]
        without = self.gaps(*self.opening.messages, USER, tools=2 * tools)[:-1]
        before, *with_system = with_system
        parts = []
        for gaps in (with_system, without):
            if tools:
                start, between, end = gaps
                each = _either("$i", _quoted(between)) + "{{ json $tool }}"
                listed = "{{ range $i, $tool := .Tools }}" + each + "{{ end }}"
                parts.append(_quoted(start) + listed + _quoted(end))
            else:
                (only,) = gaps
                parts.append(_quoted(only))
        return _either(".System", _quoted(before) + "{{ .System }}" + parts[0], parts[1])

    def with_tools(self, asked: str, after: dict[str, dict[str, str]]) -> str:
        """Returns how calls are written, and adds what stands around them and their results to `after`."""
        _, opened, middle, between, _, to_result, to_next_result, to_answer = self.gaps(USER, _calls(2), RESULT, RESULT)
        _, _, _, to_user, _ = self.gaps(USER, _calls(1), USER)
        _, _, _, _, from_result, _ = self.gaps(USER, _calls(1), RESULT, USER)
        opening = opened.removeprefix(asked)
        closing = os.path.commonprefix([between.removesuffix(opening), to_result])
        if not (opened.startswith(asked) and between.endswith(opening)) or "{{" in opening or '"""' in opening:
            raise ValueError("a call does not simply follow the answer's header")
        after["calls"] = {"tool": to_result.removeprefix(closing), "user": to_user.removeprefix(closing)}
        after["tool"] = {"tool": to_next_result, "assistant": to_answer, "user": from_result}
        separator = _either("$i", _quoted(between.removesuffix(opening).removeprefix(closing)))
        # Ollama knows a call by the plain text that comes first here.
        call = f"{opening}{{{{ .Function.Name }}}}{_quoted(middle)}{{{{ .Function.Arguments }}}}{_quoted(closing)}"
        first = f"{{{{ range $i, $call := .ToolCalls }}}}{separator if len(between) > len(opening + closing) else ''}"
        return _either(".ToolCalls", f'{first}{call}{{{{ end }}}}{{{{ $last = "calls" }}}}')

    def source(self) -> str:
        _, asked, answered, prompt = self.gaps(USER, ANSWER, USER)
        if asked != prompt:
            raise ValueError("an earlier answer begins otherwise than a new one")
        after = {"user": {"assistant": asked}, "assistant": {"user": answered}}  # the text from one speaker to the next
        head, calls = self.head(tools=False), ""
        try:
            head, calls = _either(".Tools", self.head(tools=True), head), self.with_tools(asked, after)
        except (BadRow, ValueError):
            warn("Ollama will refuse tools for this model: its template has none in a form that we can translate.")

        def leading_to(role: str) -> str:
            gaps = {last: own[role] for last, own in after.items() if role in own}
            return "".join(_either(f'eq $last "{last}"', _quoted(gap)) for last, gap in gaps.items())

        turns = ""
        for role in [role for role in after if role != "calls"]:
            turn = f'{leading_to(role)}{{{{ .Content }}}}{{{{ $last = "{role}" }}}}'
            if role == "assistant":
                turn += calls
            turns += _either(f'eq .Role "{role}"', turn)
        # A last answer stays open, so that the model continues it.
        return f'{{{{ $last := "" }}}}{head}{{{{ range .Messages }}}}{turns}{{{{ end }}}}{leading_to("assistant")}'
