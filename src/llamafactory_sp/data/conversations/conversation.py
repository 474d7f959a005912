"""What a row means, whatever its layout."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, Literal, NamedTuple

MARKS = {"image": "\udbfc", "video": "\udbfd"}
"""These stand for media until a template has done its work. Lone surrogates cannot occur in text that we accept."""


class UnusableRow(Exception):
    """The row was read but cannot be trained on. It is skipped and reported."""


class InvalidRow(Exception):
    """The row cannot be read. That stops the run, unless `skip_invalid_samples` is set."""


class ToolCall(NamedTuple):
    name: str
    arguments: object
    is_broken: bool = False
    """Whether the arguments are no valid JSON. They are then the text as it was written, and are never trained."""

    def to_json(self) -> dict[str, object]:
        return {"name": self.name, "arguments": self.arguments}


class Message(NamedTuple):
    role: Literal["system", "user", "tool", "assistant"]
    text: str
    thought: str = ""
    """A thought that came in a field of its own. An inline one stays in the text."""
    calls: tuple[ToolCall, ...] = ()
    separator: str | None = ""
    """What stands between the text and the calls. None if the calls were bare JSON after a thought."""
    replies_to: int | None = None
    """For a tool's reply: its call's place among all calls of the conversation, if an id tells."""
    is_trained: bool = True
    is_masked_history: bool = False
    """Whether it is unlabelled only because a later answer is trained, and not by a flag of its own."""


class Exchange(NamedTuple):
    """An answer, and the messages that it answers."""

    prompts: list[Message]
    """Whatever came since the last answer, which may be nothing."""
    answer: Message


class Markup(NamedTuple):
    """The text for one image or video."""

    token: str
    """What the model's own chat template writes for it."""
    expanded: str
    """What the model's processor makes of that token."""
    framed: str
    """The same, with whatever that template writes round it."""


class Conversation(NamedTuple):
    messages: list[Message]
    """The last message is always an answer."""
    system: str = ""
    tools: list[dict[str, Any]] | None = None
    """Schemas in the form {"type": "function", "function": ...}."""
    written_tools: str = ""
    """The same as JSON, in the form in which the row has them."""
    markups: Sequence[Markup] = ()
    """The markup for each of the MARKS in its texts, in order."""
    thinks: bool = False
    """Whether it has a thought, or the other side of its pair has."""
    template_kwargs: Mapping[str, Any] | None = None
    """The row's `chat_template_kwargs`: variables of the chat template that apply to this row only."""

    def texts(self) -> Iterator[str]:
        yield self.system
        for message in self.messages:
            yield from (message.thought, message.text)

    def with_texts(self, change: Callable[[str], str]) -> "Conversation":
        system = change(self.system)
        messages = [
            message._replace(thought=change(message.thought), text=change(message.text)) for message in self.messages
        ]
        return self._replace(system=system, messages=messages)

    def trained_from(self, first: int) -> "Conversation":
        """Return the conversation with all messages before the index `first` unlabelled."""
        history = [
            message._replace(is_trained=False, is_masked_history=message.is_trained)
            for message in self.messages[:first]
        ]
        return self._replace(messages=history + self.messages[first:])


def exchanges(messages: Iterable[Message]) -> Iterator[Exchange]:
    prompts: list[Message] = []
    for message in messages:
        if message.role == "assistant":
            yield Exchange(prompts, message)
            prompts = []
        else:
            prompts.append(message)


def with_users_joined(messages: Iterable[Message], glue: str = "\n") -> list[Message]:
    """Join each run of user messages into one."""
    joined: list[Message] = []
    for message in messages:
        if message.role == "user" and joined and joined[-1].role == "user":
            earlier = joined.pop()
            is_trained = earlier.is_trained and message.is_trained
            message = Message("user", earlier.text + glue + message.text, is_trained=is_trained)
        joined.append(message)
    return joined


class Pair(NamedTuple):
    chosen: Conversation
    rejected: Conversation

    @classmethod
    def of(cls, chosen: Conversation, rejected: Conversation) -> "Pair":
        """Pair two conversations. Their common start is the prompt, and the answers after it are trained."""
        num_shared = 0
        for of_chosen, of_rejected in zip(chosen.messages[:-1], rejected.messages[:-1], strict=False):
            if of_chosen != of_rejected:
                break
            num_shared += 1
        thinks = chosen.thinks or rejected.thinks
        return cls(
            chosen.trained_from(num_shared)._replace(thinks=thinks),
            rejected.trained_from(num_shared)._replace(thinks=thinks),
        )
