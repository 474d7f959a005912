"""transformers' Trainer, taught that a group of ranks shares each micro-batch.

To DDP every rank is an ordinary data-parallel rank. Only the loader and the loss scale know about groups.
"""

from collections.abc import Iterator
from functools import partial
from itertools import islice
from typing import Any, cast

import numpy as np
import torch
from accelerate import Accelerator
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.utils.data import DataLoader
from transformers import TrainerCallback, TrainerControl, TrainerState, TrainingArguments
from transformers.trainer_utils import EvalLoopOutput, TrainOutput

from llamafactory_sp.config.options import Options
from llamafactory_sp.data.batching.loader import ShardLoader
from llamafactory_sp.data.batching.packing import Packs
from llamafactory_sp.data.batching.shards import Shard, agree_on_shards
from llamafactory_sp.data.prepare import PreparedData
from llamafactory_sp.data.stream.dealing import Stream
from llamafactory_sp.devices.phases import phase
from llamafactory_sp.errors import DataError, UserError
from llamafactory_sp.models.anatomy import Model, without_adapter
from llamafactory_sp.models.memory.recomputation import Recomputation
from llamafactory_sp.training.checkpoints.trainer import CheckpointingTrainer
from llamafactory_sp.training.engines.loraplus import split_by_rate
from llamafactory_sp.training.evaluation import Evaluation, Totals
from llamafactory_sp.training.reporting.log_file import LogFile
from llamafactory_sp.training.reporting.losses import LossTracker
from llamafactory_sp.training.reporting.positions import by_step, write_positions
from llamafactory_sp.training.reporting.profiling import StepProfiler
from llamafactory_sp.training.reporting.sharing import SharingMeter
from llamafactory_sp.training.reporting.throughput import ThroughputMeter
from llamafactory_sp.training.setup.layout import Layout
from llamafactory_sp.training.stages import STAGES
from llamafactory_sp.training.stages.stage import Objective


class _StepHooks(TrainerCallback):
    def __init__(self, model: Model, recomputation: Recomputation, accelerator: Accelerator) -> None:
        self._model, self._recomputation, self._accelerator = without_adapter(model), recomputation, accelerator

    def on_train_begin(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: object
    ) -> None:
        state.compute_steps(args, state.max_steps)  # or a checkpoint's save_steps and the like would win over ours
        # The Trainer has turned checkpointing on, and with it a backward pass through frozen layers, which only
        # reentrant checkpoints need.
        self._model.disable_input_require_grads()
        self._recomputation.connect(self._model)

    def on_step_begin(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: object) -> None:
        """Seeds dropout, so that ranks differ and a resumed run needs no saved random state."""
        seeds = np.random.SeedSequence([args.seed, state.global_step, args.process_index])
        torch.manual_seed(int(seeds.generate_state(1)[0]))

    def on_step_end(self, *args: object, **_: object) -> None:
        if budget := self._recomputation.budget:
            budget.finish_step(was_skipped=self._accelerator.optimizer_step_was_skipped)


