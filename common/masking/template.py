"""A chat template, unmodified, and what can be learned about it by rendering small probe chats."""

import json
import os
import re
import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from transformers import PreTrainedTokenizerFast
from transformers.utils.chat_template_utils import render_jinja_template

from common.errors import BadRow, UserError
from common.masking.chat import Chat, Message

ASKED, ANSWERED, ASKED_AGAIN = "probequestion", "probeanswer", "probefollowup"
PROBE_PARAMETERS = {"type": "object", "properties": {"key": {"type": "string", "description": "A key"}}, "required": []}
PROBE_TOOLS = [
    {"type": "function", "function": {"name": "probe", "description": "Asks", "parameters": PROBE_PARAMETERS}}
]
RESERVED = {"messages", "conversations", "tools", "add_generation_prompt", "continue_final_message", "tokenize"}
MAX_VARIANTS = 256
MAX_RENDER_SECONDS = 5


@contextmanager
def _time_limit() -> Iterator[None]:
    """Ends a template that loops. It counts the CPU's time, so a busy machine does not set it off."""

    def expire(*_: object) -> None:
        raise UserError(f"The chat template runs for over {MAX_RENDER_SECONDS} seconds. Give another --chat_template.")

    if threading.current_thread() is not threading.main_thread():  # only that one gets signals
        yield
        return
    earlier = signal.signal(signal.SIGVTALRM, expire)
    signal.setitimer(signal.ITIMER_VIRTUAL, MAX_RENDER_SECONDS)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_VIRTUAL, 0)
        signal.signal(signal.SIGVTALRM, earlier)


def _source_of(tokenizer: PreTrainedTokenizerFast, name: str | None, with_tools: bool) -> str:
    named = (
        tokenizer.chat_template if isinstance(tokenizer.chat_template, dict) else {"default": tokenizer.chat_template}
    )
    if name and name not in named:
        raise BadRow(f"chat_template_kwargs names the template {name!r:.40}, but the tokenizer has {sorted(named)}")
    order = [name] if name else ["tool_use", "default"] if with_tools else ["default", "tool_use"]
    if not (source := next(filter(None, map(named.get, order)), None)):
        raise UserError("The tokenizer has no default chat template. Give one with --chat_template.")
    return source


