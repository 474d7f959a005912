"""SIGTERM and Ctrl-C: finish the step, save, and leave together."""

import logging
import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from transformers import TrainerCallback

from llamafactory_sp.config.options import Options
from llamafactory_sp.errors import Stopped
from llamafactory_sp.sharding.world import World
from llamafactory_sp.training.checkpoints.saving import how_to_go_on

logger = logging.getLogger(__name__)


class StopOnSignal(TrainerCallback):
    def __init__(self, world: World, options: Options) -> None:
        self._world, self._options = world, options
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

    def _note(self, number: int, frame: Any) -> None:
        # Among several ranks a second signal may be a launcher's copy of the first.
        if self._received == number == signal.SIGINT and self._world.size == 1:
            raise KeyboardInterrupt
        self._received = number

    def on_step_end(self, args: Any, state: Any, control: Any, **unused: Any) -> None:
        self._agreed = max(self._world.gather(self._received))
        if self._agreed:
            logger.warning("Received %s. Saving step %d.", signal.Signals(self._agreed).name, state.global_step)
            control.should_save, control.should_evaluate = True, False

    def on_save(self, args: Any, state: Any, control: Any, **unused: Any) -> None:
        if self._agreed:
            self._world.barrier()  # a launcher kills every rank once one has left
            saved = f"checkpoint-{state.global_step}"
            raise Stopped(self._agreed, f"Stopped after saving {saved}. {how_to_go_on(self._options, saved)}")
