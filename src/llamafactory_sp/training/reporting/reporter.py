"""Measuring the steps, and sending each log entry to the terminal, the log file and the callbacks."""

import logging
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager

from transformers.trainer_utils import speed_metrics

from llamafactory_sp.config.options import RunOptions, ShardingOptions
from llamafactory_sp.config.trainer import TrainerOptions
from llamafactory_sp.data.batching.packing import Packs
from llamafactory_sp.data.batching.shards import Shard
from llamafactory_sp.data.stream.dealing import Stream
from llamafactory_sp.data.stream.position import Progress
from llamafactory_sp.models.anatomy import Model
from llamafactory_sp.training.reporting.callbacks import Callbacks
from llamafactory_sp.training.reporting.expert_load import ExpertLoadMeter
from llamafactory_sp.training.reporting.log_file import LogFile
from llamafactory_sp.training.reporting.losses import LossTracker
from llamafactory_sp.training.reporting.overview import count_outside_embeddings
from llamafactory_sp.training.reporting.profiling import StepProfiler
from llamafactory_sp.training.reporting.progress import Clock, evaluation_line, progress_bar, show, training_line
from llamafactory_sp.training.reporting.sharing import SharingMeter
from llamafactory_sp.training.reporting.stream_log import StreamLog
from llamafactory_sp.training.reporting.throughput import ThroughputMeter
from llamafactory_sp.training.reporting.waiting import WaitMeter
from llamafactory_sp.training.setup.layout import Layout

logger = logging.getLogger(__name__)


class Reporter:
    """All ranks call each method together."""

    def __init__(
        self,
        packs: Packs | Stream | None,
        model: Model,
        run: RunOptions,
        trainer: TrainerOptions,
        sharding: ShardingOptions,
        layout: Layout,
        callbacks: Callbacks,
        charted: Mapping[str, str],
    ) -> None:
        """`packs` is the training data, if the run trains. `charted` is the objective's."""
        world = layout.world
        folder = trainer.folder
        self._layout = layout
        self._arguments = layout.arguments
        self._callbacks = callbacks
        self._state = callbacks.state
        self._charted = charted
        self._stream = packs if isinstance(packs, Stream) else None
        self._shows_lines = world.local_rank == 0 if trainer.log_on_each_node else world.rank == 0

        self.throughput = ThroughputMeter(world)
        self.waits = WaitMeter(model, world, is_shardable=layout.support.is_shardable)
        self.losses = LossTracker(world, packs)
        self._sharing = SharingMeter(world, layout.support.sharing_notice)
        self._expert_load = ExpertLoadMeter(model, world, sharding.expert_parallel_size)
        self._profiler = StepProfiler(world, folder, run.profile_steps, self.throughput.restart_clock)
        self._log_file = LogFile(folder, self._charted)
        self._stream_log = StreamLog(self._stream, folder) if self._stream and world.rank == 0 else None
        self._flops_per_token = 6 * count_outside_embeddings(model)

        self._clock = Clock(self._state)
        self._start_time = time.time()
        self._tokens_seen_before = self._state.num_input_tokens_seen
        self._samples = 0
        self._learning_rate = 0.0
        self.has_new_steps = False
        """Whether a step has been taken since the last entry."""

    @property
    def stream_progress(self) -> Progress | None:
        return self._stream.progress if self._stream else None

    @contextmanager
    def training(self) -> Iterator[None]:
        """Surround the training. The profile is written and the bar closed however it ends."""
        self._clock = Clock(self._state)
        self._start_time = time.time()
        if self._arguments.should_save:
            self._log_file.forget_after(self._state.global_step)
        with ExitStack() as self._at_the_end:
            self._at_the_end.callback(self._profiler.finish)
            yield
        if self._stream_log and self._arguments.save_strategy != "steps":  # or the last save has summed it up
            self._stream_log.sum_up()

    def begin_steps(self) -> None:
        step = self._state.global_step
        total = self._state.max_steps
        if step < total:
            logger.info("Starting step %d of %d.", step + 1, total)
        self._bar = self._at_the_end.enter_context(progress_bar("Training", total, self._arguments, done=step))
        self._at_the_end.enter_context(self.waits.watching())
        self._clock.begin_steps()
        self._profiler.begin(step, total)
        self.throughput.restart_clock()

    def begin_step(self, shards: Sequence[Shard]) -> None:
        """Count the work of the step that begins. It is all known on the host."""
        sums = self._layout.world.sum(
            sum(shard.trained_tokens for shard in shards),
            sum(shard.input_ids.numel() for shard in shards),
            sum(len(shard.members) for shard in shards if shard.rank == 0),  # every rank of a group lists them
        )
        tokens, padded_tokens, members = map(int, sums)
        self._samples += members
        self._state.total_flos += float(self._flops_per_token * padded_tokens)
        if self._arguments.include_num_input_tokens_seen == "all":
            self._state.num_input_tokens_seen += padded_tokens
        elif self._arguments.include_num_input_tokens_seen == "non_padding":
            self._state.num_input_tokens_seen += tokens
        self.throughput.count(shards, tokens)
        self._sharing.count(shards)
        self._expert_load.begin_step()
        if self._stream_log:
            self._stream_log.begin_step(self._state.global_step + 1)

    def finish_step(self, learning_rate: float) -> None:
        """Note the step that the state now counts. This waits for the device, and refuses a loss that is not finite."""
        self._learning_rate = learning_rate
        self.has_new_steps = True
        self.throughput.finish_step()
        self.waits.finish_step()
        self.losses.finish_step(self._state.global_step)
        self._profiler.finish_step(self._state.global_step)
        self._bar.update()

    def note_save(self) -> None:
        if self._stream_log:
            self._stream_log.sum_up()
        self.throughput.restart_clock()

    def log_steps(self, gradient_norm: float | None) -> None:
        """Log the means of the steps since the last entry."""
        entry = self.losses.drain()
        if gradient_norm is not None:
            entry["grad_norm"] = gradient_norm
        entry["learning_rate"] = self._learning_rate
        entry |= self.throughput.read()
        entry |= self.waits.read()
        entry |= self._sharing.read()
        entry |= self._expert_load.read()
        if self._arguments.include_num_input_tokens_seen != "no":
            tokens = self._state.num_input_tokens_seen - self._tokens_seen_before
            entry |= speed_metrics("train", self._start_time, num_tokens=tokens)
        self.has_new_steps = False
        self.log(entry)

    def training_metrics(self) -> dict[str, float]:
        """Return the figures of the steps that this process has taken."""
        steps = self.throughput.steps
        metrics = speed_metrics("train", self._start_time, num_samples=self._samples, num_steps=steps)
        metrics["total_flos"] = self._state.total_flos
        metrics["train_loss"] = self.losses.total_loss / max(steps, 1)
        return metrics

    def log(self, entry: dict[str, float]) -> None:
        """Record an entry everywhere. The epoch is added to it in place."""
        state = self._state
        entry["epoch"] = state.epoch
        if self._arguments.include_num_input_tokens_seen != "no":
            entry["num_input_tokens_seen"] = state.num_input_tokens_seen
        state.log_history.append(entry | {"step": state.global_step})
        if self._arguments.should_save:
            self._log_file.append(entry, state, self._clock)
        if self._shows_lines and "loss" in entry:
            show(training_line(entry, state, self._charted, self._clock))
        elif self._shows_lines and "eval_loss" in entry:
            show(evaluation_line(entry, state))
        self._callbacks.fire("on_log", logs=entry)
