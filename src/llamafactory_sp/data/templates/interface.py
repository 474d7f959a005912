"""What every chat format offers."""

from collections.abc import Sequence
from typing import NamedTuple, Protocol

from llamafactory_sp.data.conversation import Conversation, UnusableRow


class Turn(NamedTuple):
    source: list[int]
    target: list[int]


class Dialogue(NamedTuple):
    turns: list[Turn]
    trailer: Sequence[int] = ()
    """Markup after the last answer's end token. It is never labelled."""
    has_lost_thoughts: bool = False


class ChatFormat(Protocol):
    @property
    def stop_tokens(self) -> Sequence[str]:
        """The tokens at which the trained model must stop generating."""
        ...

    def encode(self, conversations: Sequence[Conversation]) -> list[Dialogue | UnusableRow]: ...
