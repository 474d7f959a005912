"""A write that fails on any rank ends in one message on all of them."""

import errno
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from safetensors import SafetensorError
from torch.distributed.checkpoint import CheckpointException

from llamafactory_sp.distributed.world import World
from llamafactory_sp.errors import UserError, first_line

WRITE_ERRORS = (OSError, RuntimeError, SafetensorError, CheckpointException)
_SIGNS_OF_A_FAILED_WRITE = ("(os error", "[Errno 28]", "file write failed", "unexpected pos", "iostream error")


class WriteFailure(UserError):
    """Every rank raises it, and none is writing any more."""


@contextmanager
def writing_together(folder: Path, world: World) -> Iterator[None]:
    """Raise `WriteFailure` on all ranks if a write in the block fails on any.

    After its first write, the block may wait for other ranks only at the end of another such block.
    """
    message = ""
    try:
        yield
    except WRITE_ERRORS as error:
        message = explain_write_failure(error, folder)
        if not message:
            raise
    for of_rank in world.gather(message):
        if of_rank:
            raise WriteFailure(of_rank)


def root_error(error: BaseException) -> BaseException:
    """Return the first rank's own error if torch.distributed.checkpoint has wrapped those of several."""
    if not isinstance(error, CheckpointException):
        return error
    wrapped, _ = next(iter(error.failures.values()))
    return wrapped


def explain_write_failure(error: BaseException, folder: Path) -> str:
    """Return a message for a full or failing disk, which each library reports in its own way, or else nothing."""
    error = root_error(error)
    cause: BaseException | None = error
    while cause is not None:
        if isinstance(cause, OSError) and cause.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
            return f"{folder} could not be written: the disk is full ({cause.strerror}). Free some space."
        cause = cause.__context__
    if any(sign in str(error) for sign in _SIGNS_OF_A_FAILED_WRITE):
        return f"{folder} could not be written: the disk is full or failing ({first_line(error)}). Free some space."
    return ""
