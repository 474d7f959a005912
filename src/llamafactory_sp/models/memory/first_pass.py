"""Work that a checkpointed function does in its first pass only. Its recomputation is handed the same results."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import TypeVar, cast

R = TypeVar("R")


class FirstPass:
    """The results of `once` within one call of a checkpointed function, in their order."""

    def __init__(self) -> None:
        self._results: list[object] = []
        self._next_number = 0

    @contextmanager
    def running(self) -> Iterator[None]:
        """Surround the function's first pass with this, and then each recomputation."""
        self._next_number = 0
        token = _current.set(self)
        try:
            yield
        finally:
            _current.reset(token)

    def next_result(self, compute: Callable[[], R]) -> R:
        if self._next_number == len(self._results):
            self._results.append(compute())
        result = self._results[self._next_number]
        self._next_number += 1
        return cast(R, result)


# The model's own code stands between a layer and its parts, so they cannot be handed this as an argument.
_current: ContextVar[FirstPass | None] = ContextVar("first_pass", default=None)


def once(compute: Callable[[], R]) -> R:
    """Return what `compute` gives, or in a recomputation what it gave. That is held until then, so keep it small."""
    first_pass = _current.get()
    if first_pass is None:
        return compute()
    return first_pass.next_result(compute)
