"""Turning a list of messages, in sharegpt's or OpenAI's words, into ours."""

from collections.abc import Mapping, Sequence
from itertools import chain, groupby
from typing import NamedTuple

from llamafactory_sp.data.conversations.conversation import Message, UnusableRow
from llamafactory_sp.data.conversations.thoughts import split_leading_thought
from llamafactory_sp.data.reading import cells
from llamafactory_sp.data.reading.calls import as_function_turn, as_openai_calls
from llamafactory_sp.data.reading.catalog import DatasetEntry
from llamafactory_sp.data.reading.flags import FLAG_KEYS, is_trained, refuse_flagged_parts
from llamafactory_sp.data.reading.formats import as_openai_messages, responses

_SHAREGPT_ROLES: dict[str, tuple[str, ...]] = {
    "user": ("human",),
    "assistant": ("gpt",),
    "observation": ("observation",),
    "function": ("function_call",),
    "system": ("system",),
}
_OPENAI_ROLES: dict[str, tuple[str, ...]] = _SHAREGPT_ROLES | {
    "user": ("user", "human"),
    "assistant": ("assistant", "gpt", "model"),
    "observation": ("tool", "observation", "ipython"),
    "system": ("system", "developer"),
}
_THOUGHT_KEYS = ("reasoning_content", "thinking", "reasoning")
_BOOKKEEPING_KEYS = {
    *("type", "id", "index", "status", "phase", "timestamp", "model", "usage", "stop_reason", "stop_sequence"),
    *("annotations", "cache_control", "extra", "provider_specific_fields"),
}
"""APIs and agent frameworks save these beside a message, and no model sees them."""
_COMMON_KEYS = _BOOKKEEPING_KEYS | FLAG_KEYS
_OTHER_KEYS = {
    "system": _COMMON_KEYS,
    "user": _COMMON_KEYS,
    "tool": _COMMON_KEYS | {"tool_call_id", "name"},
    "assistant": _COMMON_KEYS | {"tool_calls", "function_call", *_THOUGHT_KEYS},
}


class _Dialect(NamedTuple):
    """The keys and the role names with which a dataset writes its messages."""

    role_key: str
    content_key: str
    roles: dict[str, str]
    """Our name for each role as it is written, in lower case."""


class _Calls:
    """Tells which call a reply belongs to, by its place among all calls of the conversation."""

    def __init__(self) -> None:
        self._ids: list[object] = []
        self.waiting: dict[int, str] = {}
        """The names of the latest calls that have no reply yet."""

    def add(self, answer: Message, ids: list[object], *, follows_answer: bool) -> None:
        names = {place: call.name for place, call in enumerate(answer.calls, len(self._ids))}
        if follows_answer:
            self.waiting |= names
        else:
            self.waiting = names
        self._ids += ids or [None] * len(answer.calls)

    def answered_by(self, reply: Mapping[str, object]) -> int | None:
        """Return the place of the call that the reply answers, which then waits no longer."""
        place = self._find(reply.get("tool_call_id"), reply.get("name"))
        if place is not None:
            self.waiting.pop(place, None)
        return place

    def _find(self, call_id: object, name: object) -> int | None:
        if call_id is not None:
            # Waiting calls come first, as some datasets number the calls of each answer anew, or give all one id.
            for place in chain(self.waiting, reversed(range(len(self._ids)))):
                if self._ids[place] == call_id:
                    return place
        for place, waiting_name in self.waiting.items():
            if waiting_name == name:
                return place
        return None


class MessageReader:
    """Reads the messages of one dataset, in the dialect that its entry declares or else in either."""

    def __init__(self, entry: DatasetEntry) -> None:
        tags = entry.tags
        dialects = {
            "sharegpt": _dialect(entry, "from", "value", _SHAREGPT_ROLES if entry.formatting else _OPENAI_ROLES),
            "openai": _dialect(entry, "role", "content", _OPENAI_ROLES),
        }
        if entry.formatting is None:
            self._dialects = list(dialects.values())
        elif entry.formatting == "openai" or tags.get("role_tag") == "role":
            self._dialects = [dialects["openai"]]
        else:
            self._dialects = [dialects["sharegpt"]]
        last = self._dialects[-1]
        self.takes_agent_formats = (last.role_key, last.content_key) == ("role", "content")
        """Those formats are translated into OpenAI's messages, so the entry must be able to read these."""

    def translated(self, written: list[dict[str, object]]) -> list[dict[str, object]]:
        """Put the messages of other vendors into OpenAI's words."""
        messages = as_openai_messages(written) if self.takes_agent_formats else written
        if not messages:
            raise UnusableRow("the conversation is empty")
        return messages

    def read(self, written: Sequence[dict[str, object]], notes: set[str]) -> list[Message]:
        """Return one message for each that is written, in that order. Unused keys are added to `notes`."""
        messages: list[Message] = []
        calls = _Calls()
        for number, fields in enumerate(written, 1):
            dialect = self._dialect_of(fields)
            role = _role(fields, dialect, number, awaits_reply=bool(calls.waiting))
            content = fields.get(dialect.content_key)
            # Most messages are only a role and a text, and the tokenizer should not wait for the checks below.
            if len(fields) == 2 and isinstance(content, str) and role in ("user", "assistant") and not calls.waiting:
                messages.append(Message("user" if role == "user" else "assistant", content))
                continue

            what = f"turn {number}"
            if role in ("assistant", "function"):
                refuse_flagged_parts(content, what)
                message, ids = _answer(fields, role, content, what)
                calls.add(message, ids, follows_answer=bool(messages) and messages[-1].role == "assistant")
            elif role == "observation":
                message = Message("tool", cells.as_tool_reply(content), replies_to=calls.answered_by(fields))
            elif role == "system":
                message = Message("system", cells.as_text(content, what))
            elif content is None:
                raise UnusableRow(f"{what} has no {dialect.content_key}")
            else:
                message = Message("user", cells.as_text(content, what))

            other_keys = fields.keys() - {dialect.role_key, dialect.content_key}
            if other_keys:
                message = message._replace(is_trained=is_trained(fields, what))
                for key in other_keys - _OTHER_KEYS[message.role]:
                    if not cells.is_empty(fields[key]):
                        notes.add(f"have messages with a `{key}`, which is not used")
            messages.append(message)
        return messages

    def as_messages(self, content: object, role: str) -> list[object]:
        """Return a list of messages, given one, a single message, or the bare content of a message in that role."""
        if isinstance(content, dict):
            return [content]
        if isinstance(content, list) and self.are_messages(content):
            return content
        return [self.written(role, content)]

    def written(self, role: str, content: object) -> dict[str, object]:
        """Return a message in the dataset's own words."""
        dialect = self._dialects[-1]
        name = next(name for name, ours in dialect.roles.items() if ours == role)
        return {dialect.role_key: name, dialect.content_key: content}

    def are_messages(self, value: object) -> bool:
        """Return whether the value is a list of messages, and not the typed parts of one."""
        first = value[0] if isinstance(value, list) and value else None
        if not isinstance(first, dict):
            return False
        return self._dialect_of(first).role_key in first or (self.takes_agent_formats and responses.is_item(first))

    def is_answer(self, message: object) -> bool:
        if isinstance(message, dict) and self.takes_agent_formats and responses.is_item(message):
            return responses.is_from_model(message)
        return self.role_of(message) in ("assistant", "function")

    def role_of(self, message: object) -> str | None:
        if not isinstance(message, dict):
            return None
        dialect = self._dialect_of(message)
        return dialect.roles.get(str(message.get(dialect.role_key)).strip().lower())

    def content_of(self, message: Mapping[str, object]) -> object:
        return message.get(self._dialect_of(message).content_key)

    def _dialect_of(self, message: Mapping[str, object]) -> _Dialect:
        for dialect in self._dialects:
            if dialect.role_key in message:
                return dialect
        return self._dialects[-1]


