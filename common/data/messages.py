"""A row's messages, tool calls and tools, in the forms of OpenAI, ShareGPT, jllm and others."""

import json
from collections.abc import Iterator
from typing import Any

from common.data.cells import as_json, as_switch, as_text, by_name, column_name, pop_text
from common.data.vendors import as_chat_items, as_tools
from common.errors import BadRow
from common.masking.chat import Message

ROLES = {
    "system": "system", "developer": "system", "user": "user", "human": "user", "assistant": "assistant",
    "gpt": "assistant", "model": "assistant", "bot": "assistant", "chatgpt": "assistant",
    "function_call": "assistant", "tool_call": "assistant", "tool": "tool", "function": "tool", "observation": "tool",
    "tool_response": "tool", "function_response": "tool", "tool_result": "tool", "ipython": "tool",
    "reasoning": "assistant",
}  # fmt: skip
# Keys that say whether to train, and the value that means yes.
MARKS = dict.fromkeys(
    "weight loss loss_weight loss_scale loss_mask step_loss_mask train training trainable".split(), True
)
MARKS |= {"masked": False}
REASONING = ("reasoning_content", "thinking", "reasoning")
EXCHANGES = (("human", "assistant"), ("user", "assistant"), ("input", "output"))  # two messages in one object
CALL_PARTS = ("tool_call", "function_call", "tool_use")
ARGUMENTS = ("arguments", "parameters", "args", "input")
MEDIA = {"image", "images", "image_url", "image_path", "video", "videos", "audio", "audios"}


def refuse_media(row: dict[str, Any], what: str) -> None:
    for name in MEDIA.intersection(row):
        if row.pop(name) not in (None, "", [], "[]"):
            raise BadRow(f"{what} has '{name}', and only text can be trained; if the answers do not need it, remove it")


def _pop_mark(item: dict[str, Any], number: int) -> bool:
    """Returns whether a message, or a part of one, is to be trained."""
    trained = True
    for name in MARKS.keys() & item.keys():
        if (value := item.pop(name)) not in (None, ""):
            if as_switch(value) is None:
                raise BadRow(f"message {number} has the {name} {value!r}; only 0 and 1 are defined")
            trained &= as_switch(value) == MARKS[name]
    if item.get("train_detail") or item.get("training_detail"):
        raise BadRow(f"message {number} trains only some characters; give such a row as input_ids and labels")
    return trained and (not isinstance(item.get("label"), bool) or item.pop("label"))


def read_messages(value: Any, unused: set[str]) -> list[Message]:
    """Returns a chat's messages, and adds the keys that it does not use to `unused`."""
    if not isinstance(value, list) or not value:
        raise BadRow("a chat must be a list of at least one message")
    messages: list[Message] = []
    items = [item for exchange in _unpaired(value) for item in as_chat_items(exchange)]
    previous_speaker = None
    for number, item in enumerate(items, start=1):
        message, speaker = _message(item, number, unused)
        # ms-swift and the Responses API write one turn as several items.
        continues = speaker == "tool_call" or (previous_speaker == "reasoning" and message.role == "assistant")
        if continues and messages and (messages[-1].role, messages[-1].trained) == ("assistant", message.trained):
            messages[-1].reasoning += message.reasoning
            messages[-1].content += message.content
            messages[-1].tool_calls += message.tool_calls
        else:
            messages.append(message)
        previous_speaker = speaker
    return messages


def _unpaired(items: list[Any]) -> Iterator[Any]:
    """Yields a chat's items, with each one that holds a whole exchange as its messages."""
    for item in items:
        keys = by_name(item) if isinstance(item, dict) and "role" not in item else {}
        pair = next((pair for pair in EXCHANGES if keys.keys() >= set(pair)), None)
        if pair is None:
            yield item
            continue
        if system := pop_text(keys, "system"):
            yield {"role": "system", "content": system}
        yield {"role": "user", "content": keys.pop(pair[0])}
        answer = keys.pop(pair[1])
        yield keys | {"role": "assistant", "content": answer}


