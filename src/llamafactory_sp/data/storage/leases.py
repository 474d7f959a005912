"""Keeping a folder for as long as any job reads it.

On NFS, deleting a file fails the processes of other machines that have mapped it. So readers hold a shared lock.
It is `flock`'s, because filelock's shared locks need SQLite or a heartbeat thread, and a folder that readers can write.
"""

import fcntl
import os
import shutil
import weakref
from contextlib import suppress
from pathlib import Path


class Lease:
    """While this object lives, `remove_unless_leased` leaves the file's folder alone."""

    def __init__(self, file: Path) -> None:
        descriptor = os.open(file, os.O_RDONLY)
        weakref.finalize(self, os.close, descriptor)
        with suppress(OSError):  # some cluster file systems have no locks, and there nothing is removed
            fcntl.flock(descriptor, fcntl.LOCK_SH)


def remove_unless_leased(file: Path) -> None:
    """Delete the folder that holds the file, unless a job has a lease on that file."""
    with suppress(OSError):
        with file.open("r+b") as opened:  # NFS gives an exclusive lock to a writer only
            fcntl.flock(opened, fcntl.LOCK_EX | fcntl.LOCK_NB)
            file.unlink()
        shutil.rmtree(file.parent)
