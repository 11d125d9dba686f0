"""Turns logged chats into the messages and tools that transformers' chat templates take.

Logs follow OpenAI's chat API, old or new, Anthropic's, or ShareGPT's format. A `place` argument
locates the record in error messages.
"""

import ast
import json
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from accel.errors import AccelError, warn

Message = dict[str, Any]
Tool = dict[str, Any]

# Many templates leave out a message whose role they do not know.
ROLES = {
    "human": "user",
    "developer": "system",
    **dict.fromkeys(("function", "observation"), "tool"),
    **dict.fromkeys(("ai", "bard", "bing", "bot", "chatgpt", "gpt", "model"), "assistant"),
}
MEDIA = ("image", "audio", "video", "file", "document")


def folded(record: dict[str, Any]) -> dict[str, Any]:
    """The record with its keys stripped and lower-cased."""
    return {str(key).strip().lower(): value for key, value in record.items()}


def is_chat(value: Any) -> bool:
    items = value if isinstance(value, list) else []
    return bool(items) and all(
        isinstance(item, dict) and "role" in _with_role(item) for item in items
    )


def are_schemas(tools: Any) -> bool:
    items = tools if isinstance(tools, list) else [tools]
    return any(isinstance(parsed(item), dict) for item in items)


def parsed(value: Any) -> Any:
    """Parse a string that holds a list or object, as JSON or pandas' repr. Else return `value`."""
    if isinstance(value, str) and value.lstrip().startswith(("[", "{")):
        with suppress(ValueError, RecursionError):
            return json.loads(value, strict=False)
        if value.lstrip().startswith(("['", "[{'", "{'")):
            with suppress(ValueError, TypeError, SyntaxError, RecursionError, MemoryError):
                return json.loads(json.dumps(ast.literal_eval(value.strip())))
    return value


def as_string(value: Any, what: str) -> str:
    if not isinstance(value, str):
        raise AccelError(f"{what} must be a string, not {type(value).__name__}")
    # JSON can encode a lone surrogate, which no tokenizer accepts.
    return value.encode("utf-8", "replace").decode()


def read_messages(value: Any, place: str, system: Any = None) -> tuple[Message, ...]:
    """Normalize messages to a `role` and a string `content`, keeping their other fields."""
    if isinstance(value := parsed(value), str):
        raise AccelError(f"{place}: messages is not valid JSON")
    if not is_chat(value):
        raise AccelError(
            f"{place}: messages must be a list of objects with a role and content (or from, value)"
        )
    messages = [message for logged in value for message in _messages(_with_role(logged), place)]
    if system and messages[0]["role"] != "system":
        messages[:0] = _messages({"role": "system", "content": system}, place)
    return tuple(_encodable(messages))


def read_tools(value: Any, place: str) -> tuple[Tool, ...]:
    """Normalize tools to `{"type": "function", "function": {"name": ..., "parameters": ...}}`."""
    tools = []
    for tool in _objects(value, f"{place}: tools"):
        if "function" not in tool and "name" in tool:
            renamed = {"input_schema": "parameters"}
            function = {renamed.get(k, k): field for k, field in tool.items() if k != "type"}
            tool = {"type": "function", "function": function}
        tools.append(tool)
    return tuple(_encodable(tools))


def as_request(message: Message) -> Message:
    """Convert a message for OpenAI's API, which takes a tool call's arguments as a string."""
    calls = []
    for call in message.get("tool_calls", ()):
        arguments = _as_json(call["function"]["arguments"])
        calls.append(call | {"function": call["function"] | {"arguments": arguments}})
    return message | {"tool_calls": calls} if calls else message


def _with_role(logged: dict[str, Any]) -> dict[str, Any]:
    """Rename a message's ShareGPT keys to OpenAI's."""
    message = folded(logged)
    if "role" in message or not {"from", "value"} <= message.keys():
        return message
    if message["from"] == "function_call":
        return {"role": "assistant", "tool_calls": message["value"]}
    return {"role": message["from"], "content": message["value"]}


