"""`profile_steps`: a trace of torch's profiler for a few steps."""

import logging
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from torch.profiler import ProfilerActivity, profile
from transformers import Trainer, TrainerCallback, TrainerControl, TrainerState, TrainingArguments

from llamafactory_sp.devices.phases import phase
from llamafactory_sp.distributed.world import World
from llamafactory_sp.errors import first_line
from llamafactory_sp.training.reporting.throughput import WARM_UP_STEPS

logger = logging.getLogger(__name__)

PROFILE_FOLDER = "profile"


class StepProfiler(TrainerCallback):
    """It traces the steps after the warm-up, or the last ones of a shorter run."""

    def __init__(
        self, trainer: Trainer, world: World, folder: Path, steps: int, on_written: Callable[[], None]
    ) -> None:
        self._trainer = trainer
        self._world = world
        self._folder = folder / PROFILE_FOLDER
        self._count = steps
        self._on_written = on_written
        self._steps = range(0)
        self._profiler: profile | None = None
        self._open_phase = ExitStack()

    def on_train_begin(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: object
    ) -> None:
        last = min(state.global_step + WARM_UP_STEPS + self._count, state.max_steps)
        first = max(last - self._count, state.global_step) + 1
        self._steps = range(first, last + 1)
        accelerator = self._trainer.accelerator
        vars(accelerator)["backward"] = phase("backward")(accelerator.backward)
        if self._trainer.is_deepspeed_enabled:  # which takes its step at the end of accelerate's `backward`
            engine: Any = self._trainer.model_wrapped
            vars(engine)["step"] = phase("optimizer step")(engine.step)
        self._start_if_next(state)

    def on_pre_optimizer_step(self, *args: object, **_: object) -> None:
        if not self._trainer.is_deepspeed_enabled:
            self._open_phase.enter_context(phase("optimizer step"))

    def on_optimizer_step(self, *args: object, **_: object) -> None:
        self._open_phase.close()

    def on_step_end(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: object) -> None:
        if state.global_step == self._steps.stop - 1:
            self.finish()
        self._start_if_next(state)

    def finish(self) -> None:
        """Write what has been traced, if anything. A run that stops early or fails calls this too."""
        if self._profiler is None:
            return
        profiler = self._profiler
        self._profiler = None
        self._open_phase.close()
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

    def _start_if_next(self, state: TrainerState) -> None:
        """It starts before the step's data is loaded. The ranks of the first machine stand for all."""
        is_first_machine = self._world.rank == self._world.local_rank
        if is_first_machine and self._steps and state.global_step + 1 == self._steps.start:
            devices = [ProfilerActivity.CUDA] if self._world.uses_gpu else []
            self._profiler = profile(activities=[ProfilerActivity.CPU, *devices])
            self._profiler.start()
