"""A chat and its messages, whatever form they had in the user's file."""

import json
from dataclasses import dataclass, field
from typing import Any


@dataclass
class Message:
    role: str
    content: str = ""
    reasoning: str = ""
    tool_calls: list[dict[str, Any]] = field(default_factory=list)  # each with `name`, `arguments` and maybe `id`
    extras: dict[str, str] = field(default_factory=dict)  # `name` and `tool_call_id`
    trained: bool = True


@dataclass
class Chat:
    messages: list[Message]
    tools: list[Any] | None = None
    options: dict[str, Any] = field(default_factory=dict)  # the template's keyword arguments

    def with_messages(self, messages: list[Message]) -> "Chat":
        return Chat(messages, self.tools, self.options)


def as_openai_row(chat: Chat) -> dict[str, Any]:
    """Returns the chat as the `messages` and `tools` of OpenAI's API."""
    messages = []
    for message in chat.messages:
        item: dict[str, Any] = {"role": message.role, "content": message.content, **message.extras}
        item |= {"reasoning_content": message.reasoning} if message.reasoning else {}
        item |= {} if message.trained else {"weight": 0}
        for number, call in enumerate(message.tool_calls):
            function = {"name": call["name"], "arguments": json.dumps(call["arguments"])}
            entry = {"id": call["id"] or f"call{number:05d}", "type": "function", "function": function}
            item.setdefault("tool_calls", []).append(entry)
        messages.append(item)
    row = {"messages": messages, "tools": chat.tools, "chat_template_kwargs": chat.options}
    return {key: value for key, value in row.items() if value}
