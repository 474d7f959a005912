"""What reaches the terminal: each message once, and users' text as text."""

import logging
import os
import re
import socket
import sys
import traceback
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stderr, redirect_stdout, suppress
from itertools import groupby
from pathlib import Path
from typing import TextIO, cast

from tqdm import tqdm
from transformers import PreTrainedTokenizerFast

from llamafactory_sp.data.samples.sample import IGNORED, Sample
from llamafactory_sp.data.storage.folders import writing_to
from llamafactory_sp.distributed.placement import is_first_rank
from llamafactory_sp.distributed.world import World
from llamafactory_sp.errors import UserError

# Control characters, the marks that reorder text, and halves of surrogate pairs.
_UNPRINTABLE = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")
_REPEATED_TOKEN = re.compile(r"(<[^<>\s]{1,30}>)\1{3,}")  # as an image's placeholders are
_SHOWN_CHARACTERS = 1200
_SHOWN_RUNS = 16


def printable(text: str) -> str:
    """Escape the characters that would control a terminal."""
    return _UNPRINTABLE.sub(lambda match: match[0].encode("unicode_escape").decode(), text)


class _Handler(logging.Handler):
    """The terminal hears the first rank. The others write to their own logs, if they have any."""

    def emit(self, record: logging.LogRecord) -> None:
        line = printable(record.getMessage())
        if record.levelno == logging.WARNING:
            line = f"Warning: {line}"
        if is_first_rank():
            # Forked workers share the lock of tqdm, and one that is killed while it logs would hold it for ever.
            tqdm.write(line, file=sys.stderr, nolock=True)
        elif isinstance(sys.stderr, _Copying):
            print(line, file=sys.stderr.file)


def set_up_logging() -> None:
    logger = logging.getLogger("llamafactory_sp")
    logger.setLevel(logging.INFO)
    if not logger.hasHandlers():
        logger.addHandler(_Handler())
    if not is_first_rank():
        from transformers.utils import logging as transformers_logging

        transformers_logging.set_verbosity_error()
        transformers_logging.disable_progress_bar()


class _Copying:
    """A stream that also writes to a file."""

    def __init__(self, stream: TextIO, file: TextIO) -> None:
        self._stream = stream
        self.file = file

    def write(self, text: str) -> int:
        if not text.startswith("\r"):  # a progress bar drawing itself again
            with suppress(OSError, ValueError):
                self.file.write(text)
        return self._stream.write(text)

    def __getattr__(self, name: str) -> object:
        return getattr(self._stream, name)


@contextmanager
def rank_log(folder: str | None, world: World) -> Iterator[None]:
    """Copy what this rank prints, and the error that ends it, to its file in `folder`."""
    if folder is None:
        yield
        return
    path = Path(folder).expanduser()
    with world.together(), writing_to(path, "log_dir"):
        file = (path / f"rank-{world.rank}.log").open("a", buffering=1, encoding="utf-8", errors="backslashreplace")
    stdout = cast(TextIO, _Copying(sys.stdout, file))
    stderr = cast(TextIO, _Copying(sys.stderr, file))
    with file, redirect_stdout(stdout), redirect_stderr(stderr):
        print(f"Rank {world.rank} of {world.size}: process {os.getpid()} on {socket.gethostname()}.", file=file)
        try:
            yield
        except Exception as error:
            print(f"Error: {error}" if isinstance(error, UserError) else traceback.format_exc(), file=file)
            raise


def show_sample(sample: Sample, tokenizer: PreTrainedTokenizerFast) -> str:
    """Return the sample's text. The labelled part stands between ⟦ and ⟧, and is green on a terminal."""
    if sample.rejected_from:
        chosen, rejected = (show_sample(half, tokenizer) for half in sample.sequences())
        return f"[chosen]\n{chosen}\n[rejected]\n{rejected}"
    if sample.tree:
        count = sample.sequence_count
        first = show_sample(sample.sequence(0), tokenizer)
        last = show_sample(sample.sequence(count - 1), tokenizer)
        return f"[answer 1 of {count}]\n{first}\n[answer {count} of {count}]\n{last}"

    runs = []
    tokens_and_labels = zip(sample.input_ids, sample.labels, strict=True)
    for is_labelled, pairs in groupby(tokens_and_labels, key=lambda pair: pair[1] != IGNORED):
        tokens = [int(token) for token, _ in pairs]
        text = printable(_shortened(str(tokenizer.decode(tokens, clean_up_tokenization_spaces=False))))
        runs.append(_marked(text) if is_labelled else text)
    if len(runs) > _SHOWN_RUNS:
        half = _SHOWN_RUNS // 2
        runs[half:-half] = ["\n[... more turns ...]\n"]
    return "".join(runs)


def _shortened(text: str) -> str:
    text = _REPEATED_TOKEN.sub(lambda run: f"{run[1]} x {len(run[0]) // len(run[1])} ", text)
    if len(text) <= _SHOWN_CHARACTERS:
        return text
    half = _SHOWN_CHARACTERS // 2
    return f"{text[:half]} [... {len(text) - 2 * half:,} characters ...] {text[-half:]}"


def _marked(text: str) -> str:
    has_colour = "NO_COLOR" not in os.environ and (sys.stdout.isatty() or "FORCE_COLOR" in os.environ)
    return f"\x1b[32m⟦{text}⟧\x1b[0m" if has_colour else f"⟦{text}⟧"
