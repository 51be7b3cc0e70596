"""Which characters of a rendered chat are the assistant's.

The chat is rendered a second time with a unique mark around each piece of the user's text. Wherever the template
moves, trims or drops that text, the marks show it; without them the two renderings must be equal. A turn starts
where the generation prompt ends, and ends with the template's stop token.
"""

import bisect
import dataclasses
import re
from collections import Counter
from dataclasses import dataclass

from common.errors import BadRow
from common.masking.chat import Chat, Message
from common.masking.template import ASKED_AGAIN, Template

# Templates look for these tags in a message, so the marks go inside them.
TAGS = re.compile(r"(</?think>|</?tool_response>)")
Span = tuple[int, int]


@dataclass
class Rendered:
    """A chat as text, with the spans of characters to train."""

    text: str
    trained: list[Span]
    quoted: list[Span]  # the user's own text
    notes: Counter[str]


@dataclass
class _Piece:
    message: int
    kind: str  # "text", "reasoning" or "tool call"
    lead: str  # what stands before it in the message: white space and tags


class _Marks:
    """A copy of a chat with marks around its pieces of text. Mark 2n opens piece n, and mark 2n + 1 closes it."""

    def __init__(self, chat: Chat, text: str) -> None:
        self.salt = "zq"
        while self.salt in text:
            self.salt += "j"
        self.pattern = re.compile(rf"{self.salt}(\d+)x")
        self.pieces: list[_Piece] = []
        self.chat = Chat([self._message(index, message) for index, message in enumerate(chat.messages)], chat.tools)

    def _message(self, index: int, message: Message) -> Message:
        return dataclasses.replace(
            message,
            reasoning=self._wrap(message.reasoning, index, "reasoning"),
            content=self._wrap(message.content, index, "text"),
            tool_calls=[call | {"name": self._wrap(call["name"], index, "tool call")} for call in message.tool_calls],
        )

    def _wrap(self, text: str, message: int, kind: str) -> str:
        parts = TAGS.split(text)
        thought_until = max((index for index in range(1, len(parts), 2) if parts[index] == "</think>"), default=0)
        for index in range(0, len(parts), 2):
            if core := parts[index].strip():
                before, _, after = parts[index].partition(core)
                number = 2 * len(self.pieces)
                lead = "".join(parts[:index]) + before
                self.pieces.append(_Piece(message, "reasoning" if index < thought_until else kind, lead))
                parts[index] = f"{before}{self.salt}{number}x{core}{self.salt}{number + 1}x{after}"
        return "".join(parts)

    def locate(self, marked: str) -> tuple[str, dict[int, int]]:
        """The text without marks, and where each mark first stood in it."""
        parts = self.pattern.split(marked)
        places: dict[int, int] = {}
        position = 0
        for text, mark in zip(parts[::2], parts[1::2], strict=False):
            position += len(text)
            places.setdefault(int(mark), position)
        return "".join(parts[::2]), places


def render_with_spans(template: Template, chat: Chat) -> Rendered:
    """Renders the chat, and finds the assistant's turns in the text."""
    try:
        return _Turns(template, chat).rendered()
    except BadRow:  # some templates print the date, which may have changed between the two renderings
        return _Turns(template, chat).rendered()


