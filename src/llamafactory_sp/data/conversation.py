"""What a row means, whatever its layout."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

MARKS = {"image": "\udbfc", "video": "\udbfd"}
"""These stand for media until a template has done its work. Lone surrogates cannot occur in text that we accept."""


class UnusableRow(Exception):
    """The row was read but cannot be trained on. It is skipped and reported."""


class InvalidRow(Exception):
    """The row cannot be read. That stops the run, unless `skip_invalid_samples` is set."""


class ToolCall(NamedTuple):
    name: str
    arguments: object

    def to_json(self) -> dict[str, object]:
        return {"name": self.name, "arguments": self.arguments}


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


class Markup(NamedTuple):
    """The text for one image or video."""

    token: str
    """What the model's own chat template writes for it."""
    expanded: str
    """What the model's processor makes of that token."""
    framed: str
    """The same, with whatever that template writes round it."""


class Conversation(NamedTuple):
    exchanges: list[Exchange]
    system: str = ""
    tools: list[dict[str, Any]] | None = None
    """Schemas in the form {"type": "function", "function": ...}."""
    markups: Sequence[Markup] = ()
    """One for each of the MARKS in its texts."""

    def texts(self) -> Iterator[str]:
        yield self.system
        for prompts, answer, _ in self.exchanges:
            yield from (*prompts, answer.text)

    def with_texts(self, change: Callable[[str], str]) -> "Conversation":
        exchanges = [
            Exchange(tuple(map(change, prompts)), answer._replace(text=change(answer.text)), is_observation)
            for prompts, answer, is_observation in self.exchanges
        ]
        return self._replace(system=change(self.system), exchanges=exchanges)


class Pair(NamedTuple):
    """Two conversations that differ in their last answer."""

    chosen: Conversation
    rejected: Conversation
