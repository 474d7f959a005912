"""Leaving the process groups when the process ends.

Destroying them waits for the other ranks. After a failure those may be stuck in a collective, or dead.
"""

import atexit
import logging
import os
import signal
import sys
from contextlib import suppress
from types import TracebackType
from typing import NoReturn

import torch.distributed as dist


def leave_at_exit() -> None:
    """Arrange to leave in good order at a clean exit, and at once after an exception that nobody catches."""
    atexit.register(leave_world)
    print_traceback = sys.excepthook

    def end_process(kind: type[BaseException], error: BaseException, traceback: TracebackType | None) -> None:
        print_traceback(kind, error, traceback)
        is_interactive = hasattr(sys, "ps1") or sys.flags.inspect
        if dist.is_initialized() and not is_interactive:
            was_interrupted = issubclass(kind, KeyboardInterrupt)
            exit_at_once(128 + signal.SIGINT if was_interrupted else 1)

    sys.excepthook = end_process


def abandon_world() -> None:
    """Keep the exit from waiting for the other ranks, even if the caller catches this rank's failure."""
    atexit.unregister(leave_world)


def leave_world() -> None:
    """Destroy the process groups, if there are any."""
    if dist.is_initialized():
        dist.destroy_process_group()


def exit_at_once(status: int) -> NoReturn:
    """End the process without running exit handlers or destructors, any of which may wait for another rank."""
    logging.shutdown()
    for stream in (sys.stdout, sys.stderr):
        with suppress(OSError, ValueError):  # the pipe may be closed, or the disk full
            stream.flush()
    os._exit(status)
