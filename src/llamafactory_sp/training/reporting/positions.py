"""The held-out loss by the position of the predicted token in its sample."""

import json
from pathlib import Path
from typing import TypedDict, cast

from transformers import TrainerState

POSITIONS_FILE = "eval_loss_by_position.json"
BUCKET_EDGES = (0, *(2**power for power in range(8, 32)))
_STATE_KEY = "LossByPosition"


class Bucket(TypedDict):
    start: int
    stop: int
    tokens: int
    loss: float


def by_step(state: TrainerState) -> dict[str, list[Bucket]]:
    """Of every evaluation so far. The Trainer's state carries them through checkpoints."""
    return cast(dict, state.stateful_callbacks).setdefault(_STATE_KEY, {})


def write_positions(state: TrainerState, step: int, folder: Path) -> None:
    if str(step) in by_step(state):  # which the checkpoints of earlier releases lack
        (folder / POSITIONS_FILE).write_text(json.dumps(by_step(state)[str(step)], indent=2) + "\n")