class Template:
    """A tokenizer's chat template, with its generation prompt, its stop tokens and the form of input that it wants."""

    def __init__(
        self, tokenizer: PreTrainedTokenizerFast, options: dict[str, Any] | None = None, with_tools: bool = False
    ) -> None:
        """Probes the template that `apply_chat_template` takes for these keyword `options`, with tools or without."""
        self.tokenizer, self.options, self.with_tools = tokenizer, options or {}, with_tools
        self.variables = dict(tokenizer.special_tokens_map) | self.options
        self.source = _source_of(tokenizer, self.variables.pop("chat_template", None), with_tools)
        self._variants: dict[str, Template] = {}
        self._probe_tools: list[Any] | None = None
        self.added_tokens = {
            token.content for token in tokenizer.added_tokens_decoder.values() if token.content.strip()
        }
        control = [token.content for token in tokenizer.added_tokens_decoder.values() if token.special]
        self.control_tokens = re.compile("|".join(map(re.escape, sorted(control, key=len, reverse=True))) or "(?!)")
        shapes = r"<[^<>\s]+>|\[/?[A-Z_]+\]"
        odd = sorted((token for token in self.added_tokens if not re.fullmatch(shapes, token)), key=len, reverse=True)
        self.marker = re.compile("|".join([*map(re.escape, odd), shapes]))

        exchange = [Message("user", ASKED), Message("assistant", ANSWERED)]
        self.wants_parts = self.wants_json_arguments = False
        if not self.try_render(exchange):  # a template for tool use may insist on tools
            self._probe_tools = PROBE_TOOLS
        self.wants_parts = ANSWERED not in self.try_render(exchange)
        try:
            final = self._render(Chat(exchange, self._probe_tools), False)
        except BadRow as error:
            raise UserError(f"On a plain question and answer, {error}. Give a working --chat_template.") from None
        if ANSWERED not in final:
            raise UserError("The chat template leaves out the assistant's text. Give another with --chat_template.")
        asked, prompted = self.try_render(exchange[:1]), self.try_render(exchange[:1], prompt=True)
        self.generation_prompt = prompted[self.shared_length(asked, prompted) :]

        call = Message("assistant", tool_calls=[{"name": "probe", "arguments": {"key": "value"}, "id": None}])
        with_object = self.try_render([exchange[0], call], tools=PROBE_TOOLS if with_tools else None)
        self.wants_json_arguments = "value" not in with_object or "{'key'" in with_object

        text = self.try_render([exchange[0], call])
        self.drops_arguments = "probe" in text.partition(ASKED)[2] and "value" not in text.partition(ASKED)[2]

        continued = self.try_render([*exchange, Message("user", ASKED_AGAIN)]) or final
        self.closing = self._find_closing(exchange, PROBE_TOOLS if with_tools else None)
        after_last = final.removesuffix(self._find_closing(exchange, None)).partition(ANSWERED)[2]
        self.stops = self._find_stops(after_last, continued.partition(ANSWERED)[2])

    def for_chat(self, chat: Chat) -> "Template":
        """Returns the template as it is for this chat's tools and keyword arguments."""
        if (chat.options, bool(chat.tools)) == (self.options, self.with_tools):
            return self
        if reserved := RESERVED.intersection(chat.options):
            raise BadRow(f"chat_template_kwargs cannot set '{min(reserved)}'")
        if (key := repr((chat.options, bool(chat.tools)))) not in self._variants:
            if len(self._variants) > MAX_VARIANTS:
                self._variants.clear()
            self._variants[key] = Template(self.tokenizer, chat.options, bool(chat.tools))
        return self._variants[key]

    def render(self, chat: Chat, prompt: bool = False) -> str:
        """Returns the chat as text; with `prompt`, followed by the header of the next answer."""
        return self.for_chat(chat)._render(chat, prompt)

    def _render(self, chat: Chat, prompt: bool) -> str:
        messages, unanswered, count = [], [], 0
        for message in chat.messages:
            item: dict[str, Any] = {"role": message.role, "content": message.content, **message.extras}
            if self.wants_parts:
                item["content"] = [{"type": "text", "text": message.content}]
            if message.reasoning:
                item["reasoning_content"] = message.reasoning
                if "reasoning_content" not in self.source and not (message.content and message.tool_calls):
                    item["thinking"] = message.reasoning  # gpt-oss's name for it
            if message.tool_calls:
                item["tool_calls"] = [self._call(call, count + index) for index, call in enumerate(message.tool_calls)]
                unanswered, count = [call["id"] for call in item["tool_calls"]], count + len(message.tool_calls)
            elif message.role == "tool" and unanswered:
                item.setdefault("tool_call_id", unanswered.pop(0))
            messages.append(item)
        try:
            with _time_limit():
                rendered, _ = render_jinja_template(
                    [messages], chat.tools, chat_template=self.source, add_generation_prompt=prompt, **self.variables
                )
        except UserError:
            raise
        except Exception as error:  # a template is a program and can raise anything
            raise BadRow(f"the chat template refuses it ({str(error)[:200]})") from None
        return str(rendered[0])

    @property
    def turn_stops(self) -> list[str]:
        """The stops at which generating ends. Some end the reasoning too, as gpt-oss's <|end|> does."""
        thinking = self.try_render([Message("user", ASKED), Message("assistant", ANSWERED, reasoning=ASKED_AGAIN)])
        between = thinking.partition(ASKED_AGAIN)[2].partition(ANSWERED)[0]
        return [stop for stop in self.stops if stop in self.added_tokens and stop not in between]

    @property
    def keeps_reasoning(self) -> bool:
        """Whether the template has a place of its own for an answer's reasoning."""
        return ASKED_AGAIN in self.try_render([Message("user", ASKED), Message("assistant", ANSWERED, ASKED_AGAIN)])

    def read_answer(self, chat: Chat, text: str) -> Message:
        """Turns what a model wrote after this chat's prompt into a message, with any reasoning apart."""
        template, question = self.for_chat(chat), Message("user", ASKED)
        prompt = template.try_render([question], prompt=True)
        plain, thinking = (
            template.try_render([question, Message("assistant", ANSWERED, reasoning)])
            for reasoning in ("", ASKED_AGAIN)
        )
        opening, found, rest = thinking.removeprefix(prompt).partition(ASKED_AGAIN)
        if found and thinking.startswith(prompt) and (closing := rest.partition(ANSWERED)[0].strip()):
            thought, is_closed, answer = text.partition(closing)
            if is_closed or thought.lstrip().startswith(opening.strip()):
                return Message("assistant", answer.lstrip("\n"), thought.strip().removeprefix(opening.strip()).strip())
        opening = plain.removeprefix(prompt).partition(ANSWERED)[0] if plain.startswith(prompt) else ""
        return Message("assistant", text.removeprefix(opening) if opening.strip() else text)

    def has_written(self, text: str) -> bool:
        """Whether a text is a chat in this template: it begins with a control token, and has an answer's header."""
        header = self.generation_prompt.strip().partition("\n")[0].partition("<think>")[0]
        return bool(header and self.control_tokens.match(text.lstrip()) and header in text)

    def reads(self, option: str) -> bool:
        """Whether this keyword argument can change the text."""
        return option == "chat_template" or option in self.source

    def writes(self, token: str) -> bool:
        """Whether the template itself can put this text into a chat."""
        chats = [[Message("system", ASKED), Message("user", ASKED)], [Message("user", ASKED), Message("tool", ASKED)]]
        chats.append([Message("user", ASKED), Message("assistant", ANSWERED)])
        return token in self.source or any(token in self.try_render(chat) for chat in chats)

    def prompt_ids(self, chat: Chat) -> list[int]:
        """Returns the tokens after which the model writes its next answer."""
        return self.tokenizer.encode(self.render(chat, prompt=True), add_special_tokens=False)

    def shared_length(self, first: str, second: str) -> int:
        """Returns the length of the common prefix, which never ends inside a marker."""
        length = len(os.path.commonprefix([first, second]))
        for text in (first, second):
            for match in self.marker.finditer(text, max(0, length - 64), length + 64):
                if match.start() < length < match.end():
                    length = match.start()
        return length

    def _call(self, call: dict[str, Any], number: int) -> dict[str, Any]:
        arguments = call["arguments"]
        if self.wants_json_arguments:
            arguments = json.dumps(arguments, ensure_ascii=False)
        function = {"name": call["name"], "arguments": arguments}
        return {"type": "function", "id": call["id"] or f"call{number:05d}", "function": function}

    def try_render(self, messages: list[Message], prompt: bool = False, tools: list[Any] | None = None) -> str:
        """Returns a probe chat as text; empty if the template refuses it."""
        try:
            return self._render(Chat(messages, tools or self._probe_tools), prompt)
        except BadRow:
            return ""

    def _find_closing(self, exchange: list[Message], tools: list[Any] | None) -> str:
        """Returns any turn of its own, such as a reminder, with which the template ends every chat."""
        continued = self.try_render([*exchange, Message("user", ASKED_AGAIN)], tools=tools)
        after_last = self.try_render(exchange, tools=tools).partition(ANSWERED)[2]
        shared = self.shared_length(after_last, continued.partition(ANSWERED)[2])
        rest = after_last[shared:]
        if not (self.generation_prompt and continued.endswith(rest) and self.marker.sub("", rest).strip()):
            return ""
        # Its header begins as any other does.
        start = next(
            start for start in range(shared + 1) if self.generation_prompt.startswith(after_last[start:shared])
        )
        return after_last[start:]

    def _find_stops(self, after_last: str, after_earlier: str) -> list[str]:
        """Returns the marker that ends the last answer, and then any that ends earlier ones instead. There is none when
        only the next speaker's header ends an answer."""
        own = after_last[: self.shared_length(after_last, after_earlier)].strip()
        if self.tokenizer.eos_token and self.tokenizer.eos_token in own:
            return [self.tokenizer.eos_token]
        if own:
            markers = self.marker.findall(own) or [own]
            return [markers[-1 if self.generation_prompt else 0]]  # else the next header is always written
        if last := self.marker.findall(after_last)[:1]:  # the last answer ends differently from earlier ones
            return last + self.marker.findall(after_earlier.partition(ASKED_AGAIN)[0])[:1]
        return []
