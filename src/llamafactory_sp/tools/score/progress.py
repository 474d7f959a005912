"""How far `score` has come: a bar on a terminal, and now and then a line for a scheduler's log."""

import logging
import time
from datetime import timedelta

from transformers import TrainingArguments

from llamafactory_sp.training.reporting.progress import progress_bar

logger = logging.getLogger(__name__)

_SECONDS_BETWEEN_LINES = 30


class Progress:
    def __init__(self, done: int, expected: int, arguments: TrainingArguments) -> None:
        """`done` rows have lines already, of about `expected`."""
        self._first_row = done
        self._rows = done
        self._expected = expected
        self._bar = progress_bar("Scoring", expected, arguments, done=done)
        self._start = time.monotonic()
        self._next_line = self._start

    def advance_to(self, rows: int) -> None:
        self._expected = max(self._expected, rows)
        self._bar.total = self._expected
        self._bar.update(rows - self._rows)
        self._rows = rows
        now = time.monotonic()
        if now < self._next_line or rows == self._first_row:
            return
        self._next_line = now + _SECONDS_BETWEEN_LINES
        rate = (rows - self._first_row) / (now - self._start)
        left = timedelta(seconds=round((self._expected - rows) / rate))
        logger.info("%s", f"Scored {rows:,} of about {self._expected:,} rows, {rate:,.1f} rows/s, {left} left.")

    def close(self) -> None:
        self._bar.close()
