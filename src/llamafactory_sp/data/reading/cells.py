"""Reading one cell of a row: as text, as embedded JSON, as tool schemas or as tool calls."""

import json
import math
from decimal import Decimal
from typing import Any, TypeVar, cast

from llamafactory_sp.data.conversation import InvalidRow, Message, ToolCall, UnusableRow
from llamafactory_sp.data.reading.json_rows import WrittenNumber, parse_json
from llamafactory_sp.data.templates.thoughts import split_leading_thought

T = TypeVar("T")

_TEXT_PARTS = ("text", "input_text", "output_text")
_MEDIA_PARTS = ("image", "image_url", "input_image", "video", "video_url", "audio", "input_audio")
_PART_KEYS = ("type", "text", "annotations", "cache_control", "_meta")
_THOUGHT_PARTS = ("thinking", "reasoning")
_CALL_TAGS = (("<tool_call>", "</tool_call>"), ("<|tool_call_start|>", "<|tool_call_end|>"))


def is_missing(value: object) -> bool:
    # pandas writes an empty cell as NaN.
    return value is None or (isinstance(value, float) and math.isnan(value))


def as_text(value: object, what: str) -> str:
    if isinstance(value, str):
        return value
    if is_missing(value):
        return ""
    if isinstance(value, WrittenNumber):
        return value.text
    if isinstance(value, bool | int | float | Decimal):
        return str(value).lower()
    if isinstance(value, list) and all(
        isinstance(part, str) or (isinstance(part, dict) and "type" in part) for part in value
    ):
        return "".join(_part_text(part, what) for part in value)
    raise UnusableRow(f"{what} is {describe(value)}, not text")


def as_tool_reply(value: object) -> str:
    """Tools often answer in JSON, which some datasets store as it is."""
    try:
        if not isinstance(value, list) or (value and all(map(_is_bare_part, value))):
            return as_text(value, "a tool's reply")
    except UnusableRow:
        pass
    return json.dumps(value, ensure_ascii=False, default=str)


def as_structure(value: object, what: str) -> Any:
    """CSV files, and some JSON ones, hold lists and objects as JSON text."""
    if not isinstance(value, str):
        return None if is_missing(value) else value
    if not value.strip():
        return None
    row = parse_json(value)
    if row.problem:
        raise UnusableRow(f"{what} holds {row.problem}")
    return row.value


def as_tools(value: object) -> list[dict[str, Any]] | None:
    if not value:
        return None
    schemas = as_structure(value, "tools")
    if schemas is None:
        return None
    tools = []
    for schema in schemas if isinstance(schemas, list) else [schemas]:
        is_wrapped = isinstance(schema, dict) and schema.get("type") == "function" and "function" in schema
        tool = schema if is_wrapped else {"type": "function", "function": schema}
        if not isinstance(tool["function"], dict) or not isinstance(tool["function"].get("name"), str):
            raise UnusableRow("a tool's schema is not an object with a name")
        tools.append(_checked_json(tool))
    return tools


def as_openai_calls(value: object) -> tuple[tuple[ToolCall, ...], list[object]]:
    """The calls, and their ids."""
    written = as_structure(value, "tool_calls") or []
    calls = tuple(
        ToolCall(call.name, as_structure(call.arguments, f"the arguments of {call.name}") or {})
        for call in _calls(written)
    )
    return calls, [item.get("id") for item in (written if isinstance(written, list) else [written])]


def as_function_turn(value: object) -> Message:
    """A function_call turn: JSON, which may follow a thought, or stand in tags after some text."""
    if not isinstance(value, str):
        return Message("assistant", "", calls=_calls(value))
    opening, closing = next((tags for tags in _CALL_TAGS if tags[0] in value), _CALL_TAGS[0])
    (text, *tagged), separator = value.split(opening), cast(str | None, "")
    if tagged and not text.lstrip().startswith(("{", "[")):
        bodies, tails = zip(*(part.partition(closing)[::2] for part in tagged), strict=True)
        text += "".join(tail for tail in tails[:-1] if tail.strip()) + tails[-1]
    else:
        text, rest = split_leading_thought(value)
        bodies, separator = (rest,), None
    calls = tuple(call for body in bodies for call in _calls(as_structure(body, "a function call")))
    return Message("assistant", text, calls=calls, separator=separator)


def without_thought_parts(content: object, what: str) -> tuple[object, str]:
    """Typed parts may hold the thought, which is returned apart."""
    if not isinstance(content, list):
        return content, ""
    thoughts = [part for part in content if isinstance(part, dict) and part.get("type") in _THOUGHT_PARTS]
    texts = (as_text(part.get(part["type"], part.get("text")), what) for part in thoughts)
    return [part for part in content if part not in thoughts], "".join(texts)


def describe(value: object) -> str:
    names = {dict: "an object", list: "a list", str: "text", type(None): "null"}
    return names.get(type(value), "a number" if isinstance(value, int | float) else f"of type {type(value).__name__}")


def _is_bare_part(value: object) -> bool:
    """And not a record, such as a search result, whose other fields would be lost."""
    if not isinstance(value, dict):
        return False
    return value.get("type") in _MEDIA_PARTS or all(key in _PART_KEYS or value[key] is None for key in value)


def _calls(value: object) -> tuple[ToolCall, ...]:
    calls = []
    for item in value if isinstance(value, list) else [value]:
        call = (item.get("function") or item) if isinstance(item, dict) else None
        if not isinstance(call, dict) or not isinstance(call.get("name"), str) or "arguments" not in call:
            raise UnusableRow("a function call is not an object with a name and arguments")
        calls.append(ToolCall(call["name"], _checked_json(call["arguments"])))
    return tuple(calls)


def _checked_json(value: T) -> T:
    try:
        json.dumps(value)
    except (TypeError, ValueError, RecursionError) as error:
        raise UnusableRow(f"a tool or a call cannot be written as JSON: {error}") from None
    return value


def _part_text(part: str | dict[str, object], what: str) -> str:
    if isinstance(part, str):
        return part
    if part["type"] in _TEXT_PARTS and "text" in part:
        return as_text(part["text"], what)
    if part["type"] in _MEDIA_PARTS:
        raise InvalidRow(f"{what} has a part of type {part['type']}, which cannot be trained on there")
    raise UnusableRow(f"{what} has a part of type {part['type']!r} without text that we can read")
