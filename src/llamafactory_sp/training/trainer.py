"""transformers' Trainer, taught that a group of ranks shares each micro-batch.

To DDP every rank is an ordinary data-parallel rank. Only the loader and the loss scale know about groups.
"""

from collections import defaultdict
from collections.abc import Iterator
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
import torch
from accelerate import Accelerator
from accelerate.utils import send_to_device
from torch import Tensor, nn
from torch.distributed.fsdp import StateDictType
from transformers import Trainer, TrainerCallback

from llamafactory_sp.config.options import Options
from llamafactory_sp.data.batches import ShardLoader
from llamafactory_sp.data.packing import Packs
from llamafactory_sp.data.sampler import StepSampler, training_sampler
from llamafactory_sp.data.shards import Shard, agree_on_shards
from llamafactory_sp.models.adapters import save_base_changes
from llamafactory_sp.models.anatomy import without_adapter
from llamafactory_sp.models.recomputation import Recomputation
from llamafactory_sp.training.checkpoints.saving import CheckpointKeeper, check_weights
from llamafactory_sp.training.engines.fsdp import adapt_accelerator
from llamafactory_sp.training.layout import Layout
from llamafactory_sp.training.ledger import Ledger
from llamafactory_sp.training.meter import Meter
from llamafactory_sp.training.objective import Objective


class _SeedDropout(TrainerCallback):
    """By seed, step and rank, so that ranks differ and a resumed run needs no saved random state."""

    def on_step_begin(self, args: Any, state: Any, control: Any, **unused: Any) -> None:
        seeds = np.random.SeedSequence([args.seed, state.global_step, args.process_index])
        torch.manual_seed(int(seeds.generate_state(1)[0]))


class _Checkpointing(TrainerCallback):
    """Takes over once the Trainer has turned checkpointing on."""

    def __init__(self, recomputation: Recomputation, accelerator: Accelerator) -> None:
        self._recomputation, self._accelerator = recomputation, accelerator

    def on_train_begin(self, args: Any, state: Any, control: Any, model: Any, **unused: Any) -> None:
        # That sent the backward pass through frozen layers too, which only reentrant checkpoints need.
        model.disable_input_require_grads()
        self._recomputation.connect(without_adapter(model))

    def on_step_end(self, *args: object, **unused: object) -> None:
        if budget := self._recomputation.budget:
            budget.finish_step(was_skipped=self._accelerator.optimizer_step_was_skipped)


class ShardTrainer(Trainer):
    loss_is_scaled_for_ga = True

    def __init__(self, *, options: Options, layout: Layout, objective: Objective, **settings: Any) -> None:
        self.options, self.layout, self.objective = options, layout, objective
        super().__init__(args=layout.arguments, **settings)
        self.shards_in_work: list[Shard] = []
        self.meter, self.ledger = Meter(layout.world), Ledger(layout.world, self.train_dataset)
        self.keeper: CheckpointKeeper | None = None
        # save_pretrained would write on the job's first rank alone, and not on each machine that needs a copy.
        self.model.should_save_on_this_rank = bool
        for callback in (self.meter, self.ledger, _SeedDropout, _Checkpointing(layout.recomputation, self.accelerator)):
            self.add_callback(callback)

    def create_accelerator_and_postprocess(self) -> None:
        super().create_accelerator_and_postprocess()
        if self.layout.engine.name == "FSDP2":
            adapt_accelerator(self)

    def get_train_dataloader(self) -> ShardLoader:
        packs = self.train_dataset
        return self.layout.loader(
            packs, "train", training_sampler(packs.lengths, self.options, self.layout.group.count)
        )

    def get_resumed_dataloader(self, dataloader: ShardLoader, num_batches: int) -> ShardLoader:
        dataloader.skip_once(num_batches)
        return dataloader

    def get_eval_dataloader(self, eval_dataset: Packs | None = None) -> ShardLoader:
        packs = eval_dataset or self.eval_dataset
        batch_size, groups = self.args.per_device_eval_batch_size, self.layout.group.count
        return self.layout.loader(
            packs, "eval", StepSampler(lengths=packs.lengths, batch_size=batch_size, groups=groups)
        )

    def get_total_train_batch_size(self, args: Any) -> int:
        return args.per_device_train_batch_size * args.gradient_accumulation_steps * self.layout.group.count

    def get_batch_samples(
        self, epoch_iterator: Iterator[Shard], num_batches: int, device: torch.device
    ) -> tuple[list[Shard], int]:
        """This rank's shards for one optimizer step, and what the objective counts in that step on all ranks."""
        if self.state.global_step >= self.state.max_steps:
            return [], 0  # resumed from the end, where the Trainer would otherwise take one step more
        shards = list(islice(epoch_iterator, num_batches))
        agree_on_shards(shards, self.layout.world)
        self.shards_in_work[:] = shards
        count, tokens = self.layout.world.sum(
            sum(map(self.objective.count, shards)), sum(int(shard["attention_mask"].sum()) for shard in shards)
        )
        self.meter.count(int(tokens))
        return shards, int(count)

    def compute_loss(self, model: nn.Module, inputs: Shard, num_items_in_batch: int) -> Tensor:
        sums = self.objective.sums(inputs, partial(self.layout.run_model, model, inputs))
        shares = {name: total / max(num_items_in_batch, 1) for name, total in sums.items()}
        self.ledger.add(shares, inputs["members"])
        return (
            shares["loss"] * self.layout.world.size
        )  # the engines average gradients over ranks, and we want their sum

    def evaluation_loop(self, *args: Any, metric_key_prefix: str = "eval", **settings: Any) -> Any:
        """The mean over the whole dataset, where the Trainer would take a mean of batch means."""
        self._eval_count = 0
        self._eval_sums: dict[str, float] = defaultdict(float)
        output = super().evaluation_loop(*args, metric_key_prefix=metric_key_prefix, **settings)
        count, *totals = self.layout.world.sum(self._eval_count, *self._eval_sums.values())
        for name, total in zip(self._eval_sums, totals, strict=True):
            output.metrics[f"{metric_key_prefix}_{name}"] = total / max(count, 1)
        return output

    @torch.no_grad()
    def prediction_step(self, model: nn.Module, inputs: Shard, *args: Any, **settings: Any) -> tuple[None, None, None]:
        agree_on_shards([inputs], self.layout.world)
        self.shards_in_work[:] = [inputs]
        shard = send_to_device(inputs, self.args.device)
        self._eval_count += self.objective.count(shard)
        for name, total in self.objective.sums(shard, partial(self.layout.run_model, model, shard)).items():
            self._eval_sums[name] += total.item()
        return None, None, None

    def log(self, logs: dict[str, float], start_time: float | None = None) -> None:
        super().log(logs | self.ledger.drain() | self.meter.read() if "loss" in logs else logs, start_time)

    def save_model(self, output_dir: str | None = None, _internal_call: bool = False) -> None:
        """Also the first thing that the Trainer does for a checkpoint."""
        args, folder = self.args, Path(output_dir or self.args.output_dir)
        check_weights(self.model, self.layout.world, self.state.global_step)
        if _internal_call and self.keeper:
            self.keeper.begin(folder, args.should_save)
        elif self.is_fsdp_enabled:
            self.accelerator.state.fsdp_plugin.state_dict_type = StateDictType.FULL_STATE_DICT
        on_each_node = args.save_on_each_node
        args.save_on_each_node &= not self.layout.engine.shards_weights  # only the first rank gathers them
        super().save_model(output_dir, _internal_call)
        args.save_on_each_node = on_each_node
        if args.should_save and self.options.run.finetuning_type == "lora":
            save_base_changes(self.model, folder)
