"""Gemini's `contents`, whose turns hold `parts`. Its REST API spells keys in camel case, and its clients do not."""

import re
from collections.abc import Mapping
from typing import Any

from llamafactory_sp.data.conversations.conversation import UnusableRow
from llamafactory_sp.data.reading.cells import parsed_if_json
from llamafactory_sp.data.reading.flags import refuse_flagged_parts
from llamafactory_sp.data.reading.formats.turn import Fields, Turn, call, data_url, text_part

SYSTEM_KEYS = ("systemInstruction", "system_instruction")


def is_request(row: Mapping[str, Any]) -> bool:
    contents = parsed_if_json(row.get("contents"))
    return isinstance(contents, list) and any(isinstance(turn, dict) and is_message(turn) for turn in contents)


def request_messages(request: Mapping[str, Any]) -> list[object]:
    contents = parsed_if_json(request["contents"])
    turns = contents if isinstance(contents, list) else [contents]
    messages = [{"role": "user", "content": turn} if isinstance(turn, str) else turn for turn in turns]
    system = parsed_if_json(next(filter(None, map(request.get, SYSTEM_KEYS)), None))
    if not system:
        return messages
    # The API ignores the role that the system text is given.
    parts = system.get("parts", system) if isinstance(system, dict) else system
    return [{"role": "system", "parts": parts}, *messages]


def is_message(message: Fields) -> bool:
    return message.get("parts") is not None and not message.get("content")


def read_message(message: Fields) -> list[Fields]:
    parts = message["parts"] if isinstance(message["parts"], list) else [message["parts"]]
    refuse_flagged_parts(parts, "a message")
    turn = Turn(message.get("role") or "user", message, ("parts", "content"))
    for part in parts:
        if isinstance(part, dict):
            _add(turn, _in_snake_case(part))
        else:
            turn.add_part(part)
    return turn.messages


def _add(turn: Turn, part: Fields) -> None:
    match part:
        case {"function_call": dict(called)}:
            turn.add_call(call(called.get("id"), called.get("name"), called.get("args")))
        case {"function_response": dict(replied)}:
            turn.add_reply(_reply_content(replied), replied.get("id"), replied.get("name"))
        case {"text": text, "thought": True}:
            turn.add_part({"type": "thinking", "thinking": text})
        case {"text": text}:
            turn.add_part(text_part(text))
        case {"inline_data": dict(media)} | {"file_data": dict(media)}:
            turn.add_part(_media_part(_in_snake_case(media)))
        case _ if part.keys() - {"thought", "thought_signature"}:
            raise UnusableRow(f"a part holds {', '.join(part)}, which is neither text, media, a call nor a reply")


def _reply_content(replied: Fields) -> object:
    if replied.get("parts"):
        raise UnusableRow("a function's response holds media parts; put them in the turn, after that response")
    return replied.get("response")


def _media_part(media: Fields) -> Fields:
    media_type = str(media.get("mime_type", "image"))
    data = media.get("data")
    if isinstance(data, str):
        # Google's Python client saves bytes in the alphabet for URLs.
        data = data_url(media_type, data.replace("-", "+").replace("_", "/"))
    return {"type": media_type.partition("/")[0], "url": data or media.get("file_uri")}


def _in_snake_case(fields: Fields) -> Fields:
    """Rename the keys, and drop the nulls that Google's clients save for each field that is not set."""
    return {re.sub("(?=[A-Z])", "_", str(key)).lower(): value for key, value in fields.items() if value is not None}