class _Turns:
    def __init__(self, template: Template, chat: Chat) -> None:
        self.template, self.chat = template, chat
        self.text = template.render(chat)
        self.marks = _Marks(chat, self.text)
        unmarked, self.places = self.marks.locate(template.render(self.marks.chat))
        if unmarked != self.text:
            raise BadRow("the chat template rewrites this row's text in a way that hides where its turns lie")
        self.openings = sorted(place for mark, place in self.places.items() if mark % 2 == 0)
        self.notes: Counter[str] = Counter()

    def rendered(self) -> Rendered:
        kept: dict[int, list[int]] = {}  # message -> its pieces that reached the text
        quoted, lost = [], set()
        for number, piece in enumerate(self.marks.pieces):
            if 2 * number in self.places and 2 * number + 1 in self.places:
                kept.setdefault(piece.message, []).append(number)
                quoted.append((self.places[2 * number], self.places[2 * number + 1]))
            else:
                role = self.chat.messages[piece.message].role
                lost.add((piece.message, f"{role} message" if piece.kind == "text" else piece.kind))
        self.notes.update(f"{what} dropped by the template" for _, what in lost)
        if any(message.role == "user" and not message.content.strip() for message in self.chat.messages):
            self.notes["empty user message"] += 1
        if self.chat.tools and self.template.render(Chat(self.chat.messages)) == self.text:
            self.notes["tool list dropped by the template"] += 1

        trained = []
        for index, message in enumerate(self.chat.messages):
            if message.role != "assistant" or not message.trained:
                continue
            if pieces := sorted(kept.get(index, []), key=lambda number: self.places[2 * number]):
                trained.append((self._start(index, pieces[0]), self._end(index, pieces)))
            else:  # training its stop token alone would teach the model to say nothing
                self.notes["assistant turn left empty, so not trained"] += 1
        return Rendered(self.text, trained, quoted, self.notes)

    def _tail(self, messages: list[Message], prompt: bool = False) -> tuple[int, str] | None:
        """Renders a part of the chat: where its last text ends in the whole chat, and what follows that text."""
        try:
            text, places = self.marks.locate(self.template.render(Chat(messages, self.chat.tools), prompt))
        except BadRow:
            return None
        shared = [mark for mark in places if mark in self.places]
        if not shared:
            return 0, text
        last = max(shared, key=places.__getitem__)
        return self.places[last], text[places[last] :]

    def _start(self, index: int, first: int) -> int:
        piece, opening = self.marks.pieces[first], self.places[2 * first]
        if tail := self._tail(self.marks.chat.messages[:index], prompt=True):
            anchor, prompt = tail
            gap, header = self.text[anchor:opening], self.template.generation_prompt
            if anchor <= opening and header and gap.startswith(prompt):
                # After a tool's result, some templates prompt with nothing and yet write the header.
                return anchor + len(prompt) + len(header) * gap.startswith(header, len(prompt))
            if anchor <= opening and piece.kind == "tool call":
                header_end = self.template.shared_length(gap, prompt)
                return anchor + len(gap) - len(gap[header_end:].removeprefix("</think>").lstrip())
        # The generation prompt does not lead here, so all before the message's own text is header.
        return opening - len(piece.lead) if self.text.endswith(piece.lead, 0, opening) else opening

    def _end(self, index: int, pieces: list[int]) -> int:
        anchor = self.places[2 * pieces[-1] + 1]
        following = bisect.bisect_left(self.openings, anchor)
        after = self.text[anchor : self.openings[following] if following < len(self.openings) else None]
        calls = self.marks.pieces[pieces[-1]].kind == "tool call"
        own = 0
        if calls and (tail := self._tail(self.marks.chat.messages[: index + 1])):
            own = len(after[: self.template.shared_length(after, tail[1])].rstrip())
        # A call's arguments lie between the last mark and the stop token, and may quote that token.
        found = [(after.rfind(stop, 0, own) if own else after.find(stop), stop) for stop in self.template.stops]
        if ends := [place + len(stop) for place, stop in found if place >= 0]:
            return anchor + min(ends)
        if self.template.stops and own:
            return anchor + own  # calls end with a token of their own
        if header := self._header_token(after[own:]):
            return anchor + own + header.end()
        if index == len(self.chat.messages) - 1:
            return self._append_stop(calls, own)
        self.notes["assistant turn that the template ends with no token"] += 1
        return anchor + own

    def _header_token(self, text: str) -> re.Match[str] | None:
        """Matches the next speaker's header if it is one token. Some models stop by writing it."""
        match = self.template.marker.match(text, len(text) - len(text.lstrip()))
        return match if match and match[0] in self.template.added_tokens else None

    def _append_stop(self, calls: bool, own: int) -> int:
        tail = self._tail([*self.marks.chat.messages, Message("tool" if calls else "user", ASKED_AGAIN)])
        header = self._header_token(tail[1][own:]) if tail else None
        self.text += header[0] if header else self.template.tokenizer.eos_token
        self.notes["stop token added, as the template ends the chat with none"] += 1
        return len(self.text)
