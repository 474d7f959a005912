"""What every contender's process shares: its job, and a record of its steps."""

import json
import os
import resource
import sys
import time
from pathlib import Path

from transformers import TrainerCallback

FOLDER = Path(sys.argv[1])
JOB = json.loads((FOLDER / "job.json").read_text())
STEPS = JOB["steps"]
ROWS = [row for step in STEPS for row in step]
SETTINGS = {
    "output_dir": str(FOLDER / "out"),
    "use_cpu": True,
    "bf16": False,
    "max_steps": len(STEPS),
    "learning_rate": 1e-4,
    "lr_scheduler_type": "constant",
    "logging_steps": 1,
    "save_strategy": "no",
    "report_to": "none",
    "disable_tqdm": True,
}


def report(losses, seconds):
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
    result = {"losses": losses, "seconds": seconds, "peak": peak}
    (FOLDER / f"result-{os.environ.get('RANK', 0)}.json").write_text(json.dumps(result))


class Recorder(TrainerCallback):
    def __init__(self):
        self._seconds = []

    def on_step_begin(self, *args, **unused):
        self._start = time.perf_counter()

    def on_step_end(self, *args, **unused):
        self._seconds.append(time.perf_counter() - self._start)

    def on_train_end(self, args, state, control, **unused):
        report([entry["loss"] for entry in state.log_history if "loss" in entry], self._seconds)
