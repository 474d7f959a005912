"""What every contender's process shares: its job, and a record of its steps."""

import json
import os
import re
import sys
import time
from pathlib import Path

import torch
from transformers import TrainerCallback

FOLDER = Path(sys.argv[1])
JOB = json.loads((FOLDER / "job.json").read_text())
STEPS = JOB["steps"]
ROWS = [row for step in STEPS for row in step]
LONGEST = max(sum(row.get("tokens") or len(row["input_ids"]) for row in step) for step in STEPS)
LORA = {"r": 16, "lora_alpha": 32}
SETTINGS = {
    "output_dir": str(FOLDER / "out"),
    "use_cpu": not JOB["on_gpu"],
    "bf16": JOB["bf16"],
    "max_steps": len(STEPS),
    "learning_rate": 1e-4,
    "lr_scheduler_type": "constant",
    "logging_steps": 1,
    "save_strategy": "no",
    "report_to": "none",
    "disable_tqdm": True,
}
METHOD = {"finetuning_type": "lora", "lora_rank": LORA["r"]} if JOB["lora"] else {"finetuning_type": "full"}


def _mib(field):
    return int(re.search(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[1]) / 1024


class HostMemory(TrainerCallback):
    """Tells the peak of the steps from that of loading, which can hide it."""

    def __init__(self):
        self.loaded = 0
        self.peak_while_loading = 0

    def on_train_begin(self, *args, **unused):
        self.loaded = _mib("VmRSS")
        self.peak_while_loading = _mib("VmHWM")
        Path("/proc/self/clear_refs").write_text("5")  # the peak starts anew


HOST_MEMORY = HostMemory()


def report(losses, seconds):
    host_peak = max(HOST_MEMORY.peak_while_loading, _mib("VmHWM"))
    peak = torch.cuda.max_memory_allocated() / 2**20 if JOB["on_gpu"] else host_peak
    result = {"losses": losses, "seconds": seconds, "peak": peak, "host_peak": host_peak}
    result["host_growth"] = _mib("VmHWM") - HOST_MEMORY.loaded
    (FOLDER / f"result-{os.environ.get('RANK', 0)}.json").write_text(json.dumps(result))


class Recorder(TrainerCallback):
    """Times each step from the end of the one before, so that fetching its batches counts."""

    def __init__(self):
        self._seconds = []

    def on_train_begin(self, *args, **unused):
        HOST_MEMORY.on_train_begin()
        self._restart()

    def _restart(self, *args, **unused):
        self._start = time.perf_counter()

    # Evaluation and saving come between two steps, and count towards neither.
    on_evaluate = on_save = _restart

    def on_step_end(self, *args, **unused):
        if JOB["on_gpu"]:
            torch.cuda.synchronize()
        end = time.perf_counter()
        self._seconds.append(end - self._start)
        self._start = end

    def on_train_end(self, args, state, control, **unused):
        report([entry["loss"] for entry in state.log_history if "loss" in entry], self._seconds)
