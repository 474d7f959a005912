"""Bringing the windows from the reading process to the ranks."""

import logging
import pickle
from collections import deque
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from llamafactory_sp.data.batching.loader import Request
from llamafactory_sp.distributed.world import World
from llamafactory_sp.errors import UserError
from llamafactory_sp.tools.score.output import Output
from llamafactory_sp.tools.score.rows import Corpus
from llamafactory_sp.tools.score.windows import Window, WindowDealer, Work

logger = logging.getLogger(__name__)


class Skipping(NamedTuple):
    """The reader is still passing the rows that have lines already. Without word from it, the ranks would time out."""

    rows: int


class Dealt(NamedTuple):
    by_rank: list[Window]
    """It is empty at the end of the data."""
    warnings: list[str]
    """The warnings about all rows so far."""


def read_windows(corpus: Corpus, dealer: WindowDealer, output: Output) -> Iterator[Skipping | Dealt]:
    """Yield the windows of the rows that the output lacks. It runs in a process of its own."""
    yield from map(Skipping, corpus.skip_to(output.position.rows))
    if corpus.position != output.position:
        raise output.cannot_continue(
            [f"The first {output.position.rows:,} rows, or the datasets' names or entries, have changed."]
        )
    for by_rank in dealer.windows(corpus.encoded_rows()):
        yield Dealt(by_rank, corpus.warnings())
    yield Dealt([], corpus.warnings())


class Received(NamedTuple):
    window: Window
    sequences: list[np.ndarray]
    """For each micro-batch, the window's numbers of its sequences."""


class Feed:
    """One rank's end of the windows. All ranks make it together, and draw from `requests` in step."""

    def __init__(self, messages: Iterator[Skipping | Dealt] | None, world: World) -> None:
        """Wait for the first window, and so refuse bad data before the weights load. Only rank 0 has `messages`."""
        self._messages = messages
        self._world = world
        self.received: deque[Received] = deque()
        """The windows whose micro-batches have been drawn. A DataLoader draws them before their turn."""
        self.warnings: list[str] = []
        self._first = self._receive()
        if isinstance(self._first, UserError):
            raise self._first

    @property
    def is_empty(self) -> bool:
        return self._first is None

    def requests(self) -> Iterator[Request]:
        """Yield each window's micro-batches, and then None. If reading fails, the error comes last."""
        window = self._first
        while isinstance(window, Window):
            works: list[Work] = []
            for ranks, pickled in window.shares:
                works.append(pickle.loads(self._world.spread(pickled, ranks)))
            self.received.append(Received(window, [work.sequences for work in works]))
            yield from (work.micro_batch for work in works)
            window = self._receive()  # while the device still works on the last micro-batch
            yield None
        if window is not None:
            yield window

    def _receive(self) -> Window | UserError | None:
        """Return this rank's part of the next window, or None at the end of the data."""
        while True:
            received = self._world.scatter(self._next_by_rank())
            if not isinstance(received, Skipping):
                return received
            logger.info("Checked the first %s rows against their lines.", f"{received.rows:,}")

    def _next_by_rank(self) -> list[Window | Skipping | UserError | None]:
        if self._messages is None:
            return []
        try:
            message = next(self._messages)
        except UserError as error:
            return [error] * self._world.size
        if isinstance(message, Skipping):
            return [message] * self._world.size
        self.warnings = message.warnings
        return [*message.by_rank] or [None] * self._world.size
