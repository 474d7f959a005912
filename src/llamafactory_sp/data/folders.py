"""Writing a folder so that it appears whole or not at all."""

import shutil
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from llamafactory_sp.errors import UserError


@contextmanager
def atomic_folder(target: Path, remedy: str, *, replace: bool = False) -> Iterator[Path]:
    """Yields a hidden folder beside `target`, which takes its name once the block has finished."""
    draft = target.with_name(f".{target.name}.unfinished-{uuid.uuid4().hex}")
    outgoing = draft.with_name(f"{draft.name}-old")
    try:
        draft.mkdir(parents=True)
        yield draft
        if replace and target.exists():
            target.rename(outgoing)
        try:
            draft.rename(target)
        except OSError:
            if not target.is_dir():  # otherwise another job has just written the same thing
                raise
    except OSError as error:
        raise UserError(f"{target} could not be written: {error.strerror or error}. {remedy}") from None
    finally:
        shutil.rmtree(draft, ignore_errors=True)
        shutil.rmtree(outgoing, ignore_errors=True)
