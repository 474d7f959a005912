"""What is said of a stream while it trains."""

import logging
from pathlib import Path

from transformers import TrainerCallback, TrainerControl, TrainerState, TrainingArguments

from llamafactory_sp.data.stream.dealing import Stream
from llamafactory_sp.training.reporting.skipped import add_skipped

logger = logging.getLogger(__name__)


class StreamLog(TrainerCallback):
    """For the first rank."""

    def __init__(self, stream: Stream, folder: Path) -> None:
        self._stream, self._folder = stream, folder
        self._passes = stream.progress.place.passes if stream.progress else 0

    def on_step_begin(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: object) -> None:
        add_skipped(self._stream, self._folder)
        assert self._stream.progress is not None
        if (passes := self._stream.progress.place.passes) > self._passes:
            self._passes = passes
            logger.info("The stream has ended, and step %d is in pass %d.", state.global_step + 1, passes + 1)

    def on_save(self, *args: object, **_: object) -> None:
        self._sum_up()

    def on_train_end(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: object) -> None:
        if args.save_strategy != "steps":  # which saves the last step
            self._sum_up()

    def _sum_up(self) -> None:
        for name, report in self._stream.reports:
            logger.info("%s, so far: %s", name, report.tally())
