"""SIGTERM and Ctrl-C: finish the step, save, and leave together."""

import logging
import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from transformers import TrainerCallback, TrainerControl, TrainerState, TrainingArguments

from llamafactory_sp.distributed.world import World
from llamafactory_sp.errors import Stopped

logger = logging.getLogger(__name__)


class StopOnSignal(TrainerCallback):
    def __init__(self, world: World, way_on: Callable[[str], str]) -> None:
        self._world, self._way_on = world, way_on
        self._received = self._agreed = 0

    @contextmanager
    def listening(self) -> Iterator[None]:
        numbers = (signal.SIGTERM, signal.SIGINT) if threading.current_thread() is threading.main_thread() else ()
        before = {number: signal.signal(number, self._note) for number in numbers}
        try:
            yield
        finally:
            for number, handler in before.items():
                signal.signal(number, handler)

    def _note(self, number: int, frame: object) -> None:
        # Among several ranks a second signal may be a launcher's copy of the first.
        if self._received == number == signal.SIGINT and self._world.size == 1:
            raise KeyboardInterrupt
        self._received = number

    def on_step_end(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: object) -> None:
        self._agreed = max(self._world.gather(self._received))
        if self._agreed:
            logger.warning("Received %s. Saving step %d.", signal.Signals(self._agreed).name, state.global_step)
            control.should_save, control.should_evaluate = True, False

    def on_save(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: object) -> None:
        if self._agreed:
            self._world.barrier()  # a launcher kills every rank once one has left
            saved = f"checkpoint-{state.global_step}"
            raise Stopped(self._agreed, f"Stopped after saving {saved}. {self._way_on(saved)}")
