"""Tokens per second and peak memory."""

import resource
import sys
import time

import torch
from transformers import TrainerCallback

from llamafactory_sp.distributed.world import World


class ThroughputMeter(TrainerCallback):
    """The clock runs during training steps only, not during evaluation or saving."""

    def __init__(self, world: World) -> None:
        self._world, self.steps = world, 0
        self._tokens, self._seconds, self._step_start = 0, 0.0, 0.0

    def count(self, tokens: int) -> None:
        self._tokens += tokens

    def on_step_begin(self, *args: object, **_: object) -> None:
        self._step_start = time.perf_counter()

    def on_step_end(self, *args: object, **_: object) -> None:
        if self._world.uses_gpu:
            torch.cuda.synchronize()
        self.steps += 1
        self._seconds += time.perf_counter() - self._step_start

    def read(self) -> dict[str, float]:
        """The whole job's speed since the last reading, and the fullest rank's peak. All ranks call it together."""
        speed = self._tokens / self._seconds
        self._tokens, self._seconds = 0, 0.0
        return {"tokens_per_second": round(speed, 1), "peak_memory_mib": max(self.peaks())}

    def peaks(self) -> list[int]:
        """Of each rank, in MiB."""
        resident = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 2**10)
        return self._world.gather((torch.cuda.max_memory_allocated() if self._world.uses_gpu else resident) // 2**20)
