"""Building OpenAI's messages from a vendor's turn, which may hold text, calls and their replies side by side."""

from typing import Any

from llamafactory_sp.data.reading.flags import FLAG_KEYS

Fields = dict[str, Any]
"""A message, or a part of one, as JSON holds it."""


class Turn:
    """Collects the pieces of one written message. Each reply becomes a message of its own, in its place."""

    def __init__(self, role: object, written: Fields, read_keys: tuple[str, ...]) -> None:
        """The reader handles `read_keys`. Flags go to every message, and the other keys to the first."""
        self.messages: list[Fields] = []
        self._role = role
        self._flags = {key: value for key, value in written.items() if key in FLAG_KEYS}
        self._others = {key: value for key, value in written.items() if key not in ("role", *read_keys)}
        self._open: Fields | None = None

    def add_part(self, part: object) -> None:
        self._message()["content"].append(part)

    def add_call(self, call: object) -> None:
        self._message().setdefault("tool_calls", []).append(call)

    def add_reply(self, content: object, call_id: object = None, name: object = None) -> None:
        self.messages.append(reply(content, call_id, name) | self._flags)
        self._open = None

    def _message(self) -> Fields:
        if self._open is None:
            self._open = {"role": self._role, **self._flags, **self._others, "content": []}
            self._others = {}
            self.messages.append(self._open)
        return self._open


def call(call_id: object, name: object, arguments: object) -> Fields:
    return {"id": call_id, "type": "function", "function": {"name": name, "arguments": arguments}}


def reply(content: object, call_id: object, name: object = None) -> Fields:
    return {"role": "tool", "content": content, "tool_call_id": call_id, "name": name}


def text_part(text: object) -> Fields:
    return {"type": "text", "text": text}


def data_url(media_type: object, base64: object) -> str:
    return f"data:{media_type};base64,{base64}"
