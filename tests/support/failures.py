"""Stepping into a run at a chosen moment, and looking at what it left."""

import os
import signal
import time
from contextlib import suppress
from pathlib import Path

import psutil

from tests.support.ranks import this_rank


def checkpoints(options):
    return sorted(path.name for path in Path(options["output_dir"]).glob("checkpoint-*"))


def before_call(patch, owner, name, action, when):
    """Runs `action` ahead of each call of `owner.name` whose arguments satisfy `when`."""
    original = getattr(owner, name)

    def patched(*args, **settings):
        if when(*args):
            action()
        return original(*args, **settings)

    patch.setattr(owner, name, patched)


def at_step(step, rank=1):
    return lambda loop, *rest: loop.state.global_step == step - 1 and this_rank() == rank


def die():
    os.kill(os.getpid(), signal.SIGKILL)


def survivors(processes, seconds=30):
    """Wait for the processes to end. Those that do not are killed, and returned."""
    deadline = time.monotonic() + seconds
    while any(map(_is_alive, processes)) and time.monotonic() < deadline:
        time.sleep(0.05)
    alive = list(filter(_is_alive, processes))
    for process in alive:
        process.kill()
    return alive


def _is_alive(process):
    with suppress(psutil.NoSuchProcess):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False
