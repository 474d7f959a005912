"""What the first rank says of a stream while it trains."""

import logging
from pathlib import Path

from llamafactory_sp.data.stream.dealing import Stream
from llamafactory_sp.training.reporting.skipped import add_skipped

logger = logging.getLogger(__name__)


class StreamLog:
    def __init__(self, stream: Stream, folder: Path) -> None:
        self._stream = stream
        self._folder = folder
        self._passes = stream.progress.place.passes if stream.progress else 0

    def begin_step(self, step: int) -> None:
        """List the rows that were skipped on the way to this step, and say if the stream has started again."""
        add_skipped(self._stream, self._folder)
        assert self._stream.progress is not None
        passes = self._stream.progress.place.passes
        if passes > self._passes:
            self._passes = passes
            logger.info("The stream has ended, and step %d is in pass %d.", step, passes + 1)

    def sum_up(self) -> None:
        for name, report in self._stream.reports:
            logger.info("%s, so far: %s", name, report.tally())
