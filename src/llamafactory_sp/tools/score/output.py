"""The file of lines, and the progress file beside it that lets a killed job continue.

Before lines are appended, the progress file says how the output will end without them and with them. So after a kill
at any moment the output either has all of those lines, or a start of them that can be dropped. Any other content has
been written by someone else, and is left alone.
"""

import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field, replace
from datetime import date
from pathlib import Path
from typing import BinaryIO, Self

from pydantic import TypeAdapter, ValidationError

from llamafactory_sp.config.files import read_json_object
from llamafactory_sp.errors import UserError
from llamafactory_sp.tools.score.rows import Position
from llamafactory_sp.tools.score.settings import Settings
from llamafactory_sp.training.checkpoints.lock import take_lock

FORMAT_VERSION = 1
_EXCERPT_BYTES = 512
_SUFFIXES = (".jsonl", ".ndjson", ".json")


@dataclass(frozen=True)
class _Mark:
    """The end of a line of the output."""

    position: Position = field(default_factory=Position)
    size: int = 0
    ending: str = ""
    """The last bytes before it, in hexadecimal."""

    def is_in(self, file: BinaryIO) -> bool:
        ending = bytes.fromhex(self.ending)
        file.seek(self.size - len(ending))
        return file.read(len(ending)) == ending


@dataclass(frozen=True)
class _Progress:
    format_version: int
    settings: Settings
    day: date
    before: _Mark
    after: _Mark
    opening: str
    """The first bytes between the two marks, in hexadecimal."""

    def mark_in(self, file: BinaryIO) -> _Mark | None:
        """Return up to where the file is whole, or None if it is not the file that this describes."""
        size = file.seek(0, os.SEEK_END)
        if size == self.after.size and self.after.is_in(file):
            return self.after
        if self.before.size <= size < self.after.size and self.before.is_in(file):
            opening = bytes.fromhex(self.opening)
            if opening.startswith(file.read(len(opening))):
                return self.before
        return None


@dataclass(frozen=True)
class Output:
    """The output as far as it is whole. It holds no open file, so another process can append to it."""

    path: Path
    settings: Settings = field(default_factory=Settings)
    day: date = field(default_factory=date.today)
    """The day on which the scoring began, which templates may print."""
    mark: _Mark = field(default_factory=_Mark)

    @property
    def position(self) -> Position:
        return self.mark.position

    def with_settings(self, settings: Settings) -> Self:
        """Return the output for this job, or refuse it if its lines were made in another way."""
        problems = list(self.settings.differences(settings))
        if self.position.rows and problems:
            raise self.cannot_continue(problems)
        return replace(self, settings=settings)

    def cannot_continue(self, problems: list[str]) -> UserError:
        listed = [f"  {problem}" for problem in problems]
        remedy = "Restore that, or else delete the file or choose another --output."
        return UserError("\n".join([f"{self.path} has lines that this job cannot continue:", *listed, remedy]))

    def drop_unfinished_lines(self) -> None:
        with _writing(self.path):
            if self.path.stat().st_size > self.mark.size:
                os.truncate(self.path, self.mark.size)

    def append(self, lines: bytes, end: Position) -> Self:
        """Add the lines of the rows up to `end`, and return the longer output once they are on the disk."""
        after = _Mark(end, self.mark.size + len(lines), lines[-_EXCERPT_BYTES:].hex())
        progress = _Progress(FORMAT_VERSION, self.settings, self.day, self.mark, after, lines[:_EXCERPT_BYTES].hex())
        progress_path = _progress_path(self.path)
        draft = progress_path.with_name(f".{progress_path.name}.unfinished")
        with _writing(self.path):
            if not self.path.exists() or self.path.stat().st_size != self.mark.size:
                raise UserError(
                    f"{self.path} was moved or changed while `score` wrote it. Put it back, and run the command again."
                )
            _write_durably(draft, "wb", TypeAdapter(_Progress).dump_json(progress, indent=2))
            draft.replace(progress_path)
            _write_durably(self.path, "ab", lines)
        return replace(self, mark=after)


@contextmanager
def holding_output(path: Path) -> Iterator[Output]:
    """Lock the file against other jobs, and find how far it is whole. Nothing in it is changed yet."""
    if path.suffix.lower() not in _SUFFIXES or (path.exists() and not path.is_file()):
        raise UserError(
            f"--output {path} must be a plain file of JSON lines, since a killed job reads it again to continue. "
            "Give a name such as scores.jsonl."
        )
    with ExitStack() as stack:
        with _writing(path):
            path.parent.mkdir(parents=True, exist_ok=True)
            if not take_lock(path.with_name(f".{path.name}.lock"), stack):
                raise UserError(f"Another job is writing {path}. Choose another --output, or stop that job.")
            if not path.exists():
                stack.callback(_remove_if_empty, path)
            with path.open("a+b") as file:
                output = _found_output(file, path)
        yield output


def _remove_if_empty(path: Path) -> None:
    if path.exists() and path.stat().st_size == 0:
        path.unlink()


def _found_output(file: BinaryIO, path: Path) -> Output:
    progress_path = _progress_path(path)
    progress = _read_progress(progress_path) if progress_path.exists() else None
    if file.seek(0, os.SEEK_END) == 0:
        return Output(path)
    if progress is None:  # it may be the user's data, so deleting it is no advice to give
        raise UserError(
            f"{path} exists, and no {progress_path.name} beside it shows that `score` wrote it. "
            "Choose another --output."
        )
    mark = progress.mark_in(file)
    if mark is None:
        raise UserError(f"{path} has been changed since `score` wrote it. Choose another --output, or delete the file.")
    return Output(path, progress.settings, progress.day, mark)


def _progress_path(path: Path) -> Path:
    return path.with_name(f"{path.name}.progress")


def _read_progress(path: Path) -> _Progress:
    try:
        stored = read_json_object(path)
        progress = TypeAdapter(_Progress).validate_python(stored)
    except (UserError, ValidationError):
        progress = None
    if progress is None or progress.format_version != FORMAT_VERSION:
        raise UserError(
            f"{path} is not a progress file that this release of `score` can read. Choose another --output."
        )
    return progress


def _write_durably(path: Path, mode: str, content: bytes) -> None:
    with path.open(mode) as file:
        file.write(content)
        file.flush()
        os.fsync(file.fileno())


@contextmanager
def _writing(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise UserError(f"{path} cannot be written: {error.strerror}. Mend that, or choose another --output.") from None
