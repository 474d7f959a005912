"""Tokens per second, model FLOPs utilisation and peak memory."""

import resource
import sys
import time
from collections import deque
from collections.abc import Sequence
from typing import NamedTuple

import torch

from llamafactory_sp.data.batching.shards import Shard
from llamafactory_sp.devices.hardware import card_here
from llamafactory_sp.distributed.world import World
from llamafactory_sp.training.estimate.flops import model_flops, teacher_flops
from llamafactory_sp.training.estimate.job import Job
from llamafactory_sp.training.estimate.load import Load

STEPS_WITHOUT_BUDGET = 2
"""After these, the automatic activation budget fills free memory."""
WARM_UP_STEPS = STEPS_WITHOUT_BUDGET + 1
"""These are slower than the rest, as they compile kernels and let the allocator grow."""
_STEPS_REMEMBERED = 16


class TimedStep(NamedTuple):
    loads: list[Load]
    seconds: float


class ThroughputMeter:
    """All time counts, loading the data too, except for evaluation and saving."""

    def __init__(self, world: World) -> None:
        self._world = world
        self.job: Job | None = None
        """The estimate's description of this run. Operations are counted only if there is one."""
        self.steps = 0
        self.first_loads: list[Load] = []
        """The micro-batches of the steps without an automatic budget."""
        self.first_peak_mib = 0
        """The peak of those steps."""
        self.last_steps: deque[TimedStep] = deque(maxlen=_STEPS_REMEMBERED)
        """The latest steps after the warm-up."""
        self._loads: list[Load] = []
        self._tokens = 0
        self._flops = 0.0
        self._seconds = 0.0
        self._clock_start = 0.0

    def count(self, shards: Sequence[Shard], tokens: int) -> None:
        """Note the work of the step that begins: this rank's shards, and the tokens of all ranks."""
        self._tokens += tokens
        if self.job:
            self._loads = [Load.of_shard(shard) for shard in shards]
            self._flops += sum(model_flops(self.job.model, load) for load in self._loads)
            if self.job.teacher:
                self._flops += sum(teacher_flops(self.job.teacher, load) for load in self._loads)

    def restart_clock(self) -> None:
        """Leave out the time since the last step ended."""
        self._clock_start = time.perf_counter()

    def finish_step(self) -> None:
        if self._world.uses_gpu:
            torch.cuda.synchronize()
        seconds = time.perf_counter() - self._clock_start
        self.restart_clock()
        self._seconds += seconds
        self.steps += 1
        if self.steps <= STEPS_WITHOUT_BUDGET:
            self.first_loads += self._loads
            self.first_peak_mib = self._peak_mib()
        elif self.steps > WARM_UP_STEPS:
            self.last_steps.append(TimedStep(self._loads, seconds))

    def read(self) -> dict[str, float]:
        """Return the job's speed since the last reading, and the fullest rank's peak. All ranks call this together."""
        figures = {"tokens_per_second": round(self._tokens / self._seconds, 1)}
        if self._world.uses_gpu:
            figures |= self._utilisation()
        self._tokens = 0
        self._flops = 0.0
        self._seconds = 0.0
        return figures | {"peak_memory_mib": max(self.peaks())}

    def peaks(self) -> list[int]:
        """Return each rank's peak in MiB. All ranks call this together."""
        return self._world.gather(self._peak_mib())

    def _utilisation(self) -> dict[str, float]:
        """Return the MFU, or nothing unless every rank knows its model and the speed of its card."""
        card = card_here(self._world.device)
        speed = self.job.peak_flops(card) if self.job and card.is_known else 0
        flops, total_speed, ranks_without_speed = self._world.sum(self._flops, speed, speed == 0)
        if ranks_without_speed:
            return {}
        return {"mfu": round(flops / self._seconds / total_speed, 4)}

    def _peak_mib(self) -> int:
        if self._world.uses_gpu:
            return torch.cuda.max_memory_allocated() // 2**20
        resident = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
        return resident // (2**20 if sys.platform == "darwin" else 2**10)
