"""Keeping a folder for as long as any job reads it.

On NFS, deleting a file fails the processes of other machines that have mapped it. So each reader holds a lock file of
its own beside that file. The system drops the lock when its process ends, in whatever way.
"""

import shutil
import socket
from contextlib import suppress
from itertools import count
from pathlib import Path

from filelock import BaseFileLock, FileLock, Timeout

_LOCKS = "locks"
_GUARD_SECONDS = 60


class Lease:
    """While this object lives, `remove_unless_leased` leaves the file's folder alone.

    A read-only folder gives no lease, and nor does a file system without locks. The file can still be read.
    """

    def __init__(self, file: Path) -> None:
        locks = file.parent / _LOCKS
        with suppress(OSError):
            locks.mkdir(exist_ok=True)
            with _guard(locks):
                self._lock = _acquire_reader_lock(locks)  # it releases itself when the lease is dropped


def remove_unless_leased(file: Path) -> None:
    """Delete the folder that holds the file, unless a job has a lease on that file, or may have one."""
    locks = file.parent / _LOCKS
    with suppress(OSError):
        with _guard(locks):
            for path in locks.glob("reader-*"):
                with _lock(path):  # this raises Timeout, which is an OSError, if its reader is still there
                    pass
            file.unlink()
        shutil.rmtree(file.parent)


def _acquire_reader_lock(locks: Path) -> BaseFileLock:
    """Take this machine's first free lock. Later jobs use the same files, so that those do not pile up."""
    for number in count():
        lock = _lock(locks / f"reader-{socket.gethostname()}-{number}")
        with suppress(Timeout):
            lock.acquire()
            break
    return lock


def _guard(locks: Path) -> BaseFileLock:
    """Return the lock that keeps a new reader from coming between the search for readers and the deletion."""
    return _lock(locks / "guard", timeout=_GUARD_SECONDS)


def _lock(path: Path, timeout: float = 0) -> BaseFileLock:
    return FileLock(path, timeout, thread_local=False, fallback_to_soft=False)  # a soft lock could outlive a kill