def checked_messages(written: object) -> list[dict[str, object]]:
    if not isinstance(written, list) or not all(isinstance(message, dict) for message in written):
        raise UnusableRow(f"the conversation is {cells.describe(written)}, but must be a list of message objects")
    return written


def training_order(messages: Sequence[Message], notes: set[str]) -> list[int]:
    """Return the places of the messages up to the last answer, with each run of replies in the order of its calls."""
    last_answer = len(messages) - 1
    while last_answer > 0 and messages[last_answer].role != "assistant":
        last_answer -= 1
    if last_answer == 0:
        if messages[0].role == "assistant":
            raise UnusableRow("turn 1 is from assistant, and no other answer follows")
        raise UnusableRow("the conversation does not end with an answer")
    if last_answer + 1 < len(messages):
        notes.add("go on after their last answer, and that part is left out")
    order: list[int] = []
    for _, run in groupby(range(last_answer + 1), key=lambda place: messages[place].replies_to is None):
        order += sorted(run, key=lambda place: messages[place].replies_to or 0)
    return order


def _dialect(entry: DatasetEntry, role_key: str, content_key: str, defaults: dict[str, tuple[str, ...]]) -> _Dialect:
    roles = {written: role for role, names in defaults.items() for written in names}
    for role in defaults:
        declared = entry.tags.get(f"{role}_tag")
        if declared:
            roles[declared.lower()] = role
    return _Dialect(entry.tags.get("role_tag") or role_key, entry.tags.get("content_tag") or content_key, roles)


def _role(message: dict[str, object], dialect: _Dialect, number: int, *, awaits_reply: bool) -> str:
    written = message.get(dialect.role_key)
    if written is None:
        present = ", ".join(str(key) for key, value in message.items() if value is not None)
        raise UnusableRow(
            f"turn {number} has no `{dialect.role_key}`, only {present}; check `tags` in dataset_info.json"
        )
    name = str(written).strip().lower()
    role = dialect.roles.get(name)
    if role is None and name == "function" and awaits_reply:
        return "observation"  # OpenAI's older word for a reply is other people's word for a call
    if role is None:
        raise UnusableRow(f"turn {number} has the role {written!r}, which is none of {', '.join(dialect.roles)}")
    return role


def _answer(fields: Mapping[str, object], role: str, content: object, what: str) -> tuple[Message, list[object]]:
    """Read an answer, and return it with the ids of its calls."""
    thought = ""
    if role == "assistant":
        content, thought = cells.without_thought_parts(content, what)
    if thought or not fields.keys().isdisjoint(_THOUGHT_KEYS):
        in_fields = [cells.as_text(fields.get(key), f"the thought of {what}") for key in _THOUGHT_KEYS]
        thoughts = [text.strip("\n") for text in (thought, *in_fields) if text.strip()]
        thought = "\n".join(dict.fromkeys(thoughts))  # servers return one thought under several keys

    calls, ids = as_openai_calls(fields.get("tool_calls") or fields.get("function_call") or None)
    if calls:
        text = cells.as_text(content, what)
        message = Message("assistant", text, calls=calls, separator="" if text.endswith("\n") else "\n")
    elif content is None and not thought:
        raise UnusableRow(f"{what} is an answer with neither text nor a call")
    elif role == "function":
        message = as_function_turn(content)
    else:
        message = Message("assistant", cells.as_text(content, what))

    if thought:
        inline_thought, _ = split_leading_thought(message.text)
        if thought.strip() not in inline_thought:
            message = message._replace(thought=thought)
    return message, ids