def _messages(logged: dict[str, Any], place: str) -> Iterator[Message]:
    """Yield any tool results that a logged message holds, and then the message."""
    role = as_string(logged["role"], f"{place}: a role").strip().lower()
    # Templates ask whether a field is there, and exports fill the absent ones with null.
    message = {key: value for key, value in logged.items() if value is not None}
    message["role"] = role = ROLES.get(role, role)
    calls = _objects(message.pop("tool_calls", None), f"{place}: tool_calls")
    calls += _objects(message.pop("function_call", None), f"{place}: function_call")
    if "content" not in logged and not calls:
        raise AccelError(f"{place}: a message has no content")

    content = message.get("content", "")
    if role == "tool" and not _is_text(content):
        content = _as_json(content)
    texts, has_results = [], False
    for part in content if isinstance(content, list) else [content]:
        kind = part.get("type") if isinstance(part, dict) else None
        if kind == "tool_use":
            calls.append(part)
        elif kind == "tool_result":
            result = {"tool_call_id": part.get("tool_use_id"), "content": part.get("content")}
            yield from _messages({"role": "tool"} | result, place)
            has_results = True
        elif kind in ("thinking", "redacted_thinking"):
            thought = as_string(part.get("thinking", ""), f"{place}: thinking")
            message["reasoning_content"] = message.get("reasoning_content", "") + thought
        else:
            texts.append(_text(part, place))
    if calls:
        message["tool_calls"] = [_call(call, place) for call in calls]
    if texts or not has_results:
        yield message | {"content": "".join(texts)}


def _is_text(content: Any) -> bool:
    """Whether a tool's result is message content, and not arbitrary JSON."""
    if isinstance(content, list):
        is_one_string = len(content) == 1 and isinstance(content[0], str)
        return is_one_string or (bool(content) and all(map(_is_part, content)))
    return isinstance(content, str)


def _is_part(part: Any) -> bool:
    if not isinstance(part, dict):
        return False
    has_payload = not part.keys().isdisjoint(("source", "data", "image_url", str(part.get("type"))))
    is_text = "text" in part and str(part.get("type")).endswith("text")
    return is_text or (has_payload and _is_media(part))


def _is_media(part: dict[str, Any]) -> bool:
    return any(word in str(part.get("type")) for word in MEDIA)


def _text(part: Any, place: str) -> str:
    if not isinstance(part, dict):
        return as_string(part, f"{place}: content")
    part = folded(part)
    for key in ("text", "refusal"):
        if part.get(key) is not None:
            return as_string(part[key], f"{place}: content")
    if not _is_media(part):
        found = f"its type is {part['type']}" if "type" in part else f"it has {', '.join(part)}"
        raise AccelError(f"{place}: a part of a message's content has no text ({found})")
    warn("only the text of chats is read, without their images, sound and files")
    return ""


def _call(call: dict[str, Any], place: str) -> dict[str, Any]:
    function = call.get("function", call)
    if not isinstance(function, dict) or not isinstance(function.get("name"), str):
        raise AccelError(f"{place}: a tool call has no name")
    given = (function.get(key) for key in ("arguments", "input", "parameters"))
    # Templates write the arguments as JSON themselves, and would quote a string again.
    arguments = parsed(next(filter(None, given), {}))
    call_id = {"id": call["id"]} if call.get("id") is not None else {}
    function = {"name": function["name"], "arguments": arguments}
    return call_id | {"type": "function", "function": function}


def _objects(value: Any, what: str) -> list[dict[str, Any]]:
    if not (value := parsed(value.strip() if isinstance(value, str) else value)):
        return []
    items = [parsed(item) for item in value] if isinstance(value, list) else [value]
    if not all(isinstance(item, dict) for item in items):
        raise AccelError(f"{what} must be a list of JSON objects")
    return items


def _as_json(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, default=str)


def _encodable(value: list[Any]) -> list[Any]:
    return list(json.loads(as_string(_as_json(value), "")))
