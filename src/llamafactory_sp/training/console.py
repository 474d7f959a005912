"""What reaches the terminal: each message once, and users' text as text."""

import logging
import os
import re
import sys
from itertools import groupby
from typing import Any

from tqdm import tqdm

from llamafactory_sp.data.samples import IGNORED, Sample

# Control characters, the marks that reorder text, and halves of surrogate pairs.
_UNPRINTABLE = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")
_SHOWN_CHARACTERS = 1200
_SHOWN_RUNS = 16


def printable(text: str) -> str:
    return _UNPRINTABLE.sub(lambda match: match[0].encode("unicode_escape").decode(), text)


class _Handler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        prefix = "Warning: " if record.levelno == logging.WARNING else ""
        tqdm.write(prefix + printable(record.getMessage()), file=sys.stderr)


def set_up_logging() -> None:
    is_first_rank = os.environ.get("RANK", "0") == "0"
    logger = logging.getLogger("llamafactory_sp")
    logger.setLevel(logging.INFO if is_first_rank else logging.ERROR)
    if not logger.hasHandlers():
        logger.addHandler(_Handler())
    if not is_first_rank:
        from transformers.utils import logging as transformers_logging

        transformers_logging.set_verbosity_error()
        transformers_logging.disable_progress_bar()


def show_sample(sample: Sample, tokenizer: Any) -> str:
    """The labelled part stands between ⟦ and ⟧, and is green on a terminal."""
    coloured = "NO_COLOR" not in os.environ and (sys.stdout.isatty() or "FORCE_COLOR" in os.environ)
    opening, closing = ("\x1b[32m⟦", "⟧\x1b[0m") if coloured else ("⟦", "⟧")
    runs = []
    for is_labelled, pairs in groupby(zip(*map(list, sample), strict=True), key=lambda pair: pair[1] != IGNORED):
        text = tokenizer.decode([int(token) for token, _ in pairs], clean_up_tokenization_spaces=False)
        if len(text) > _SHOWN_CHARACTERS:
            half = _SHOWN_CHARACTERS // 2
            text = f"{text[:half]} [... {len(text) - 2 * half:,} characters ...] {text[-half:]}"
        runs.append(opening + printable(text) + closing if is_labelled else printable(text))
    if len(runs) > _SHOWN_RUNS:
        runs[_SHOWN_RUNS // 2 : -_SHOWN_RUNS // 2] = ["\n[... more turns ...]\n"]
    return "".join(runs)
