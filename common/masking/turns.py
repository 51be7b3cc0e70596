"""Which characters of a rendered chat are the assistant's.

The chat is rendered a second time with a unique mark around each piece of the user's text. Wherever the template
moves, trims or drops that text, the marks show it; without them the two renderings must be equal. A turn starts
where the generation prompt ends, and ends with the template's stop token.

    as it is:  <|user|>Hi<|end|><|assistant|>Hello<|end|>
    marked:    <|user|>zq0xHizq1x<|end|><|assistant|>zq2xHellozq3x<|end|>
    trained:                                 Hello<|end|>
"""

import bisect
import dataclasses
import itertools
import json
import re
from collections import Counter
from dataclasses import dataclass
from typing import Any, NamedTuple

from common.errors import BadRow
from common.masking.chat import Chat, Message
from common.masking.template import ASKED_AGAIN, Template

# Templates look for these tags in a message, so the marks go inside them.
TAGS = re.compile(r"(</?think>|</?tool_response>)")
FULL_CONTEXT = 16  # messages; rendering all before each answer would take quadratic time
Span = tuple[int, int]
THOUGHT = re.compile("think|thought|reason", re.IGNORECASE)  # in the markers around reasoning
CLOSES = re.compile(r"^[<\[]/|^<[^|]*\|>$|end", re.IGNORECASE)  # as </think>, [/THINK] and <channel|> do

# Notes that a run acts on.
EARLIER_REASONING = "earlier answer's reasoning dropped by the template"
PREFILLED = "answer put behind the template's generation prompt"
OPEN_THOUGHT = "answer without reasoning, though the generation prompt opens a thought"
CLOSED_THOUGHT = "answer with reasoning, though the generation prompt closes the thought"


@dataclass
class Rendered:
    """A chat as text, with the spans of characters to train."""

    text: str
    trained: list[Span]
    quoted: list[Span]  # the user's own text
    notes: Counter[str]
    follows_prompts: bool = True  # whether each trained answer stands behind the prompt that inference sends

    def without_start(self, characters: int) -> "Rendered":
        """Returns the rest of the text, with its spans."""
        trained = [(start - characters, end - characters) for start, end in self.trained]
        quoted = [(start - characters, end - characters) for start, end in self.quoted]
        return Rendered(self.text[characters:], trained, quoted, self.notes, self.follows_prompts)


class _Part(NamedTuple):
    """A rendering of some of a chat's messages, and where each mark stood in it."""

    text: str
    places: dict[int, int]


@dataclass
class _Piece:
    message: int
    kind: str  # "text", "reasoning" or "tool call"
    lead: str  # what stands before it in the message: white space and tags


class _Marks:
    """A copy of a chat with marks around its pieces of text. Mark 2n opens piece n, and mark 2n + 1 closes it."""

    def __init__(self, chat: Chat, text: str, empty_results: bool) -> None:
        self.salt, self.empty_results = "zq", empty_results
        while self.salt in text:
            self.salt += "j"
        self.pattern = re.compile(rf"{self.salt}(\d+)x")
        self.pieces: list[_Piece] = []
        self.chat = chat.with_messages([self._message(index, message) for index, message in enumerate(chat.messages)])

    def _message(self, index: int, message: Message) -> Message:
        if self.empty_results and message.role == "tool" and not message.content.strip():
            self.pieces.append(_Piece(index, "text", ""))  # what the template writes around it is not the assistant's
            number = 2 * len(self.pieces) - 2
            return dataclasses.replace(
                message, content=f"{self.salt}{number}x{self.salt}{number + 1}x{message.content}"
            )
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
    template = template.for_chat(chat)
    spelled = json.dumps(
        [chat.tools, [(m.tool_calls, m.extras) for m in chat.messages]], ensure_ascii=False, default=str
    )
    tokens = template.control_tokens.findall(spelled)
    if not tokens:
        return _render(template, chat)

    # Tools and arguments get no marks, so a control token in them is rendered as private characters, and put back.
    stand_ins = {token: "".join(chr(0xF0000 + number) for _ in token) for number, token in enumerate(set(tokens))}

    def hide(value: Any) -> Any:
        if isinstance(value, dict):
            return {hide(key): hide(item) for key, item in value.items()}
        if isinstance(value, str):
            return template.control_tokens.sub(lambda match: stand_ins[match[0]], value)
        return list(map(hide, value)) if isinstance(value, list) else value

    messages = [dataclasses.replace(m, tool_calls=hide(m.tool_calls), extras=hide(m.extras)) for m in chat.messages]
    hidden = Chat(messages, hide(chat.tools), chat.options)
    rendered, restored = _render(template, hidden), template.render(hidden)
    for token, stand_in in stand_ins.items():
        rendered.quoted += [match.span() for match in re.finditer(stand_in, rendered.text)]
        rendered.text = rendered.text.replace(stand_in, token)
        restored = restored.replace(stand_in, token)
    if restored == template.render(chat):
        return rendered
    return _render(template, chat)  # the template escapes them, or acts on them


