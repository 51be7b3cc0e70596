"""A chat template, unmodified, and what can be learned about it by rendering small probe chats."""

import json
import os
import re
from typing import Any

from transformers import PreTrainedTokenizerFast
from transformers.utils.chat_template_utils import render_jinja_template

from common.errors import BadRow, UserError
from common.masking.chat import Chat, Message

ASKED, ANSWERED, ASKED_AGAIN = "probequestion", "probeanswer", "probefollowup"


class Template:
    """A tokenizer's chat template, with its generation prompt, its stop tokens and the form of input that it wants."""

    def __init__(self, tokenizer: PreTrainedTokenizerFast) -> None:
        self.tokenizer = tokenizer
        self.source: str = tokenizer.get_chat_template()
        self.tool_source: str = tokenizer.get_chat_template(tools=[])
        self.variables = dict(tokenizer.special_tokens_map)
        self.added_tokens = {
            token.content for token in tokenizer.added_tokens_decoder.values() if token.content.strip()
        }
        shapes = r"<[^<>\s]+>|\[/?[A-Z_]+\]"
        odd = sorted((token for token in self.added_tokens if not re.fullmatch(shapes, token)), key=len, reverse=True)
        self.marker = re.compile("|".join([*map(re.escape, odd), shapes]))

        exchange = [Message("user", ASKED), Message("assistant", ANSWERED)]
        self.wants_parts = self.wants_json_arguments = False
        self.wants_parts = ANSWERED not in self._try(exchange)
        try:
            final = self.render(Chat(exchange))
        except BadRow as error:
            raise UserError(f"On a plain question and answer, {error}. Give a working --chat_template.") from None
        if ANSWERED not in final:
            raise UserError("The chat template leaves out the assistant's text. Give another with --chat_template.")
        asked, prompted = self._try(exchange[:1]), self._try(exchange[:1], prompt=True)
        self.generation_prompt = prompted[self.shared_length(asked, prompted) :]

        call = Message("assistant", tool_calls=[{"name": "probe", "arguments": {"key": "value"}, "id": None}])
        with_object = self._try([exchange[0], call])
        self.wants_json_arguments = "value" not in with_object or "{'key'" in with_object

        continued = self._try([*exchange, Message("user", ASKED_AGAIN)]) or final
        self.stops = self._find_stops(final.partition(ANSWERED)[2], continued.partition(ANSWERED)[2])

    def render(self, chat: Chat, prompt: bool = False) -> str:
        """Returns the chat as text; with `prompt`, followed by the header of the next answer."""
        messages, unanswered, count = [], [], 0
        for message in chat.messages:
            item: dict[str, Any] = {"role": message.role, "content": message.content, **message.extras}
            if self.wants_parts:
                item["content"] = [{"type": "text", "text": message.content}]
            if message.reasoning:
                item["reasoning_content"] = message.reasoning
            if message.tool_calls:
                item["tool_calls"] = [self._call(call, count + index) for index, call in enumerate(message.tool_calls)]
                unanswered, count = [call["id"] for call in item["tool_calls"]], count + len(message.tool_calls)
            elif message.role == "tool" and unanswered:
                item.setdefault("tool_call_id", unanswered.pop(0))
            messages.append(item)
        source = self.tool_source if chat.tools else self.source
        try:
            rendered, _ = render_jinja_template(
                [messages], chat.tools, chat_template=source, add_generation_prompt=prompt, **self.variables
            )
        except Exception as error:  # a template is a program and can raise anything
            raise BadRow(f"the chat template refuses it ({str(error)[:200]})") from None
        return str(rendered[0])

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

    def _try(self, messages: list[Message], prompt: bool = False) -> str:
        try:
            return self.render(Chat(messages), prompt)
        except BadRow:
            return ""

    def _find_stops(self, after_last: str, after_earlier: str) -> list[str]:
        """Returns the markers that end an answer; none when only the next speaker's header does."""
        own = after_last[: self.shared_length(after_last, after_earlier)].strip()
        if self.tokenizer.eos_token and self.tokenizer.eos_token in own:
            return [self.tokenizer.eos_token]
        if own:
            markers = self.marker.findall(own) or [own]
            return [markers[-1 if self.generation_prompt else 0]]  # else the next header is always written
        if last := self.marker.findall(after_last)[:1]:  # the last answer ends differently from earlier ones
            return last + self.marker.findall(after_earlier.partition(ASKED_AGAIN)[0])[:1]
        return []
