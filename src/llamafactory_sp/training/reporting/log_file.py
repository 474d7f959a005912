"""trainer_log.jsonl, in LLaMA-Factory's format."""

import json
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from transformers import TrainerCallback, TrainerControl, TrainerState, TrainingArguments

LOG_FILE = "trainer_log.jsonl"


class LogFile(TrainerCallback):
    def __init__(self, folder: Path, charted: Mapping[str, str]) -> None:
        self._path, self._start, self._first_step = folder / LOG_FILE, time.monotonic(), 0
        self._names = {"loss": "loss", "eval_loss": "eval_loss", **charted, "learning_rate": "lr"}
        self._names |= {name: name for name in ("epoch", "tokens_per_second", "mfu", "peak_memory_mib")}
        self._names |= {name: name for name in ("trained_tokens", "computed_tokens")}

    def on_train_begin(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: object
    ) -> None:
        self._start, self._first_step = time.monotonic(), state.global_step
        if args.should_save and self._path.exists():
            # Steps after the checkpoint are about to be taken again.
            lines = self._path.read_text().splitlines(keepends=True)
            self._path.write_text("".join(line for line in lines if _was_logged_by(line, state.global_step)))

    def on_log(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **extra: Any) -> None:
        if not args.should_save:
            return
        step, total, elapsed = state.global_step, state.max_steps, time.monotonic() - self._start
        logs, line = extra["logs"], dict[str, object](current_steps=step, total_steps=total)
        line |= {written: logs[name] for name, written in self._names.items() if logs.get(name) is not None}
        line["percentage"] = round(100 * step / total, 2) if total else 100
        line["elapsed_time"] = _clock(elapsed)
        line["remaining_time"] = _clock(elapsed / taken * (total - step) if (taken := step - self._first_step) else 0)
        with self._path.open("a") as file:
            file.write(json.dumps(line) + "\n")


def _was_logged_by(line: str, step: int) -> bool:
    try:
        return step > 0 and json.loads(line)["current_steps"] <= step
    except ValueError:  # cut short by a kill
        return False


def _clock(seconds: float) -> str:
    minutes, second = divmod(int(seconds), 60)
    return f"{minutes // 60}:{minutes % 60:02d}:{second:02d}"
