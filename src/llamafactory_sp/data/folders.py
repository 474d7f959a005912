"""Folders that we write: whole or not at all, and on disks that the machines may or may not share."""

import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

from llamafactory_sp.distributed.world import World
from llamafactory_sp.errors import UserError


@contextmanager
def atomic_folder(target: Path, remedy: str, *, replace: bool = False) -> Iterator[Path]:
    """Yields a hidden folder beside `target`, which takes its name once the block has finished."""
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        with TemporaryDirectory("", f".{target.name}.unfinished-", target.parent, ignore_cleanup_errors=True) as hidden:
            (draft := Path(hidden, "new")).mkdir()
            yield draft
            if replace and target.exists():
                target.rename(Path(hidden, "old"))
            try:
                draft.rename(target)
            except OSError:
                if not target.is_dir():  # otherwise another job has just written the same thing
                    raise
    except OSError as error:
        raise UserError(f"{target} could not be written: {error.strerror or error}. {remedy}") from None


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
