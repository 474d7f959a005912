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
    """Return the buckets of every evaluation so far. The run's state carries them through checkpoints."""
    return cast(dict, state.stateful_callbacks).setdefault(_STATE_KEY, {})


def write_positions(state: TrainerState, step: int, folder: Path) -> None:
    if str(step) in by_step(state):  # a resumed state may lack them
        (folder / POSITIONS_FILE).write_text(json.dumps(by_step(state)[str(step)], indent=2) + "\n")
