"""Turning a list of messages, in sharegpt's or OpenAI's words, into a conversation."""

from collections import Counter
from typing import NamedTuple

from llamafactory_sp.data.conversation import Answer, Exchange, UnusableRow
from llamafactory_sp.data.reading.catalog import DatasetEntry
from llamafactory_sp.data.reading.cells import as_function_turn, as_openai_calls, as_text, as_tool_reply, describe

_SHAREGPT_ROLES: dict[str, tuple[str, ...]] = {
    "user": ("human",),
    "assistant": ("gpt",),
    "observation": ("observation",),
    "function": ("function_call",),
    "system": ("system",),
}
_OPENAI_ROLES: dict[str, tuple[str, ...]] = _SHAREGPT_ROLES | {
    "user": ("user", "human"),
    "assistant": ("assistant", "gpt"),
    "observation": ("tool", "observation"),
    "system": ("system", "developer"),
}
_UNUSED_KEYS = ("reasoning_content", "weight")


class _Dialect(NamedTuple):
    role_key: str
    content_key: str
    roles: dict[str, str]
    """From a role as written, in lower case, to our name for it."""
    joins_turns: bool


class MessageReader:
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

    def read(self, messages: object, notes: Counter[str]) -> tuple[list[Exchange], str | None]:
        """The exchanges, and the system text if the first message is one."""
        if not isinstance(messages, list) or not all(isinstance(message, dict) for message in messages):
            raise UnusableRow(f"the conversation is {describe(messages)}, but must be a list of message objects")
        if not messages:
            raise UnusableRow("the conversation is empty")
        dialect = self._dialect_of(messages[0])
        for key in _UNUSED_KEYS:
            if any(message.get(key) not in (None, "", 1) for message in messages):
                notes[f"have messages with a `{key}`, which is not used"] += 1

        system, exchanges = None, []
        prompts: list[str] = []
        prompt_role = ""
        for number, message in enumerate(messages, 1):
            role, content, what = _role(message, dialect, number), message.get(dialect.content_key), f"turn {number}"
            if role == "system" and number == 1:
                system = as_text(content, what)
            elif role in ("user", "observation") and (not prompts or (dialect.joins_turns and role == prompt_role)):
                if content is None and role == "user":
                    raise UnusableRow(f"{what} has no {dialect.content_key}")
                prompts.append(as_text(content, what) if role == "user" else as_tool_reply(content))
                prompt_role = role
            elif role in ("assistant", "function") and prompts:
                is_observation = prompt_role == "observation"
                joined = tuple(prompts) if is_observation else ("\n".join(prompts),)
                exchanges.append(Exchange(joined, _answer(message, role, content, what), is_observation))
                prompts = []
            else:
                expected = "an answer" if prompts else "a user turn or a tool's reply"
                raise UnusableRow(f"{what} is from {message[dialect.role_key]}, where {expected} must come")
        if prompts or not exchanges:
            raise UnusableRow("the conversation does not end with an answer")
        return exchanges, system

    def as_answer(self, content: object, first_message: object) -> dict[str, object]:
        """From a message, a list of one, or bare content, which gets the dialect of `first_message`."""
        match content:
            case [dict(message)] if "type" not in message:
                return message
            case dict(message):
                return message
        dialect = self._dialect_of(first_message if isinstance(first_message, dict) else {})
        role = next(written for written, role in dialect.roles.items() if role == "assistant")
        return {dialect.role_key: role, dialect.content_key: content}

    def _dialect_of(self, message: dict[str, object]) -> _Dialect:
        return next((dialect for dialect in self._dialects if dialect.role_key in message), self._dialects[-1])


def _dialect(entry: DatasetEntry, role_key: str, content_key: str, defaults: dict[str, tuple[str, ...]]) -> _Dialect:
    roles = {written: role for role, names in defaults.items() for written in names}
    roles |= {written.lower(): role for role in defaults if (written := entry.tags.get(f"{role}_tag"))}
    return _Dialect(
        entry.tags.get("role_tag") or role_key, entry.tags.get("content_tag") or content_key, roles, role_key == "role"
    )


def _role(message: dict[str, object], dialect: _Dialect, number: int) -> str:
    written = message.get(dialect.role_key)
    if written is None:
        raise UnusableRow(
            f"turn {number} has no `{dialect.role_key}`, only {', '.join(map(str, message))}; "
            "check `tags` in dataset_info.json"
        )
    role = dialect.roles.get(str(written).strip().lower())
    if role is None:
        raise UnusableRow(f"turn {number} has the role {written!r}, which is none of {', '.join(dialect.roles)}")
    return role


def _answer(message: dict[str, object], role: str, content: object, what: str) -> Answer:
    if calls := as_openai_calls(message.get("tool_calls") or message.get("function_call")):
        text = as_text(content, what)
        return Answer(text, calls, separator="\n" if text and not text.endswith("\n") else "")
    if content is None:
        raise UnusableRow(f"{what} is an answer with neither text nor a call")
    return as_function_turn(content) if role == "function" else Answer(as_text(content, what))
