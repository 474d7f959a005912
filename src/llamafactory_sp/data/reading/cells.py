"""Reading one cell of a row: as text, or as embedded JSON."""

import json
import math
import re
from collections.abc import Iterator
from contextlib import suppress
from decimal import Decimal
from typing import Any, TypeVar

from llamafactory_sp.data.conversations.conversation import InvalidRow, UnusableRow
from llamafactory_sp.data.reading.json_rows import WrittenNumber, parse_json

T = TypeVar("T")

_TEXT_PARTS = ("text", "input_text", "output_text")
_MEDIA_PARTS = ("image", "image_url", "input_image", "video", "video_url", "audio", "input_audio")
_PART_KEYS = ("type", "text", "annotations", "cache_control", "_meta")
_THOUGHT_PARTS = ("thinking", "reasoning")
_SETTING = re.compile(r"[A-Za-z_]*")


def is_missing(value: object) -> bool:
    # pandas writes an empty cell as NaN.
    return value is None or (isinstance(value, float) and math.isnan(value))


def is_empty(value: object) -> bool:
    return is_missing(value) or value in ("", [], {})


def as_text(value: object, what: str) -> str:
    """Read a string, a number or a list of typed parts as text. `what` names the cell in an error."""
    if isinstance(value, str):
        return value
    if is_missing(value):
        return ""
    if isinstance(value, WrittenNumber):
        return value.text
    if isinstance(value, bool | int | float | Decimal):
        return str(value).lower()
    if isinstance(value, list) and all(map(_is_part, value)):
        return "".join(_part_text(part, what) for part in value)
    raise UnusableRow(f"{what} is {describe(value)}, not text")


def as_tool_reply(value: object) -> str:
    """Read a tool's reply as text. Tools often answer in JSON, which some datasets store as lists and objects."""
    is_json_list = isinstance(value, list) and not (value and all(map(_is_bare_part, value)))
    if not is_json_list:
        with suppress(UnusableRow):
            return as_text(value, "a tool's reply")
    return json.dumps(value, ensure_ascii=False, default=str)


def as_structure(value: object, what: str) -> Any:
    """Read a cell as a list or an object. CSV files, and some JSON ones, hold those as JSON text."""
    if not isinstance(value, str):
        return None if is_missing(value) else value
    if not value.strip():
        return None
    row = parse_json(value)
    if row.problem:
        raise UnusableRow(f"{what} holds {row.problem}")
    return row.value


def parsed_if_json(value: object) -> Any:
    """Return the list or object that a text spells as JSON. Any other value comes back as it is."""
    if isinstance(value, str) and value.startswith(("[", "{")):
        row = parse_json(value)
        return value if row.problem else row.value
    return value


def without_thought_parts(content: object, what: str) -> tuple[object, str]:
    """Return the content without its typed parts that hold a thought, and the text of that thought."""
    if not isinstance(content, list):
        return content, ""
    thoughts = [part for part in content if isinstance(part, dict) and part.get("type") in _THOUGHT_PARTS]
    texts = (as_text(part.get(part["type"], part.get("text")), what) for part in thoughts)
    return [part for part in content if part not in thoughts], "\n\n".join(filter(None, texts))


def texts_in(value: object) -> Iterator[str]:
    """Yield the texts of a cell, however deep they lie. A lone word, such as "on" or "high", is a setting."""
    if isinstance(value, dict):
        value = list(value.values())
    if isinstance(value, list):
        for item in value:
            yield from texts_in(item)
    elif isinstance(value, str) and not _SETTING.fullmatch(value.strip()):
        yield value.strip()


def describe(value: object) -> str:
    """Name the type of a value in JSON's words, for an error."""
    names = {dict: "an object", list: "a list", str: "text", type(None): "null"}
    if type(value) in names:
        return names[type(value)]
    if isinstance(value, int | float):
        return "a number"
    return f"of type {type(value).__name__}"


def _is_part(value: object) -> bool:
    return isinstance(value, str) or (isinstance(value, dict) and "type" in value)


def _is_bare_part(value: object) -> bool:
    """Return whether this is only a typed part, and not a record whose other fields would be lost as text."""
    if not isinstance(value, dict):
        return False
    return value.get("type") in _MEDIA_PARTS or all(key in _PART_KEYS or value[key] is None for key in value)


def checked_json(value: T) -> T:
    """Return the value unchanged, or skip the row if it cannot be written as JSON."""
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
    if part["type"] == "refusal":
        return as_text(part.get("refusal"), what)
    if part["type"] in _MEDIA_PARTS:
        raise InvalidRow(f"{what} has a part of type {part['type']}, which cannot be trained on there")
    raise UnusableRow(f"{what} has a part of type {part['type']!r} without text that we can read")
