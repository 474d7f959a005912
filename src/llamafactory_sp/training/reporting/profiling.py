"""`profile_steps`: a trace of torch's profiler for a few steps."""

import logging
from collections.abc import Callable
from pathlib import Path

from torch.profiler import ProfilerActivity, profile

from llamafactory_sp.distributed.world import World
from llamafactory_sp.errors import first_line
from llamafactory_sp.training.reporting.throughput import WARM_UP_STEPS

logger = logging.getLogger(__name__)

PROFILE_FOLDER = "profile"


class StepProfiler:
    """Traces the steps after the warm-up, or the last ones of a shorter run. The first machine stands for all."""

    def __init__(self, world: World, folder: Path, count: int | None, on_written: Callable[[], None]) -> None:
        self._world = world
        self._folder = folder / PROFILE_FOLDER
        self._count = count
        self._on_written = on_written
        self._steps = range(0)
        self._profiler: profile | None = None

    def begin(self, steps_done: int, total_steps: int) -> None:
        """Choose the steps to trace."""
        is_first_machine = self._world.rank == self._world.local_rank
        if not self._count or not is_first_machine:
            return
        last = min(steps_done + WARM_UP_STEPS + self._count, total_steps)
        first = max(last - self._count, steps_done) + 1
        self._steps = range(first, last + 1)
        self._start_if_next(steps_done)

    def finish_step(self, step: int) -> None:
        if step == self._steps.stop - 1:
            self.finish()
        self._start_if_next(step)

    def finish(self) -> None:
        """Write what has been traced, if anything. A run that stops early or fails calls this too."""
        if self._profiler is None:
            return
        profiler = self._profiler
        self._profiler = None
        path = self._folder / f"from-step-{self._steps.start}-rank-{self._world.rank}.json.gz"
        try:
            profiler.stop()
            self._folder.mkdir(parents=True, exist_ok=True)
            profiler.export_chrome_trace(str(path))
        except (OSError, RuntimeError) as error:
            logger.warning("The profile could not be written to %s: %s", path, first_line(error))
        else:
            logger.info("Profile: %s", path)
        self._on_written()

    def _start_if_next(self, steps_done: int) -> None:
        """Start before the first traced step loads its data."""
        if not self._steps or steps_done + 1 != self._steps.start:
            return
        activities = [ProfilerActivity.CPU]
        if self._world.uses_gpu:
            activities.append(ProfilerActivity.CUDA)
        self._profiler = profile(activities=activities)
        self._profiler.start()
