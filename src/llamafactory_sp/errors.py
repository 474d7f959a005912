"""The errors that users can fix, and the wording that their messages share."""

from collections.abc import Iterable
from difflib import get_close_matches

MISTAKE = 2
"""The exit status after a UserError."""


class UserError(Exception):
    """A mistake in the options, the data or the launch. The message gives the value, the cause and the remedy."""


class RankError(UserError):
    """An error that one rank met in the middle of work, such as a full disk. The other ranks cannot be told."""


class DataError(UserError):
    """A micro-batch could not be loaded. Every rank raises it between two passes, so the run can still be saved."""


class Stopped(SystemExit):
    """A signal asked the run to stop, and it has saved a checkpoint."""

    def __init__(self, signal: int, message: str) -> None:
        self.status = 128 + signal  # as a shell reports a process that the signal killed
        self.message = message
        super().__init__(self.status)


def refuse(problems: Iterable[str]) -> None:
    """Report every problem at once, so that users do not meet them one launch at a time."""
    message = "\n".join(problems)
    if message:
        raise UserError(message)


def nearest_hint(name: str, choices: Iterable[str]) -> str:
    """Return a sentence, with a leading space, that offers the closest choice. It is empty if none is close."""
    matches = get_close_matches(name, list(choices), n=1)
    return f" Did you mean {matches[0]}?" if matches else ""


def first_line(error: BaseException) -> str:
    """Return the first line of a library's error, for quoting inside ours. Without a message, return its type."""
    lines = str(error).strip().splitlines()
    return lines[0] if lines else type(error).__name__


def counted(count: int, noun: str) -> str:
    """Return a count with its noun, such as "1 row" or "2,000 rows"."""
    ending = "" if count == 1 else "s"
    return f"{count:,} {noun}{ending}"


def either(choices: Iterable[object]) -> str:
    """Return the choices as a phrase, such as "1, 2 or 4"."""
    *others, last = map(str, choices)
    return f"{', '.join(others)} or {last}" if others else last
