"""What a row means, whatever its layout."""

from typing import Any, NamedTuple


class UnusableRow(Exception):
    """The row was read but cannot be trained on. It is skipped and reported."""


class InvalidRow(Exception):
    """The row cannot be read. That stops the run, unless `skip_invalid_samples` is set."""


class ToolCall(NamedTuple):
    name: str
    arguments: Any


class Answer(NamedTuple):
    text: str
    calls: tuple[ToolCall, ...] = ()
    separator: str = ""
    """What stands between the text and the calls."""


class Exchange(NamedTuple):
    prompts: tuple[str, ...]
    """A user's turn, or the replies to the previous answer's calls."""
    answer: Answer
    is_observation: bool = False


class Conversation(NamedTuple):
    exchanges: list[Exchange]
    system: str = ""
    tools: list[dict[str, Any]] | None = None
    """Schemas in the form {"type": "function", "function": ...}."""
