"""The training loop. `Loop.step` is one whole optimizer step.

To the engine every rank is an ordinary data-parallel rank. Only the loader and the loss scale know that groups of
ranks share each micro-batch.
"""

from functools import partial
from itertools import islice

import numpy as np
import torch
from accelerate.utils.memory import clear_device_cache
from torch import Tensor
from transformers import TrainerControl
from transformers.trainer_utils import TrainerMemoryTracker

from llamafactory_sp.data.batching.loader import Place
from llamafactory_sp.data.batching.packing import Packs
from llamafactory_sp.data.batching.shards import Shard
from llamafactory_sp.data.stream.dealing import Stream
from llamafactory_sp.devices.phases import phase
from llamafactory_sp.errors import DataError
from llamafactory_sp.training.checkpoints.best import note_if_best
from llamafactory_sp.training.checkpoints.early_stopping import has_stopped_improving
from llamafactory_sp.training.checkpoints.saving import Checkpointer
from llamafactory_sp.training.checkpoints.schedule import is_evaluation_owed, metric_name
from llamafactory_sp.training.checkpoints.stopping import StopSignals
from llamafactory_sp.training.engines.prepared import PreparedModel
from llamafactory_sp.training.evaluation import Evaluator
from llamafactory_sp.training.feeding import Feeder
from llamafactory_sp.training.reporting.callbacks import Callbacks
from llamafactory_sp.training.reporting.reporter import Reporter
from llamafactory_sp.training.setup.layout import Layout
from llamafactory_sp.training.stages.stage import Objective


