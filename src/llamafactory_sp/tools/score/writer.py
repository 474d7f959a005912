"""Making and appending a window's lines in a process of its own, since all ranks would wait for the first to do it."""

import pickle
import signal
from collections.abc import Iterator, Sequence
from concurrent.futures import BrokenExecutor
from contextlib import contextmanager

from llamafactory_sp.distributed.workers import WorkerPool
from llamafactory_sp.errors import UserError
from llamafactory_sp.tools.score.lines import LineFormat, Scores
from llamafactory_sp.tools.score.output import Output
from llamafactory_sp.tools.score.windows import Window


class Writer:
    def __init__(self, pool: WorkerPool, output: Output) -> None:
        self._pool = pool
        # A first task forks the process now, before the weights load.
        self._latest = pool.submit(_unchanged, output)

    def write(self, window: Window, parts: Sequence[Scores]) -> None:
        """Start on a window, once the one before it is on the disk."""
        self._latest = self._pool.submit(_append, self.wait(), window._replace(shares=[]), parts)

    def wait(self) -> Output:
        """Return the output once all windows are in it, or raise what went wrong."""
        try:
            return self._latest.result()
        except BrokenExecutor:
            raise UserError("The process that writes the lines has died. Run the command again to continue.") from None


@contextmanager
def writing(output: Output, line_format: LineFormat) -> Iterator[Writer]:
    """Yield a writer. If the block fails, the window that is being written is still finished."""
    output.drop_unfinished_lines()
    with WorkerPool(1, _start_worker, (line_format,)) as pool:
        yield Writer(pool, output)


_line_format: LineFormat


def _start_worker(line_format: LineFormat) -> None:
    global _line_format
    _line_format = line_format
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C reaches every process, and this one ends with its rank


def _unchanged(output: Output) -> Output:
    return output


def _append(output: Output, window: Window, parts: Sequence[Scores]) -> Output:
    return output.append(_line_format.lines(pickle.loads(window.pickled_rows), parts), window.end)
