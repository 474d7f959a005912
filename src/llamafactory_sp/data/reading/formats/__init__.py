"""The formats in which agents' conversations are saved, each with one reader that translates it into OpenAI's messages.

There is one way from OpenAI's messages to tokens, so a conversation gives the same tokens in every format.
"""

from collections.abc import Mapping
from typing import Any

from llamafactory_sp.data.reading.cells import parsed_if_json
from llamafactory_sp.data.reading.formats import anthropic, gemini, gemma, logs, preferences, responses
from llamafactory_sp.data.reading.formats.thought_fields import with_usual_thought
from llamafactory_sp.data.reading.formats.turn import Fields

ROW_KEYS = frozenset({"request", "response", "choices", "contents", "input"})
"""A row in one of these formats has at least one of these keys."""
_READ_KEYS = ROW_KEYS | {"output", "instructions", *gemini.SYSTEM_KEYS}
_API_SETTINGS = frozenset({"text", "reasoning", "thinking"})
"""In a request these are objects with settings, and not the columns of the same names."""


def as_openai_row(row: Mapping[str, Any], messages_key: str) -> Mapping[str, Any]:
    """Return the row with its conversation under `messages_key`, if it is a log line or an API's request."""
    if row.get("instruction"):  # Alpaca's, which has an `input` too
        return row
    if logs.is_log(row):
        columns = logs.read_log(row)
    elif row.get("messages") or row.get("conversations"):
        return row
    elif preferences.is_pair(row):
        columns = preferences.read_pair(row)
    elif gemini.is_request(row):
        columns = {"messages": gemini.request_messages(row)}
    elif responses.is_exchange(row):
        columns = {"messages": responses.request_messages(row) + responses.output_items(row)}
    else:
        return row
    columns[messages_key] = columns.pop("messages")
    settings = {key for key in _API_SETTINGS if isinstance(parsed_if_json(row.get(key)), dict)}
    return {key: cell for key, cell in row.items() if key not in _READ_KEYS and key not in settings} | columns


def as_openai_messages(written: list[Fields]) -> list[Fields]:
    """Translate each message by its own shape, as logs and converted datasets mix the formats."""
    if all(map(_is_plain, written)):
        return written
    messages = []
    for message in map(with_usual_thought, responses.read_items(written)):
        if _is_exit(message):
            continue
        if gemini.is_message(message):
            messages += gemini.read_message(message)
        elif anthropic.is_message(message):
            messages += anthropic.read_message(message)
        elif gemma.is_message(message):
            messages += gemma.read_message(message)
        else:
            messages.append(_with_refusal_as_text(message))
    return messages


def _is_plain(message: Fields) -> bool:
    """Return whether a message is only a role and a text. Most are, and should not pay for the other formats."""
    return len(message) == 2 and isinstance(message.get("content", message.get("value")), str) and not _is_exit(message)


def _is_exit(message: Fields) -> bool:
    """Return whether this is mini-swe-agent's last record of how the run went, which no model saw."""
    return message.get("role") == "exit"


def _with_refusal_as_text(message: Fields) -> Fields:
    if message.get("refusal") and not message.get("content"):
        return message | {"content": message["refusal"], "refusal": None}
    return message
