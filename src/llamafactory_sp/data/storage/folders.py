"""Folders that we write: whole or not at all, and on disks that the machines may or may not share."""

import fcntl
import shutil
import socket
import time
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from tempfile import TemporaryDirectory

from llamafactory_sp.distributed.world import World
from llamafactory_sp.errors import UserError

_LOCK = "writer"
_IDLE_SECONDS = 3600
_own_drafts: set[str] = set()
"""A process cannot test its own locks, and would release them by trying."""


@contextmanager
def atomic_folder(target: Path, remedy: str) -> Iterator[Path]:
    """Yield a hidden folder beside `target`, which takes its name once the block has finished."""
    with draft_folder(target, remedy) as draft:
        yield draft
        try:
            draft.rename(target)
        except OSError:
            if not target.is_dir():  # otherwise another job has just written the same thing
                raise


@contextmanager
def draft_folder(target: Path, remedy: str) -> Iterator[Path]:
    """Yield a hidden folder beside `target`. Whatever the block does not move out of it is deleted."""
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        remove_abandoned(target.parent)
        with (
            TemporaryDirectory("", f".{target.name}.unfinished-", target.parent, ignore_cleanup_errors=True) as hidden,
            _claimed(Path(hidden)),
        ):
            draft = Path(hidden, "new")
            draft.mkdir()
            yield draft
    except OSError as error:
        raise UserError(f"{target} could not be written: {error.strerror or error}. {remedy}") from None


def remove_abandoned(parent: Path) -> None:
    """Deletes the hidden folders that killed runs left there."""
    for hidden in parent.glob(".*.unfinished-????????"):
        with suppress(OSError):  # its writer holds the lock, or it belongs to another user
            if hidden.name not in _own_drafts and _is_abandoned(hidden):
                shutil.rmtree(hidden)


@contextmanager
def _claimed(hidden: Path) -> Iterator[None]:
    _own_drafts.add(hidden.name)
    with (hidden / _LOCK).open("w") as lock:
        with suppress(OSError):  # some cluster file systems have no locks
            fcntl.lockf(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)  # unlike flock's, not kept alive by orphaned workers
            print(socket.gethostname(), end="", file=lock, flush=True)
        yield


def _is_abandoned(hidden: Path) -> bool:
    if (hidden / _LOCK).exists():
        with (hidden / _LOCK).open("r+") as lock:
            fcntl.lockf(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            if lock.read() == socket.gethostname():
                return True
    elif not (hidden / "new").is_dir():
        return False
    # Another machine's lock may not show here, and earlier releases took none.
    return all(time.time() - path.stat().st_mtime > _IDLE_SECONDS for path in hidden.rglob("*"))


@contextmanager
def writing_to(folder: Path, option: str) -> Iterator[None]:
    try:
        folder.mkdir(parents=True, exist_ok=True)
        yield
    except OSError as error:
        raise UserError(f"{option} {folder} cannot be written: {error.strerror}. Choose another.") from None


def is_folder_shared(folder: Path, world: World) -> bool:
    """Whether all machines see the same folder. Each leaves a file there, and looks for those of the others."""
    if sum(world.gather(world.local_rank == 0)) == 1:
        return True
    names = world.gather(f".probe-{uuid.uuid4().hex}" if world.local_rank == 0 else None)
    mine = names[world.rank]
    with world.together(), writing_to(folder, "output_dir"):
        if mine:
            (folder / mine).touch()
    seen = set(world.gather(sum((folder / name).exists() for name in names if name)))
    if mine:
        (folder / mine).unlink()
    if seen not in ({1}, {sum(map(bool, names))}):
        raise UserError(f"Only some machines share output_dir {folder}. Choose one that all of them share, or none.")
    return seen != {1}