def _message(value: Any, number: int, unused: set[str]) -> tuple[Message, str]:
    if not isinstance(value, dict):
        raise BadRow(f"message {number} must be an object with a role and content")
    item = by_name(value)
    if len(item) == 1 and next(iter(item)) in ROLES:  # jllm
        item = {"role": next(iter(item)), "content": next(iter(item.values()))}
    speaker = column_name(str(item.pop("role" if "role" in item else "from", None)))
    if speaker not in ROLES:
        raise BadRow(f"message {number} has the role '{speaker}'; the known ones are {', '.join(ROLES)}")
    message, content = Message(ROLES[speaker]), item.pop("content" if "content" in item else "value", None)
    calls: Any = []
    if item:
        refuse_media(item, f"message {number}")
        calls = as_json(item.pop("tool_calls", None) or item.pop("function_call", None) or [], "tool_calls")
        message.reasoning, message.trained = pop_text(item, *REASONING), _pop_mark(item, number)
        message.extras = {key: text for key in ("name", "tool_call_id") if (text := pop_text(item, key))}
        unused.update(f"message key '{key}'" for key in item)
    if speaker in ("function_call", "tool_call"):
        content, calls = "", as_json(content, speaker)
    if content is None and not calls and not message.reasoning:
        raise BadRow(f"message {number} has no content; its other keys are {sorted(item)}")
    if message.role == "tool" and isinstance(content, dict):
        content = json.dumps(content, ensure_ascii=False)
    if isinstance(content, list):
        content = _join_parts(content, message, number, unused)
    message.tool_calls += [_call(call, unused) for call in (calls if isinstance(calls, list) else [calls])]
    if message.tool_calls and message.role != "assistant":
        raise BadRow(f"message {number} has tool calls, but is not the assistant's")
    message.content = as_text("" if content is None else content, f"message {number}")
    return message, speaker


def _join_parts(parts: list[Any], message: Message, number: int, unused: set[str]) -> str:
    """Returns the text of a message's parts, and gives the message their reasoning, their calls and their mark."""
    texts, marks = [], set()
    for part in (by_name(part) if isinstance(part, dict) else {"text": part} for part in parts):
        kind = part.pop("type", "text")
        key = next((key for key in ("text", "value", "content", "thinking") if part.get(key) is not None), None)
        if kind in CALL_PARTS:
            marks.add(_pop_mark(part, number))
            stated = as_json(part.pop(key or kind, None), kind)
            message.tool_calls.append(_call(part if stated is None else stated, unused))
            continue
        if key is None or (key != "text" and kind not in ("text", *REASONING)):
            what = f"with the keys {sorted(part)}" if kind == "text" else f"of type {kind!r}"
            raise BadRow(f"message {number} has a part {what}; only text can be trained")
        text = as_text(part.pop(key), f"message {number}")
        if kind in REASONING:
            message.reasoning += text
        elif message.tool_calls and text.strip():
            raise BadRow(f"message {number} has text after a tool call, where no template writes it")
        else:
            texts.append(text)
        marks.add(_pop_mark(part, number))
        unused.update(f"message part key '{key}'" for key, value in part.items() if value is not None)
    if len(marks) > 1 and message.role == "assistant":
        raise BadRow(f"message {number} trains only some of its parts; give such a row as input_ids and labels")
    message.trained &= all(marks)
    return "".join(texts)


def _call(value: Any, unused: set[str]) -> dict[str, Any]:
    function = as_json(value.get("function", value), "function") if isinstance(value, dict) else None
    if not isinstance(function, dict) or not function.get("name"):
        raise BadRow("a tool call needs a function name")
    key = next((key for key in ARGUMENTS if function.get(key)), "arguments")
    arguments = as_json(function.get(key) or {}, key)
    if not isinstance(arguments, dict):
        raise BadRow("a tool call's arguments must be a JSON object")
    others = {name for name, item in (value | function).items() if item} - {key, "name", "id", "type", "function"}
    unused.update(f"tool call key '{name}'" for name in others)
    return {"name": as_text(function["name"], "name"), "arguments": arguments, "id": value.get("id")}


def read_tools(value: Any) -> list[Any] | None:
    """Returns the tools in OpenAI's form. The list, a tool or its parameters may be JSON text."""
    tools = as_json(value or [], "tools")
    if isinstance(tools, dict) and "tools" in tools:  # Bedrock's toolConfig
        tools = tools["tools"]
    if not isinstance(tools, list):
        raise BadRow("'tools' must be a list of objects")
    return [_tool(function) for tool in tools for function in as_tools(as_json(tool, "tools"))] or None


def _tool(tool: Any) -> dict[str, Any]:
    function = as_json(tool.get("function", tool), "function") if isinstance(tool, dict) else None
    if not isinstance(function, dict):
        raise BadRow("'tools' must be a list of objects")
    if "input_schema" in function and "parameters" not in function:  # Anthropic's name
        function = {"parameters" if key == "input_schema" else key: item for key, item in function.items()}
    if function.get("parameters"):
        function = function | {"parameters": as_json(function["parameters"], "parameters")}
    return tool | {"function": function} if "function" in tool else {"type": "function", "function": function}
