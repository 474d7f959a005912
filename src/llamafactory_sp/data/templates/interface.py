"""What every chat format offers."""

from collections.abc import Collection, Sequence
from datetime import date
from typing import NamedTuple, Protocol

from llamafactory_sp.data.conversation import Conversation, UnusableRow
from llamafactory_sp.data.templates.text_encoder import Ids


class Turn(NamedTuple):
    source: Ids
    target: Ids
    is_trained: bool = True
    may_train_source: bool = True
    header: int = 0
    """How many of the source's last tokens a cut must keep."""
    end_label: int | None = None
    """What the model should write to end the answer, if the template then stores another token."""


class Dialogue(NamedTuple):
    turns: list[Turn]
    trailer: Ids = []  # noqa: RUF012 (never changed)
    """Markup after the last answer's end token. It is never labelled."""
    deferred_eos: int | None = None
    """For formats that write no end token: it is predicted in place of the next prompt, and appended at the end."""
    notes: Collection[str] = ()
    """For the report: what became of text that is not trained as written."""

    @property
    def length(self) -> int:
        ending = len(self.trailer) + (self.deferred_eos is not None)
        return sum(len(turn.source) + len(turn.target) for turn in self.turns) + ending


class ChatFormat(Protocol):
    @property
    def stop_tokens(self) -> Sequence[str]:
        """The tokens at which the trained model must stop generating."""
        ...

    @property
    def forgets_thoughts_at(self) -> Collection[str]:
        """The roles after whose messages a prompt at inference lacks earlier thoughts."""
        ...

    def prints_date(self, conversation: Conversation) -> bool: ...

    def encode(self, conversations: Sequence[Conversation], day: date) -> list[Dialogue | UnusableRow]: ...
