"""What every chat format offers."""

import re
from collections.abc import Collection, Iterable, Sequence
from datetime import date
from typing import NamedTuple, Protocol

from llamafactory_sp.data.conversations.conversation import Conversation, UnusableRow
from llamafactory_sp.data.conversations.thoughts import THINK
from llamafactory_sp.data.templates.text_encoder import Ids

HERMES_REPLY_TAGS = ("<tool_response>", "</tool_response>")
_TAG = r"<[^<>\s]+>|\[/?[A-Z_]+\]"


class Turn(NamedTuple):
    """The tokens of one exchange: `source` is the prompt with the answer's header, and `target` is the answer."""

    source: Ids
    target: Ids
    is_trained: bool = True
    may_train_source: bool = True
    header: int = 0
    """How many of the source's last tokens may differ with the answer, as where only a thought is opened in them."""
    end_label: int | None = None
    """What the model should write to end the answer, if the template then stores another token."""
    is_finished: bool = True
    """False once a cut has taken some of the answer. The model must not learn to stop there."""
    is_masked_history: bool = False
    """Whether the answer is unlabelled only because a later one is trained, and not by a flag of its own."""


class Dialogue(NamedTuple):
    """A tokenised conversation, before it is cut and labelled."""

    turns: list[Turn]
    trailer: Ids = []  # noqa: RUF012 (never changed)
    """Markup after the last answer's end token. It is never labelled."""
    deferred_eos: int | None = None
    """For formats that write no end token: it is predicted in place of the next prompt, and appended at the end."""
    notes: Collection[str] = ()
    """For the report: what became of text that is not trained as written."""
    prefix_length: int = 0
    """How many tokens, such as BOS, start every sample."""

    @property
    def length(self) -> int:
        length = sum(len(turn.source) + len(turn.target) for turn in self.turns) + len(self.trailer)
        if self.deferred_eos is not None:
            length += 1
        return length

    def sources_and_targets(self) -> list[Ids]:
        """Return the source and then the target of each turn, in order."""
        return [part for turn in self.turns for part in (turn.source, turn.target)]


class Syntax(NamedTuple):
    """What must be known of a format's markup before a conversation is handed to it."""

    markup: Sequence[str] = ()
    """Texts that hold all the tokens that it writes. There are none if it takes text that is already rendered."""
    thought_markers: tuple[str, str] = THINK
    reply_tags: tuple[str, str] | None = None
    """The tags that it puts round a tool's reply."""


def tags_round_reply(before: str, after: str, plain_markup: str) -> tuple[str, str] | None:
    """Find the tags of a reply in the markup on either side of one. Those of an ordinary turn do not count."""
    openings = [tag for tag in re.findall(_TAG, before) if tag not in plain_markup + after and tag[1] != "/"]
    closings = [tag for tag in re.findall(_TAG, after) if tag not in plain_markup + before]
    return (openings[-1], closings[0]) if openings and closings else None


def unused_variables(names: Iterable[str]) -> set[str]:
    """Return the report's notes for those of a row's `chat_template_kwargs` that mean nothing to the template."""
    return {f"have `{name}` in chat_template_kwargs, which the template does not read" for name in names}


class ChatFormat(Protocol):
    @property
    def syntax(self) -> Syntax: ...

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
