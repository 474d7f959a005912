"""One job at a time in an output folder."""

import logging
import os
import socket
import uuid
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from filelock import FileLock, Timeout

from llamafactory_sp.data.storage.folders import writing_to
from llamafactory_sp.distributed.world import World
from llamafactory_sp.errors import UserError

logger = logging.getLogger(__name__)

LOCK = "_llamafactory_sp.lock"
_HOLDER = "_llamafactory_sp.job"
"""It names the job that has the lock. push_to_hub ignores both files, as their names start with an underscore."""


@contextmanager
def holding_folder(folder: Path, world: World) -> Iterator[None]:
    """Refuse a folder that another job is using. All ranks enter together.

    The system drops the lock when its process ends, in whatever way.
    """
    job = world.broadcast(f"process {os.getpid()} on {socket.gethostname()}\n{uuid.uuid4().hex}")
    with ExitStack() as stack:
        with world.together():
            if world.rank == 0:
                _take(folder, job, stack)
        # The other machines now find the first rank's lock, or else have a folder of their own.
        with world.together():
            if world.rank > 0 and world.local_rank == 0:
                _take(folder, job, stack)
        yield


def take_lock(path: Path, stack: ExitStack) -> bool:
    """Hold a lock file until the stack closes. Return False if another process has it."""
    try:
        stack.enter_context(FileLock(path, blocking=False, fallback_to_soft=False))  # a soft lock could outlive a kill
    except Timeout:
        return False
    except OSError as error:
        logger.warning("%s cannot be locked (%s), so a second job there would not be noticed.", path.parent, error)
    stack.callback(_remove, path)
    return True


def _take(folder: Path, job: str, stack: ExitStack) -> None:
    with writing_to(folder, "output_dir"):
        if not take_lock(folder / LOCK, stack):
            _refuse_unless_ours(folder, job)
            return
        stack.callback(_remove, folder / _HOLDER)
        (folder / _HOLDER).write_text(job)


def _refuse_unless_ours(folder: Path, job: str) -> None:
    holder = ""
    with suppress(FileNotFoundError):
        holder = (folder / _HOLDER).read_text()
    if holder != job:
        name = holder.partition("\n")[0] or "one that is just starting"
        raise UserError(f"Another job ({name}) is running in output_dir {folder}. Choose another, or stop that job.")


def _remove(path: Path) -> None:
    with suppress(OSError):
        path.unlink()
