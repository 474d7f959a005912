"""Processes that end with the one that started them, even if that is killed.

A forked worker inherits its rank's sockets. If it lived on, the other ranks would never learn of that rank's death.
"""

import multiprocessing
import os
import threading
import time
from collections.abc import Callable
from concurrent.futures import BrokenExecutor, ProcessPoolExecutor
from contextlib import suppress
from typing import Any, Literal

import psutil

_POLL_SECONDS = 0.25


def end_with(pid: int) -> None:
    """Make this process exit soon after the process `pid` has ended."""
    threading.Thread(target=_exit_after, args=(pid,), daemon=True).start()


def end_with_parent() -> None:
    """Make this process, which `multiprocessing` has started, exit soon after its parent has ended."""
    parent = multiprocessing.parent_process()
    assert parent is not None
    assert parent.pid is not None
    end_with(parent.pid)


def _exit_after(pid: int) -> None:
    # Waiting for a pipe to close would not do, as every sibling that is forked later holds it open.
    with suppress(psutil.NoSuchProcess):
        process = psutil.Process(pid)
        while process.status() != psutil.STATUS_ZOMBIE:
            time.sleep(_POLL_SECONDS)
    os._exit(1)


class WorkerPool(ProcessPoolExecutor):
    """A pool whose workers end with this process. They are forked, so `initargs` are inherited and never pickled."""

    def __init__(
        self, max_workers: int, initializer: Callable[..., object] | None = None, initargs: tuple[object, ...] = ()
    ) -> None:
        context = multiprocessing.get_context("fork")
        super().__init__(max_workers, context, _start_worker, (initializer, initargs))

    def __exit__(self, kind: type[BaseException] | None, error: BaseException | None, _: Any) -> Literal[False]:
        if isinstance(error, BrokenExecutor):
            # The pool sends the survivors SIGTERM and waits for them, but they inherit a rank's handler for it.
            for process in list(self._processes.values()):
                process.kill()
        self.shutdown(cancel_futures=True)
        return False


def _start_worker(initializer: Callable[..., object] | None, initargs: tuple[object, ...]) -> None:
    end_with_parent()
    if initializer:
        initializer(*initargs)
