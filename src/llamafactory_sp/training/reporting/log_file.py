"""trainer_log.jsonl, in LLaMA-Factory's format."""

import json
from collections.abc import Mapping
from pathlib import Path

from transformers import TrainerState

from llamafactory_sp.training.reporting.progress import Clock

LOG_FILE = "trainer_log.jsonl"
_WRITTEN_AS_THEY_ARE = (
    "epoch",
    "tokens_per_second",
    "mfu",
    "wait",
    "peak_memory_mib",
    "trained_tokens",
    "computed_tokens",
    "expert_imbalance",
)


class LogFile:
    def __init__(self, folder: Path, charted: Mapping[str, str]) -> None:
        """`charted` holds the stage's own figures, with their keys in the file."""
        self._path = folder / LOG_FILE
        self._keys = {"loss": "loss", "eval_loss": "eval_loss", **charted, "learning_rate": "lr"}
        self._keys |= {name: name for name in _WRITTEN_AS_THEY_ARE}

    def forget_after(self, step: int) -> None:
        """Drop the lines of later steps, which a resumed run is about to take again."""
        if self._path.exists():
            lines = self._path.read_text().splitlines(keepends=True)
            self._path.write_text("".join(line for line in lines if _was_logged_by(line, step)))

    def append(self, entry: Mapping[str, float], state: TrainerState, clock: Clock) -> None:
        line: dict[str, object] = {"current_steps": state.global_step, "total_steps": state.max_steps}
        for name, key in self._keys.items():
            if name in entry:
                line[key] = entry[name]
        line["percentage"] = round(100 * state.global_step / state.max_steps, 2) if state.max_steps else 100
        line["elapsed_time"] = clock.elapsed()
        line["remaining_time"] = clock.remaining()
        with self._path.open("a") as file:
            file.write(json.dumps(line) + "\n")


def _was_logged_by(line: str, step: int) -> bool:
    try:
        return step > 0 and json.loads(line)["current_steps"] <= step
    except ValueError:  # cut short by a kill
        return False
