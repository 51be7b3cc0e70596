"""Turns the messages and tools of Anthropic, Bedrock, Gemini and OpenAI's Responses API into OpenAI's chat form.

Keys are compared as `by_name` spells them, so Gemini's `functionCall` is `functioncall`.
"""

import json
from collections.abc import Iterator
from typing import Any

from common.data.cells import by_name
from common.errors import BadRow

# A part's type, or its only key. For a call and a result, each has the keys of the id.
CALLS = {"tooluse": "tooluseid", "functioncall": "id", "function_call": "id"}
RESULTS = {"tool_result": "tool_use_id", "toolresult": "tooluseid", "functionresponse": "id", "function_response": "id"}
ITEM_KEYS = "type role id call_id name arguments parameters observation content summary status".split()
RESULT_CONTENT = ("content", "response", "output")


def as_chat_items(item: Any) -> Iterator[Any]:
    """Yields the messages in one item of a chat. Any that is in OpenAI's chat form already stays as it is."""
    keys = by_name(item) if isinstance(item, dict) else {}
    kind = keys.get("type")
    others = {key: value for key, value in keys.items() if key not in ITEM_KEYS}  # such as a weight of 0
    if kind == "function_call" and "role" not in keys:
        call = {"id": keys.get("call_id"), "name": keys.get("name"), "arguments": keys.get("arguments")}
        yield others | {"role": "tool_call", "content": call}
    elif kind == "function_call_output":
        yield _result(keys, "call_id")
    elif kind == "reasoning" and "role" not in keys:
        if text := text_of(keys.get("content") or keys.get("summary") or ""):
            yield others | {"role": "reasoning", "reasoning_content": text}
    elif keys.get("role") == "tool" and "observation" in keys and "content" not in keys:  # Firefly
        yield others | {"role": "tool_call", "content": {"name": keys.get("name"), "arguments": keys.get("parameters")}}
        yield _result({"name": keys.get("name"), "content": keys["observation"]}, "id")
    elif isinstance(keys.get("parts", keys.get("content")), list):
        yield from _split_results(keys)
    else:
        yield item


def _split_results(message: dict[str, Any]) -> Iterator[dict[str, Any]]:
    """Yields each tool's result among a message's parts as a message of its own, and then the rest."""
    if "parts" in message:  # Gemini, whose role may be left out
        message["content"] = message.pop("parts")
        message.setdefault("role", "user")
    if message.get("type") == "message":
        del message["type"]
    parts: list[Any] = []
    has_results = False
    for part in message["content"]:
        keys = by_name(part) if isinstance(part, dict) else {}
        kind = next((name for name in RESULTS if keys.get(name) is not None or name == keys.get("type")), None)
        if kind:
            has_results = True
            if parts and message.get("role") != "user":  # the call that it answers
                yield message | {"content": parts}
                parts = []
            yield _result(by_name(keys[kind]) if isinstance(keys.get(kind), dict) else keys, RESULTS[kind])
        elif "cachepoint" not in keys:
            parts.append(_as_openai_part(keys) or part)
    if parts or not has_results:
        yield message | {"content": parts}


def _as_openai_part(keys: dict[str, Any]) -> dict[str, Any] | None:
    """Returns a call or a thought that has no `type` with one; None for any other part."""
    if "type" in keys:
        return None
    for name, id_key in CALLS.items():
        if isinstance(keys.get(name), dict):
            call = by_name(keys[name])
            call_id = call.pop(id_key, None)
            return call | {"type": "tool_use", "id": call_id}
    if keys.get("thought") is True:
        return {"type": "reasoning", "text": keys.get("text")}
    if isinstance(keys.get("reasoningcontent"), dict):
        return {"type": "reasoning", "text": text_of(keys["reasoningcontent"].get("reasoningText", ""))}
    return None


def _result(keys: dict[str, Any], id_key: str) -> dict[str, Any]:
    content = next((keys[key] for key in RESULT_CONTENT if keys.get(key) is not None), "")
    text = json.dumps(content, ensure_ascii=False) if isinstance(content, dict) else text_of(content)
    return {"role": "tool", "content": text, "name": keys.get("name"), "tool_call_id": keys.get(id_key)}


def text_of(value: Any) -> Any:
    """Returns the text in a list of parts, in one part, or in Gemini's object of `parts`. Other values stay."""
    if isinstance(value, list):
        return "\n".join(str(text_of(part)) for part in value)
    if not isinstance(value, dict):
        return value
    if "json" in value:
        return json.dumps(value["json"], ensure_ascii=False)
    if "parts" in value or "text" in value:
        return text_of(value.get("parts", value.get("text")))
    if "cachePoint" in value:
        return ""
    raise BadRow(f"a part with the keys {sorted(value)} holds no text, and only text can be trained")


def as_tools(tool: Any) -> list[Any]:
    """Returns the functions in one entry of a list of tools."""
    if not isinstance(tool, dict):
        return [tool]
    if declarations := tool.get("functionDeclarations") or tool.get("function_declarations"):  # Gemini
        return declarations if isinstance(declarations, list) else [declarations]
    if isinstance(tool.get("toolSpec"), dict):  # Bedrock
        function = dict(tool["toolSpec"])
        schema = function.pop("inputSchema", {})
        return [function | {"parameters": schema.get("json", schema) if isinstance(schema, dict) else schema}]
    if tool.get("type") == "function" and "name" in tool:  # the Responses API
        return [{key: value for key, value in tool.items() if key != "type"}]
    return [] if "cachePoint" in tool else [tool]
