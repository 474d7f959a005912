"""Running an iterator one item ahead in a process of its own, where it cannot hold up the thread that feeds a GPU."""

import multiprocessing
import os
import pickle
import signal
from collections.abc import Iterator
from contextlib import contextmanager
from typing import BinaryIO, TypeVar

from llamafactory_sp.distributed.workers import end_with_parent
from llamafactory_sp.errors import UserError

T = TypeVar("T")

_DIED = (
    "The process that reads the data has died. If it printed no error, it ran out of memory. "
    "For a stream, lower buffer_size."
)


@contextmanager
def read_ahead(items: Iterator[T]) -> Iterator[Iterator[T]]:
    """Iterate in a forked process, one item ahead.

    `items` has not started, and must not be drawn from beyond its end. The child inherits it, so nothing but its
    items is pickled.
    """
    reading, writing = os.pipe()
    with os.fdopen(reading, "rb") as source:
        with os.fdopen(writing, "wb") as sink:
            process = multiprocessing.get_context("fork").Process(target=_produce, args=(items, sink))
            process.start()
        try:
            yield _received(source)
        finally:
            process.kill()
            process.join()


def _produce(items: Iterator[object], sink: BinaryIO) -> None:
    end_with_parent()
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, signal.SIG_IGN)  # schedulers signal every process, and the rank must finish its step
    os.environ["TOKENIZERS_PARALLELISM"] = "false"  # the tokenizer's threads do not survive a fork
    os.register_at_fork(after_in_child=sink.close)  # or its workers would hide its death
    with sink:
        try:
            for item in items:
                pickle.dump(item, sink, pickle.HIGHEST_PROTOCOL)
                sink.flush()
                del item  # before the next one is made
        except UserError as error:
            pickle.dump(error, sink)


def _received(source: BinaryIO) -> Iterator[T]:
    while True:
        yield _next_item(source)


def _next_item(source: BinaryIO) -> T:  # type: ignore[type-var]  # whatever the child sent
    try:
        item = pickle.load(source)
    except (EOFError, pickle.UnpicklingError):
        raise UserError(_DIED) from None
    if isinstance(item, UserError):
        raise item
    return item