class Loop:
    """Trains and evaluates a prepared model. All ranks call each method together."""

    def __init__(
        self,
        *,
        prepared: PreparedModel,
        objective: Objective,
        layout: Layout,
        feeder: Feeder,
        evaluator: Evaluator,
        checkpointer: Checkpointer,
        reporter: Reporter,
        callbacks: Callbacks,
        patience: int | None,
    ) -> None:
        """`patience` is the number of evaluations without improvement after which training stops."""
        self.prepared = prepared
        self.objective = objective
        self.layout = layout
        self.feeder = feeder
        self.evaluator = evaluator
        self.checkpointer = checkpointer
        self.reporter = reporter
        self.callbacks = callbacks
        self.state = callbacks.state
        self._arguments = layout.arguments
        self._patience = patience
        self.signals = StopSignals(layout.world)
        # The tracker names its figures after the method that calls it: `__init__`, `train` or `evaluate`.
        self._memory = TrainerMemoryTracker(layout.arguments.skip_memory_metrics)
        self._memory.start()
        callbacks.fire("on_init_end")
        self._memory.stop_and_update_metrics()

    @property
    def _control(self) -> TrainerControl:
        """What is due next. The options' schedules and the user's callbacks both set it."""
        return self.callbacks.control

    def train(self, packs: Packs | Stream) -> dict[str, float]:
        """Train from the state's step to the last one, and return the figures of the whole run."""
        self._memory.start()
        with self.reporter.training():
            self._begin_training()
            try:
                self._train_epochs(packs)
            except DataError as error:  # every rank raises it between two passes, so the model is sound
                if self.checkpointer.saved_step < self.state.global_step:
                    self._save()
                raise self.checkpointer.explain_data_error(error) from None

        metrics = self.reporter.training_metrics()
        self._memory.stop_and_update_metrics(metrics)
        self.reporter.log(metrics)
        if self._arguments.load_best_model_at_end:
            self.checkpointer.load_best_weights()
        self.callbacks.fire("on_train_end")
        return metrics

    def _begin_training(self) -> None:
        self.callbacks.fire("on_train_begin")
        self.objective.prepare(self.prepared.wrapped)
        if self.checkpointer.resumed:
            self._stop_unless_improving()
            # A signal makes a run save at once, without the evaluation that was due at that step.
            if is_evaluation_owed(self._arguments, self.state):
                self._evaluate_and_compare()
        if self._arguments.eval_on_start:
            self.evaluate()
        self.reporter.begin_steps()

    def _train_epochs(self, packs: Packs | Stream) -> None:
        """A stream is one epoch, as long as the whole run."""
        loader = self.layout.loader(packs, "train")
        self.callbacks.handler.train_dataloader = loader
        accumulation = self._arguments.gradient_accumulation_steps
        steps_per_epoch = len(loader) // accumulation
        epoch, steps_done = divmod(self.state.global_step, steps_per_epoch)
        if self._arguments.ignore_data_skip:
            steps_done = 0

        while self.state.global_step < self.state.max_steps and not self._control.should_training_stop:
            self.callbacks.fire("on_epoch_begin")
            micro_batches = loader.read_epoch(Place(epoch, steps_done))
            steps_left = self.state.max_steps - self.state.global_step
            self.feeder.begin_epoch(islice(micro_batches, steps_left * accumulation))
            for step_in_epoch in range(steps_done, steps_per_epoch):
                shards = self.feeder.take_step(accumulation)
                if isinstance(packs, Stream):
                    packs.begin_step()
                self.step(shards)
                self.state.epoch = epoch + (step_in_epoch + 1) / steps_per_epoch
                self.callbacks.fire("on_step_end")
                self._leave_if_signalled()
                self._log_evaluate_and_save()
                if self._control.should_epoch_stop or self._control.should_training_stop:
                    break
            self.callbacks.fire("on_epoch_end")
            self._log_evaluate_and_save()
            epoch += 1
            steps_done = 0
            if epoch >= self.state.num_train_epochs:  # callbacks may have cut epochs short
                break

    def step(self, shards: list[Shard]) -> None:
        """Take one optimizer step. `shards` holds this rank's part of each micro-batch."""
        prepared = self.prepared
        own_count = sum(self.objective.count(shard) for shard in shards)
        count = int(self.layout.world.sum(own_count)[0])  # the labelled tokens or the pairs of the whole step
        self.reporter.begin_step(shards)
        self.callbacks.fire("on_step_begin")
        self._seed_dropout()
        prepared.set_training(True)

        # Nothing in this loop makes the host wait for the device.
        for number, shard in enumerate(shards, start=1):
            is_last = number == len(shards)
            with prepared.accumulating(is_last=is_last):
                loss = self.compute_loss(shard, count)
                self.feeder.load_ahead()  # while the device works through the forward pass
                self._empty_cache_if_due()
                with phase("backward"):
                    prepared.backward(loss)
            del loss  # its graph holds the ring's buffers on the device
            if not is_last:
                self.callbacks.fire("on_substep_end")

        prepared.clip_gradients()
        self.callbacks.fire("on_pre_optimizer_step")
        with phase("optimizer step"):
            prepared.step_optimizer()
        self.callbacks.fire("on_optimizer_step")
        learning_rate = prepared.learning_rate()
        prepared.step_schedule()
        prepared.wrapped.zero_grad()

        self.state.global_step += 1
        self.reporter.finish_step(learning_rate)
        if budget := self.layout.recomputation.budget:
            budget.finish_step(was_skipped=prepared.was_step_skipped)

    def compute_loss(self, shard: Shard, count: int) -> Tensor:
        """Run the forward pass, and return the loss to differentiate. `count` divides the whole step's sums."""
        with phase("loading the batch"):
            shard = shard.to(self._arguments.device)
        with phase("forward"), self.reporter.waits.forward_pass():
            forward = partial(self.layout.run_model, self.prepared.wrapped, shard)
            sums = self.objective.sums(shard, forward)
        shares = {name: total / max(count, 1) for name, total in sums.items()}
        self.reporter.losses.add(shares, shard.members)
        # The engines average gradients over the ranks, and we want their sum.
        return shares["loss"] * self.layout.world.size

    def _seed_dropout(self) -> None:
        """Seed by step and rank, so that ranks differ and a resumed run needs no saved random state."""
        seeds = np.random.SeedSequence([self._arguments.seed, self.state.global_step, self.layout.world.rank])
        torch.manual_seed(int(seeds.generate_state(1)[0]))

    def _empty_cache_if_due(self) -> None:
        interval = self._arguments.torch_empty_cache_steps
        if interval and self.state.global_step % interval == 0:
            clear_device_cache()

    def _leave_if_signalled(self) -> None:
        """After SIGTERM or Ctrl-C on any rank, save and raise `Stopped` on all of them."""
        if not self.signals.has_any_rank_received(self.state.global_step):
            return
        self._log_if_due()
        self._save()
        self.signals.leave(self.checkpointer.explain_stop())

    def _log_evaluate_and_save(self) -> None:
        self._log_if_due()
        if self._control.should_evaluate:
            self._evaluate_and_compare()
        if self._control.should_save:
            self._save()

    def _log_if_due(self) -> None:
        if self._control.should_log and self.reporter.has_new_steps:
            self.reporter.log_steps(self.prepared.gradient_norm())

    def evaluate(self) -> dict[str, float]:
        """Evaluate the model as it is now, log the figures and return them."""
        self._memory.start()
        metrics = self.evaluator.evaluate()
        self.reporter.log(metrics)
        self.callbacks.fire("on_evaluate", metrics=metrics)
        self._memory.stop_and_update_metrics(metrics)
        self.reporter.throughput.restart_clock()
        return metrics

    def _evaluate_and_compare(self) -> None:
        """Evaluate, and act on the result: for the learning rate, for stopping early and for the best checkpoint."""
        metrics = self.evaluate()
        self._stop_unless_improving()
        if self._arguments.metric_for_best_model is None:
            return
        value = metrics[metric_name(self._arguments)]
        self.prepared.step_schedule_by_metric(value)
        if not note_if_best(value, self.state, self._arguments):
            return
        if self.state.global_step == self.checkpointer.saved_step:
            self.state.best_model_checkpoint = str(self.checkpointer.saved)
        elif self._arguments.load_best_model_at_end or self._arguments.save_strategy == "best":
            # Even between two of `save_steps`, or else a worse step would be loaded at the end.
            self._control.should_save = True

    def _stop_unless_improving(self) -> None:
        if self._patience and not self._control.should_training_stop:
            self._control.should_training_stop = has_stopped_improving(self.state, self._arguments, self._patience)

    def _save(self) -> None:
        self.checkpointer.save(self.reporter.losses.unlogged, self.reporter.stream_progress)
        self.callbacks.fire("on_save")
        self.reporter.note_save()
