"""Times a rank's own work, without the time in which it waits for other ranks."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import torch

_in_use: ContextVar["Stopwatch | None"] = ContextVar("stopwatch", default=None)


class Stopwatch:
    """Adds up the time between each `start` and the next `stop`. Outside `in_use`, it ignores both.

    On a GPU it records events, so that it times the device and never makes the host wait.
    """

    def __init__(self, *, uses_gpu: bool) -> None:
        self._uses_gpu = uses_gpu
        self._passes: list[list[Any]] = []
        """For each use, its starts and stops in turn."""

    @contextmanager
    def in_use(self) -> Iterator[None]:
        """Surround one pass, whose time is added up on its own."""
        self._passes.append([])
        token = _in_use.set(self)
        try:
            yield
        finally:
            self.stop()
            _in_use.reset(token)

    @property
    def is_running(self) -> bool:
        return _in_use.get() is self and len(self._passes[-1]) % 2 == 1

    def start(self) -> None:
        if _in_use.get() is self and not self.is_running:
            self._mark()

    def stop(self) -> None:
        if self.is_running:
            self._mark()

    def take_seconds(self) -> list[float]:
        """Return the time of each pass since the last call. The device must have finished them."""
        seconds = [sum(map(self._seconds_between, marks[::2], marks[1::2])) for marks in self._passes]
        self._passes = []
        return seconds

    def _mark(self) -> None:
        if self._uses_gpu:
            event = torch.cuda.Event(enable_timing=True)
            event.record()
            self._passes[-1].append(event)
        else:
            self._passes[-1].append(time.perf_counter())

    def _seconds_between(self, start: Any, stop: Any) -> float:
        return start.elapsed_time(stop) / 1000 if self._uses_gpu else stop - start


@contextmanager
def waiting_for_others() -> Iterator[None]:
    """Stop the stopwatch during the block, if one is running."""
    stopwatch = _in_use.get()
    if not (stopwatch and stopwatch.is_running):
        yield
        return
    stopwatch.stop()
    yield
    stopwatch.start()