class ShardTrainer(CheckpointingTrainer):
    loss_is_scaled_for_ga = True
    model: Model
    train_dataset: Packs | Stream
    eval_dataset: Packs

    def __init__(
        self, model: Model, data: PreparedData, layout: Layout, objective: Objective, options: Options
    ) -> None:
        self._options, log = options, LogFile(options.trainer.folder, STAGES[options.run.stage].charted)
        self.layout: Layout = layout
        self.objective: Objective = objective
        saved, callbacks = layout.description.tokenisation.to_save(), [log, *objective.callbacks]
        trained = data.train if layout.arguments.do_train else None
        super().__init__(model, layout.arguments, None, trained, data.eval, saved, callbacks=callbacks)
        self.stream = trained if isinstance(trained, Stream) else None
        self._trained_samples = 0
        self.shards_in_work: list[Shard] = []
        self.throughput, self.losses = ThroughputMeter(layout.world), LossTracker(layout.world, self.train_dataset)
        self.sharing = SharingMeter(layout.world, layout.support.sharing_notice)
        objective.connect(self)
        for callback in (self.throughput, self.losses, _StepHooks(model, layout.recomputation, self.accelerator)):
            self.add_callback(callback)

    def train(self, *args: Any, **settings: Any) -> TrainOutput:
        steps = self._options.run.profile_steps
        if not steps:
            return super().train(*args, **settings)
        folder = self._options.trainer.folder
        profiler = StepProfiler(self, self.layout.world, folder, steps, on_written=self.throughput.restart_clock)
        self.add_callback(profiler)
        try:
            return super().train(*args, **settings)
        finally:
            profiler.finish()

    def create_accelerator_and_postprocess(self) -> None:
        super().create_accelerator_and_postprocess()
        self.layout.engine.adapt(self)

    def get_train_dataloader(self) -> ShardLoader:
        return self.layout.loader(self.train_dataset, "train")

    def get_resumed_dataloader(self, dataloader: DataLoader, num_batches: int) -> DataLoader:
        if not self.stream:  # which starts at the right place by itself
            cast(ShardLoader, dataloader).order.skipped = num_batches
        return dataloader

    def get_eval_dataloader(self, eval_dataset: object = None) -> ShardLoader:
        return self.layout.loader(self.eval_dataset, "eval")

    def get_total_train_batch_size(self, args: TrainingArguments) -> int:
        return args.per_device_train_batch_size * args.gradient_accumulation_steps * self.layout.group.dp_size

    def get_batch_samples(
        self, epoch_iterator: Iterator[Shard | UserError], num_batches: int, device: torch.device
    ) -> tuple[list[dict[str, object]], int]:
        """This rank's shards for one optimizer step, and what the objective counts in that step on all ranks."""
        if self.state.global_step >= self.state.max_steps or self.control.should_training_stop:
            return [], 0  # resumed from the end, where the Trainer would otherwise take one step more
        with phase("loading the batch"):
            shards = self._take_up(list(islice(epoch_iterator, num_batches)))
        if self.stream:
            self.stream.begin_step()
        count, tokens, padded_tokens, members = self.layout.world.sum(
            sum(map(self.objective.count, shards)),
            sum(shard.trained_tokens for shard in shards),
            sum(shard.input_ids.numel() for shard in shards),
            sum(len(shard.members) for shard in shards),
        )
        self._trained_samples += int(members) // self.layout.group.size  # every rank of a group lists them
        self.throughput.count(shards, int(tokens))
        self.sharing.count(shards)
        tokens_seen = {"non_padding": tokens, "all": padded_tokens}.get(str(self.args.include_num_input_tokens_seen), 0)
        self.state.num_input_tokens_seen += int(tokens_seen)
        # The Trainer wants a mapping, whose `input_ids` it counts for `total_flos`.
        return [{"shard": shard, "input_ids": shard.input_ids} for shard in shards], int(count)

    def _prepare_inputs(self, inputs: dict[str, Any]) -> dict[str, Any]:
        """`compute_loss` moves the shard. The Trainer would upload `input_ids` too, and wait for the device."""
        return inputs

    def _track_num_input_tokens(self, inputs: object) -> None:
        """`get_batch_samples` counts them on the host. The Trainer would wait for the device in each micro-batch."""

    def compute_loss(  # type: ignore[override]  # the Trainer passes no more than this
        self, model: nn.Module, inputs: dict[str, Shard], num_items_in_batch: int
    ) -> Tensor:
        with phase("loading the batch"):
            shard = inputs["shard"].to(self.args.device)
        with phase("forward"):
            sums = self.objective.sums(shard, partial(self.layout.run_model, model, shard))
        shares = {name: total / max(num_items_in_batch, 1) for name, total in sums.items()}
        self.losses.add(shares, shard.members)
        # The engines average gradients over ranks, and we want their sum.
        return shares["loss"] * self.layout.world.size

    def create_optimizer(self, model: nn.Module | None = None) -> Optimizer:
        is_new, optimizer = self.optimizer is None, super().create_optimizer(model)
        if is_new and (rates := self._options.loraplus_rates):
            split_by_rate(optimizer, self.model if model is None else model, self.layout.engine, rates)
        return optimizer

    def evaluation_loop(self, *args: Any, **settings: Any) -> EvalLoopOutput:
        """Means over whole datasets, where the Trainer would take a mean of batch means."""
        output, totals = self._add_up(*args, **settings)
        whole, step, with_accuracy = (
            Totals.of(totals.values()),
            self.state.global_step,
            self._options.run.compute_accuracy,
        )
        means = whole.means("eval", with_accuracy=with_accuracy)
        for name in self.eval_dataset.datasets:
            means |= totals[name].means(f"eval_{name}", with_accuracy=with_accuracy)
        by_step(self.state)[str(step)] = whole.by_position()
        if self.args.should_save:
            write_positions(self.state, step, self._options.trainer.folder)
        return output._replace(metrics=(output.metrics or {}) | means)

    def score(self) -> dict[str, Totals]:
        """An evaluation that logs and writes nothing."""
        _, totals = self._add_up(self.get_eval_dataloader(), "Scoring")
        self.callback_handler.on_predict(self.args, self.state, self.control, {})  # which ends the progress bar
        return totals

    def _add_up(self, *args: Any, **settings: Any) -> tuple[EvalLoopOutput, dict[str, Totals]]:
        self._evaluation = Evaluation(self.eval_dataset, self.objective, self.layout)
        return super().evaluation_loop(*args, **settings), self._evaluation.by_dataset()

    def prediction_step(  # type: ignore[override]  # the inputs come straight from our loader
        self, model: nn.Module, inputs: Shard | UserError, *args: object, **_: object
    ) -> tuple[None, None, None]:
        self._evaluation.add(model, *self._take_up([inputs]))
        return None, None, None

    def _take_up(self, loaded: list[Shard | UserError]) -> list[Shard]:
        try:
            self.shards_in_work[:] = shards = agree_on_shards(loaded, self.layout.world)
        except UserError as error:
            raise DataError(str(error)) from None
        return shards

    def log(self, logs: dict[str, float], start_time: float | None = None) -> None:
        if "loss" in logs:
            logs = logs | self.losses.drain() | self.throughput.read() | self.sharing.read()
        self._correct_rates(logs)
        super().log(logs, start_time)

    def _correct_rates(self, metrics: dict[str, float]) -> None:
        """The Trainer takes a pack for a sample. It goes on to return these metrics, so they are changed in place."""
        if seconds := metrics.get("train_runtime"):
            metrics["train_samples_per_second"] = round(self._trained_samples / seconds, 3)
        if seconds := metrics.get("eval_runtime"):
            steps = self.layout.sampler(self.eval_dataset, "eval").steps_per_epoch
            metrics["eval_samples_per_second"] = round(len(self.eval_dataset.samples.lengths) / seconds, 3)
            metrics["eval_steps_per_second"] = round(steps / seconds, 3)