def _render(template: Template, chat: Chat) -> Rendered:
    try:
        return _Turns(template, chat, mark_empty_results=True).rendered()
    except BadRow:  # a template may treat an empty result apart, or print a date that has just changed
        return _Turns(template, chat, mark_empty_results=False).rendered()


class _Turns:
    def __init__(self, template: Template, chat: Chat, mark_empty_results: bool) -> None:
        self.template, self.chat = template, chat
        self.text = template.render(chat)
        self.marks = _Marks(chat, self.text, mark_empty_results)
        unmarked, self.places = self.marks.locate(template.render(self.marks.chat))
        if unmarked != self.text:
            raise BadRow("the chat template rewrites this row's text in a way that hides where its turns lie")
        self.openings = sorted(place for mark, place in self.places.items() if mark % 2 == 0)
        self.notes: Counter[str] = Counter()
        users = (index if message.role == "user" else 0 for index, message in enumerate(chat.messages))
        self.answers = [i for i, message in enumerate(chat.messages) if message.role == "assistant" and message.trained]
        self.last_user = list(itertools.accumulate(users, max))

    def rendered(self) -> Rendered:
        kept = self._kept(self.places)
        self._note_dropped(set(kept))
        if any(message.role == "user" and not message.content.strip() for message in self.chat.messages):
            self.notes["empty user message"] += 1
        if self.chat.tools and self._ignores_tools():
            self.notes["tool list dropped by the template"] += 1

        # A message's pieces stand in one run, unless the template writes a tool's result between them.
        runs: dict[int, list[list[int]]] = {}
        kept.sort(key=lambda number: self.places[2 * number])
        for index, run in itertools.groupby(kept, lambda number: self.marks.pieces[number].message):
            runs.setdefault(index, []).append(list(run))
        trained, follows_prompts = [], True
        for index in self.answers:
            if index not in runs:  # training its stop token alone would teach the model to say nothing
                self.notes["assistant turn left empty, so not trained"] += 1
                continue
            prompt = self._part(self._context(index), prompt=True)
            follows_prompts &= self._follows_prompt(index, prompt)
            for number, pieces in enumerate(runs[index]):
                start = self._own_text(pieces[0]) if number else self._start(prompt, pieces[0])
                trained.append((start, self._end(index, pieces, is_last=number + 1 == len(runs[index]))))
        rendered = Rendered(self.text, trained, self._quoted(self.places), self.notes, follows_prompts)
        if not follows_prompts and self.answers == [len(self.chat.messages) - 1]:
            return self._behind_prompt(rendered, runs[self.answers[0]][0][0])
        return rendered

    def _kept(self, places: dict[int, int]) -> list[int]:
        """Returns the numbers of the pieces that reach a rendering."""
        return [number for number in range(len(self.marks.pieces)) if {2 * number, 2 * number + 1} <= places.keys()]

    def _quoted(self, places: dict[int, int]) -> list[Span]:
        return [(places[2 * number], places[2 * number + 1]) for number in self._kept(places)]

    def _note_dropped(self, kept: set[int]) -> None:
        dropped = set()
        for number, piece in enumerate(self.marks.pieces):
            message = self.chat.messages[piece.message]
            is_history = message.role == "assistant" and not message.trained  # inference drops the same of it
            if number in kept or (is_history and piece.kind != "tool call"):
                continue
            # Some templates take the text beside a call for its reasoning.
            is_reasoning = piece.kind == "reasoning" or (piece.kind == "text" and message.tool_calls)
            if is_reasoning and piece.message + 1 < len(self.chat.messages):
                dropped.add((piece.message, EARLIER_REASONING))
            else:
                what = f"{message.role} message" if piece.kind == "text" else piece.kind
                dropped.add((piece.message, f"{what} dropped by the template"))
        self.notes.update(note for _, note in dropped)

    def _follows_prompt(self, index: int, prompt: _Part | None) -> bool:
        """Whether the text before answer `index` is what inference would send. `prompt` is that of its `_context`."""
        if not prompt:
            return True
        if not self.template.generation_prompt:  # what it writes after a last message is no prompt
            return index > FULL_CONTEXT or self.text.startswith(prompt.text[: max(prompt.places.values(), default=0)])
        if index <= FULL_CONTEXT:
            return self.text.startswith(prompt.text)
        if index == self.answers[-1] and (full := self._part(self.marks.chat.messages[:index], prompt=True)):
            return self.text.startswith(full.text)
        anchor, tail = self._tail(prompt)
        return not self.template.closing and self.text.startswith(tail, anchor)

    def _behind_prompt(self, rendered: Rendered, first: int) -> Rendered:
        """Moves the chat's last answer, which begins with piece `first`, behind the prompt that inference sends."""
        prompt = self._part(self.marks.chat.messages[:-1], prompt=True)
        if not prompt or not self.template.generation_prompt:
            return rendered
        anchor, tail = self._tail(prompt)
        shared = self.template.shared_length(self.text[anchor:], tail)
        start, has_reasoning = rendered.trained[0][0], self.marks.pieces[first].kind == "reasoning"
        markers = self.template.marker.findall(tail)
        if shared < len(tail) and markers and THOUGHT.search(tail):  # the prompt prefills a thought
            is_open = not CLOSES.search(markers[-1])
            if is_open != has_reasoning:
                rendered.notes[OPEN_THOUGHT if is_open else CLOSED_THOUGHT] += 1
                return rendered
            if is_open or "</think>" in self.marks.pieces[first].lead:  # without the answer's own tags
                start = self.places[2 * first]
        elif has_reasoning:
            start = min(start, anchor + shared)  # with the marker that opens it

        end, shift = rendered.trained[-1][1], len(prompt.text) - start
        trained = [(max(a, start) + shift, b + shift) for a, b in rendered.trained]
        quoted = self._quoted(prompt.places) + [(a + shift, b + shift) for a, b in rendered.quoted if a >= start]
        rendered.notes[PREFILLED] += 1
        return Rendered(prompt.text + self.text[start:end], trained, quoted, rendered.notes)

    def _ignores_tools(self) -> bool:
        try:
            return self.template.render(dataclasses.replace(self.chat, tools=None)) == self.text
        except BadRow:
            return False

    def _context(self, stop: int) -> list[Message]:
        """Returns the marked messages before `stop`; in a long chat, only those that shape the next turn."""
        messages = self.marks.chat.messages
        if stop <= FULL_CONTEXT:
            return messages[:stop]
        asked = self.last_user[stop - 1]
        answers = (
            index for index in range(max(asked + 1, stop - FULL_CONTEXT), stop) if messages[index].role != "tool"
        )
        system = messages[:1] if asked and messages[0].role == "system" else []
        return [*system, messages[asked], *messages[next(answers, asked + 1) : stop]]

    def _part(self, messages: list[Message], prompt: bool = False) -> _Part | None:
        """Renders some of the marked messages; None if the template refuses them."""
        try:
            return _Part(*self.marks.locate(self.template.render(self.chat.with_messages(messages), prompt)))
        except BadRow:
            return None

    def _tail(self, part: _Part) -> tuple[int, str]:
        """Returns where a part's last text ends in the full chat, and what follows that text in the part."""
        text = part.text
        if closing := self.template.closing:  # it does not stand between the turns of a longer chat
            text = "".join(text.rsplit(closing, 1))
        shared = [mark for mark in part.places if mark in self.places]
        if not shared:
            return 0, text
        last = max(shared, key=part.places.__getitem__)
        return self.places[last], text[part.places[last] :]

    def _start(self, before: _Part | None, first: int) -> int:
        """Returns where the answer that has the prompt `before` it, and begins with piece `first`, is trained from."""
        piece, opening = self.marks.pieces[first], self.places[2 * first]
        if before:
            anchor, prompt = self._tail(before)
            gap, header = self.text[anchor:opening], self.template.generation_prompt
            if anchor <= opening and header and gap.startswith(prompt):
                # After a tool's result, some templates prompt with nothing and yet write the header.
                if gap.startswith(header, len(prompt)):
                    prompt += header
                return anchor + len(prompt)
            if anchor <= opening and piece.kind == "tool call":
                header_end = self.template.shared_length(gap, prompt)
                if header and header in gap:
                    header_end = max(header_end, gap.index(header) + len(header))
                return anchor + len(gap) - len(gap[header_end:].removeprefix("</think>").lstrip())
        return self._own_text(first)  # the generation prompt does not lead here, so all before that is header

    def _own_text(self, number: int) -> int:
        lead, opening = self.marks.pieces[number].lead, self.places[2 * number]
        return opening - len(lead) if self.text.endswith(lead, 0, opening) else opening

    def _end(self, index: int, pieces: list[int], is_last: bool) -> int:
        """Returns where the turn of message `index` ends: behind its last text, the rest of any tool call, and the
        token that stops it."""
        text_end = self.places[2 * pieces[-1] + 1]
        following = bisect.bisect_left(self.openings, text_end)
        next_text = self.openings[following] if following < len(self.openings) else None
        gap = self.text[text_end:next_text].removesuffix(self.template.closing)
        is_call = self.marks.pieces[pieces[-1]].kind == "tool call"
        call_length = self._rest_of_call(index, gap, is_last) if is_call else 0

        length = self._through_stop(gap, call_length)
        if length is not None:
            return text_end + length
        if index == len(self.chat.messages) - 1 and not self.template.closing:
            return self._append_stop(is_call, call_length)
        self.notes["assistant turn that the template ends with no token"] += 1
        return text_end + call_length

    def _rest_of_call(self, index: int, gap: str, is_last: bool) -> int:
        """Returns how much of the `gap` behind a call's name, such as its arguments, still belongs to the call."""
        context = self._context(index + 1)
        if not is_last:
            context[-1] = dataclasses.replace(context[-1], content="")
        part = self._part(context)
        return len(gap[: self.template.shared_length(gap, self._tail(part)[1])].rstrip()) if part else 0

    def _through_stop(self, gap: str, call_length: int) -> int | None:
        """Returns how much of the `gap` runs through the token that stops the turn; None if there is none."""
        ends = []
        for stop in self.template.stops:
            # A call's arguments may quote the stop token, so there the last one counts.
            place = gap.rfind(stop, 0, call_length) if call_length else gap.find(stop)
            if place >= 0:
                ends.append(place + len(stop))
        if ends:
            return min(ends)
        if self.template.stops and call_length:  # calls end with a token of their own, or with none
            if not self.template.marker.search(gap, 0, call_length):
                self.notes["tool call that the template ends with no token"] += 1
            return call_length
        header = self._header_token(gap[call_length:])
        return call_length + header.end() if header else None

    def _header_token(self, text: str) -> re.Match[str] | None:
        """Matches the next speaker's header if it is one token. Some models stop by writing it."""
        match = self.template.marker.match(text, len(text) - len(text.lstrip()))
        return match if match and match[0] in self.template.added_tokens else None

    def _append_stop(self, is_call: bool, call_length: int) -> int:
        next_message = Message("tool" if is_call else "user", ASKED_AGAIN)
        part = self._part([*self._context(len(self.chat.messages)), next_message])
        header = self._header_token(self._tail(part)[1][call_length:]) if part else None
        self.text += header[0] if header else self.template.tokenizer.eos_token
        self.notes["stop token added, as the template ends the chat with none"] += 1
        return len(self.text)
