"""SIGTERM and Ctrl-C: finish the step, save, and leave together."""

import logging
import signal
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import NoReturn

from llamafactory_sp.distributed.world import World
from llamafactory_sp.errors import Stopped

logger = logging.getLogger(__name__)


class StopSignals:
    def __init__(self, world: World) -> None:
        self._world = world
        self._received = 0
        """The number of the last signal that reached this rank."""
        self._agreed = 0
        """The number of the signal that all ranks act on."""

    @contextmanager
    def listening(self) -> Iterator[None]:
        """Note the signals instead of ending the process. Only the main thread may set handlers."""
        with ExitStack() as stack:
            if threading.current_thread() is threading.main_thread():
                for number in (signal.SIGTERM, signal.SIGINT):
                    previous_handler = signal.signal(number, self._note)
                    stack.callback(signal.signal, number, previous_handler)
            yield

    def has_any_rank_received(self, step: int) -> bool:
        """All ranks call this together."""
        self._agreed = max(self._world.gather(self._received))
        if self._agreed:
            logger.warning("Received %s. Saving step %d.", signal.Signals(self._agreed).name, step)
        return self._agreed != 0

    def leave(self, message: str) -> NoReturn:
        self._world.barrier()  # a launcher kills every rank once one has left
        raise Stopped(self._agreed, message)

    def _note(self, number: int, frame: object) -> None:
        is_second_ctrl_c = number == signal.SIGINT and self._received == signal.SIGINT
        # Among several ranks a second signal may be a launcher's copy of the first.
        if is_second_ctrl_c and self._world.size == 1:
            raise KeyboardInterrupt
        self._received = number
