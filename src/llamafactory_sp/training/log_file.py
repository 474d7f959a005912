"""trainer_log.jsonl, in LLaMA-Factory's format."""

import json
import time
from pathlib import Path
from typing import Any

from transformers import TrainerCallback

LOG_FILE = "trainer_log.jsonl"
_NAMES_IN_FILE = {
    "loss": "loss",
    "eval_loss": "eval_loss",
    "rewards/accuracies": "accuracy",
    "learning_rate": "lr",
    "epoch": "epoch",
    "tokens_per_second": "tokens_per_second",
    "peak_memory_mib": "peak_memory_mib",
}


class LogFile(TrainerCallback):
    def __init__(self) -> None:
        self._start, self._first_step = time.monotonic(), 0

    def on_train_begin(self, args: Any, state: Any, control: Any, **unused: Any) -> None:
        self._start, self._first_step = time.monotonic(), state.global_step
        path = Path(args.output_dir, LOG_FILE)
        if args.should_save and path.exists():
            # Steps after the checkpoint are about to be taken again.
            lines = path.read_text().splitlines(keepends=True)
            path.write_text("".join(line for line in lines if _was_logged_by(line, state.global_step)))

    def on_log(self, args: Any, state: Any, control: Any, logs: dict[str, Any], **unused: Any) -> None:
        if not args.should_save:
            return
        step, total, elapsed = state.global_step, state.max_steps, time.monotonic() - self._start
        line = {"current_steps": step, "total_steps": total}
        line |= {written: logs[name] for name, written in _NAMES_IN_FILE.items() if logs.get(name) is not None}
        line["percentage"] = round(100 * step / total, 2) if total else 100
        line["elapsed_time"] = _clock(elapsed)
        line["remaining_time"] = _clock(
            elapsed / (step - self._first_step) * (total - step) if step > self._first_step else 0
        )
        with Path(args.output_dir, LOG_FILE).open("a") as file:
            file.write(json.dumps(line) + "\n")


def _was_logged_by(line: str, step: int) -> bool:
    try:
        return step > 0 and json.loads(line)["current_steps"] <= step
    except ValueError:  # cut short by a kill
        return False


def _clock(seconds: float) -> str:
    minutes, second = divmod(int(seconds), 60)
    return f"{minutes // 60}:{minutes % 60:02d}:{second:02d}"
