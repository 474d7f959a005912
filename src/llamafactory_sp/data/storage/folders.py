"""Folders that we write: whole or not at all, and on disks that the machines may or may not share."""

import shutil
import socket
import time
import uuid
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from tempfile import TemporaryDirectory

from filelock import FileLock

from llamafactory_sp.distributed.world import World
from llamafactory_sp.errors import UserError

_LOCK = "lock"
_WRITER = "writer"
"""This file names the machine whose process holds the lock."""
_IDLE_SECONDS = 3600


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
    """Delete the hidden folders that killed runs have left in `parent`."""
    for hidden in parent.glob(".*.unfinished-????????"):
        with suppress(OSError):  # its writer holds the lock, or it belongs to another user
            if _is_abandoned(hidden):
                shutil.rmtree(hidden)


@contextmanager
def _claimed(hidden: Path) -> Iterator[None]:
    """Hold the folder's lock, which the system drops if this process is killed."""
    with ExitStack() as stack:
        with suppress(OSError):  # some cluster file systems have no locks
            stack.enter_context(_lock_of(hidden))
            (hidden / _WRITER).write_text(socket.gethostname())
        yield


def _lock_of(hidden: Path) -> FileLock:
    return FileLock(hidden / _LOCK, blocking=False, fallback_to_soft=False)  # a soft lock could outlive a kill


def _is_abandoned(hidden: Path) -> bool:
    """Return whether the folder's writer has gone. If it still holds the lock, this raises an OSError."""
    if (hidden / _LOCK).exists():
        writer = hidden / _WRITER
        with _lock_of(hidden):
            if writer.exists() and writer.read_text() == socket.gethostname():
                return True
    elif not (hidden / "new").is_dir():
        return False
    # Another machine's lock may not show here, so its folder must have been idle for long.
    contents = (path for path in hidden.rglob("*") if path.name != _LOCK)
    return all(time.time() - path.stat().st_mtime > _IDLE_SECONDS for path in contents)


@contextmanager
def writing_to(folder: Path, option: str) -> Iterator[None]:
    """Create the folder, and report a failure to write there under the name of its option."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
        yield
    except OSError as error:
        raise UserError(f"{option} {folder} cannot be written: {error.strerror}. Choose another.") from None


def is_folder_shared(folder: Path, world: World) -> bool:
    """Return whether all machines see the same folder. Each leaves a file there, and looks for those of the others."""
    leads_machine = world.local_rank == 0
    num_machines = world.gather(leads_machine).count(True)
    if num_machines == 1:
        return True
    own_probe = f".probe-{uuid.uuid4().hex}" if leads_machine else None
    probes = [name for name in world.gather(own_probe) if name]
    with world.together(), writing_to(folder, "output_dir"):
        if own_probe:
            (folder / own_probe).touch()
    visible_probes = [name for name in probes if (folder / name).exists()]
    visible_counts = set(world.gather(len(visible_probes)))
    if own_probe:
        (folder / own_probe).unlink()
    if visible_counts not in ({1}, {num_machines}):
        raise UserError(f"Only some machines share output_dir {folder}. Choose one that all of them share, or none.")
    return visible_counts == {num_machines}
