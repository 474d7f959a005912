"""The error that users can fix, and the wording that its messages share."""

from collections.abc import Iterable
from difflib import get_close_matches

MISTAKE = 2
"""The exit status after a UserError."""


class UserError(Exception):
    """A mistake in the options, the data or the launch. The message gives the value, the cause and the remedy."""


class RankError(UserError):
    """One that a single rank met in the middle of work, such as a full disk. The others cannot be told."""


class DataError(UserError):
    """A micro-batch could not be loaded. Every rank raises it between two passes, so the run can still be saved."""


class Stopped(SystemExit):
    """A signal asked the run to stop, and it has saved a checkpoint."""

    def __init__(self, signal: int, message: str) -> None:
        super().__init__(128 + signal)
        self.status, self.message = 128 + signal, message


def refuse(problems: Iterable[str]) -> None:
    """Report every problem at once, so that users do not meet them one launch at a time."""
    if message := "\n".join(problems):
        raise UserError(message)


def nearest_hint(name: str, choices: Iterable[str]) -> str:
    """A sentence, with a leading space, that offers the closest choice; empty if none is close."""
    matches = get_close_matches(name, list(choices), n=1)
    return f" Did you mean {matches[0]}?" if matches else ""


def first_line(error: BaseException) -> str:
    """The gist of a library's error, for quoting inside ours."""
    return next(iter(str(error).strip().splitlines()), type(error).__name__)


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"
