"""Tokens per second and peak memory."""

import resource
import sys
import time
from typing import Any

import torch
from transformers import TrainerCallback

from llamafactory_sp.sharding.world import World


class Meter(TrainerCallback):
    """The clock runs during training steps only, not during evaluation or saving."""

    def __init__(self, world: World) -> None:
        self._world = world
        self.steps = 0
        self._tokens, self._seconds, self._step_start = 0, 0.0, 0.0

    def count(self, tokens: int) -> None:
        self._tokens += tokens

    def on_step_begin(self, *args: Any, **settings: Any) -> None:
        self._step_start = time.perf_counter()

    def on_step_end(self, *args: Any, **settings: Any) -> None:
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
        return self._world.gather(peak_memory_mib(self._world.device))


def peak_memory_mib(device: torch.device) -> int:
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated(device) // 2**20
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss // (2**20 if sys.platform == "darwin" else 2**10)
