"""One job at a time in an output folder."""

import errno
import fcntl
import logging
import os
import socket
import uuid
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from llamafactory_sp.data.storage.folders import writing_to
from llamafactory_sp.distributed.world import World
from llamafactory_sp.errors import UserError

logger = logging.getLogger(__name__)

LOCK = "_llamafactory_sp.lock"
"""push_to_hub passes over such names. A process that reads its own lock file loses the lock."""


@contextmanager
def holding_folder(folder: Path, world: World) -> Iterator[None]:
    """All ranks enter together. The system drops the lock when its process ends, in whatever way."""
    job = world.broadcast(f"process {os.getpid()} on {socket.gethostname()}\n{uuid.uuid4().hex}")
    with ExitStack() as stack:
        # The other machines then find the first rank's lock, or else have a folder of their own.
        for takes_it in (world.rank == 0, world.rank > 0 and world.local_rank == 0):
            with world.together():
                if takes_it:
                    with writing_to(folder, "output_dir"):
                        _take(folder / LOCK, job, stack)
        yield


def _take(path: Path, job: str, stack: ExitStack) -> None:
    file = stack.enter_context(path.open("a+b", buffering=0))
    try:
        # Not flock, which the loaders' forked workers would inherit, and hold on to after a kill.
        fcntl.lockf(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError as error:
        if error.errno not in (errno.EACCES, errno.EAGAIN):
            logger.warning(
                "%s cannot be locked (%s), so a second job there would not be noticed.", path, error.strerror
            )
        elif (holder := path.read_text()) != job:
            name = holder.partition("\n")[0] or "one that is just starting"
            raise UserError(
                f"Another job ({name}) is running in output_dir {path.parent}. Choose another, or stop that job."
            ) from None
        else:
            return
    if not _is_at(file, path):  # the job before has just removed it
        _take(path, job, stack)
        return
    stack.callback(_remove, path)
    file.truncate(0)
    file.write(job.encode())
    os.fsync(file.fileno())  # or the job's other machines might read nothing, and take it for another's


def _is_at(file: BinaryIO, path: Path) -> bool:
    try:
        return os.path.samestat(os.fstat(file.fileno()), path.stat())
    except FileNotFoundError:
        return False


def _remove(path: Path) -> None:
    with suppress(OSError):
        path.unlink()
