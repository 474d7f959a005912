"""The evaluations in a run's log that can be compared: those since its evaluation set last changed."""

from typing import TypedDict, cast

from transformers import TrainerState

_STATE_KEY = "ComparableEvaluations"


class Comparable(TypedDict):
    identity: str
    """It identifies the evaluation set and the settings of the loss. It is empty until a run has set it."""
    first_entry: int
    """The index in `log_history` from which evaluations had that identity."""


def comparable(state: TrainerState) -> Comparable:
    """Return the note that the run's state carries through checkpoints."""
    return cast(dict, state.stateful_callbacks).setdefault(_STATE_KEY, Comparable(identity="", first_entry=0))


def comparable_log(state: TrainerState) -> list[dict[str, float]]:
    return state.log_history[comparable(state)["first_entry"] :]
