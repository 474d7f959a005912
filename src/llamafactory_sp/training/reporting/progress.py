"""How far a run has come, on the terminal: a line in aligned columns for each log entry, and a bar."""

import sys
import time
from collections.abc import Mapping

from tqdm import tqdm
from transformers import TrainerState, TrainingArguments

_TIMINGS = ("eval_runtime", "eval_samples_per_second", "eval_steps_per_second", "eval_model_preparation_time")


class Clock:
    """The time that a run has taken since it started or resumed, and the time that it still needs."""

    def __init__(self, state: TrainerState) -> None:
        self._state = state
        self._first_step = state.global_step
        self._start = time.monotonic()
        self._start_of_steps = self._start

    def begin_steps(self) -> None:
        """Leave what came before the first step, such as a reference pass, out of the estimate."""
        self._start_of_steps = time.monotonic()

    def elapsed(self) -> str:
        return _as_clock_time(time.monotonic() - self._start)

    def remaining(self) -> str:
        steps_taken = self._state.global_step - self._first_step
        if steps_taken == 0:
            return _as_clock_time(0)
        seconds_per_step = (time.monotonic() - self._start_of_steps) / steps_taken
        return _as_clock_time(seconds_per_step * (self._state.max_steps - self._state.global_step))


def training_line(entry: Mapping[str, float], state: TrainerState, charted: Mapping[str, str], clock: Clock) -> str:
    """Every column carries its name, so a line can be read anywhere in a long log."""
    columns = [_step_column(state), f"loss {entry['loss']:7.4f}"]
    for name, label in charted.items():
        columns.append(f"{label} {entry[name]:5.3f}")
    if "grad_norm" in entry:
        columns.append(f"grad norm {entry['grad_norm']:8.3f}")
    if "expert_imbalance" in entry:
        columns.append(f"expert imbalance {entry['expert_imbalance']:5.2f}")
    columns.append(f"lr {entry['learning_rate']:.2e}")
    columns.append(f"{entry['tokens_per_second']:9,.0f} tokens/s")
    if "mfu" in entry:
        columns.append(f"mfu {entry['mfu']:5.1%}")
    if "wait" in entry:
        columns.append(f"wait {entry['wait']:5.1%}")
    columns.append(f"peak {entry['peak_memory_mib'] / 1024:5.1f} GiB")
    columns.append(f"{clock.remaining():>8} left")
    return "  ".join(columns)


def evaluation_line(entry: Mapping[str, float], state: TrainerState) -> str:
    columns = [_step_column(state)] if state.max_steps else []
    for name, value in entry.items():
        if name.startswith("eval_") and name not in _TIMINGS:
            columns.append(f"{name} {value:.4f}")
    return "  ".join(columns)


def show(line: str) -> None:
    tqdm.write(line, file=sys.stdout)
    sys.stdout.flush()  # a scheduler's log is a file, which Python would otherwise write in large blocks


def progress_bar(title: str, total: int, arguments: TrainingArguments, *, done: int = 0) -> tqdm:
    """Return a bar that shows on the first rank's terminal alone, and leaves no line behind."""
    is_hidden = arguments.disable_tqdm or arguments.process_index > 0
    disable = True if is_hidden else None  # None hides it unless it goes to a terminal
    return tqdm(desc=title, total=total, initial=done, leave=False, dynamic_ncols=True, disable=disable)


def _step_column(state: TrainerState) -> str:
    total = str(state.max_steps)
    return f"step {state.global_step:{len(total)}d}/{total}"


def _as_clock_time(seconds: float) -> str:
    minutes, second = divmod(int(seconds), 60)
    hours, minute = divmod(minutes, 60)
    return f"{hours}:{minute:02d}:{second:02d}"
