"""Spares most chats all but one rendering: chats of one shape have the same text between their messages."""

from collections import Counter
from dataclasses import dataclass
from typing import Any

from common.masking.chat import Chat
from common.masking.template import Template
from common.masking.turns import TAGS, Rendered, render_with_spans

MAX_OUTLINES = 1024


@dataclass
class _Outline:
    gaps: list[str]  # before each message's text, and after the last
    trained: list[tuple[int, int, int]]  # a message, and the characters before and after its text that are trained too

    def fill(self, text: str, cores: list[str]) -> Rendered | None:
        """Returns the spans of a chat whose rendered `text` is this outline around these messages."""
        quoted, end = [], 0
        for gap, core in zip(self.gaps, cores, strict=False):
            start = end + len(gap)
            if not (text.startswith(gap, end) and text.startswith(core, start)):
                return None
            quoted.append((start, end := start + len(core)))
        if text[end:] != self.gaps[-1]:
            return None
        trained = [(quoted[index][0] - before, quoted[index][1] + after) for index, before, after in self.trained]
        return Rendered(text, trained, quoted, Counter())


class Outlines:
    """`render_with_spans` with a memory. Every chat is still rendered, and checked against its outline."""

    def __init__(self, template: Template) -> None:
        self.template = template
        self._known: dict[Any, _Outline] = {}

    def render(self, chat: Chat) -> Rendered:
        cores = [message.content.strip() for message in chat.messages]
        if (
            chat.tools
            or not all(cores)
            or any(m.tool_calls or m.reasoning or TAGS.search(m.content) for m in chat.messages)
        ):
            return render_with_spans(self.template, chat)
        turns = (
            (m.role, m.trained, m.content.partition(core)[::2]) for m, core in zip(chat.messages, cores, strict=True)
        )
        shape = repr(chat.options), *turns
        if (outline := self._known.get(shape)) and (rendered := outline.fill(self.template.render(chat), cores)):
            return rendered
        rendered = render_with_spans(self.template, chat)
        answers = [index for index, m in enumerate(chat.messages) if m.role == "assistant" and m.trained]
        is_plain = rendered.follows_prompts and not rendered.notes and rendered.quoted == sorted(rendered.quoted)
        if is_plain and len(self._known) < MAX_OUTLINES:
            edges = [0, *(edge for span in rendered.quoted for edge in span), len(rendered.text)]
            gaps = [rendered.text[start:end] for start, end in zip(edges[::2], edges[1::2], strict=True)]
            spans = zip(answers, rendered.trained, strict=True)
            trained = [(i, rendered.quoted[i][0] - start, end - rendered.quoted[i][1]) for i, (start, end) in spans]
            self._known[shape] = _Outline(gaps, trained)
        return rendered
