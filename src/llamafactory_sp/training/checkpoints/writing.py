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
_SIGNS = ("(os error", "[Errno 28]", "file write failed", "unexpected pos", "iostream error")


class WriteFailure(UserError):
    """Every rank raises it, and none is writing any more."""


@contextmanager
def writing_together(folder: Path, world: World) -> Iterator[None]:
    """After its first write, the block may wait for other ranks only at the end of another such block."""
    message = ""
    try:
        yield
    except WRITE_ERRORS as error:
        if not (message := explain_write_failure(error, folder)):
            raise
    if messages := list(filter(None, world.gather(message))):
        raise WriteFailure(messages[0])


def explain_write_failure(error: BaseException, folder: Path) -> str:
    """Empty for any other error. Each library that writes has its own way to report a full disk."""
    if isinstance(error, CheckpointException):
        error, _ = next(iter(error.failures.values()))
    cause: BaseException | None = error
    while cause is not None:
        if isinstance(cause, OSError) and cause.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
            return f"{folder} could not be written: the disk is full ({cause.strerror}). Free some space."
        cause = cause.__context__
    if any(sign in str(error) for sign in _SIGNS):
        return f"{folder} could not be written: the disk is full or failing ({first_line(error)}). Free some space."
    return ""
