"""transformers' Trainer, taught that a group of ranks shares each micro-batch.

To DDP every rank is an ordinary data-parallel rank. Only the loader and the loss scale know about groups.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from transformers import Trainer, TrainerCallback

from llamafactory_sp.attention.micro_batch import AttentionSettings, MicroBatchAttention
from llamafactory_sp.config.options import Options
from llamafactory_sp.data.batches import Shard, ShardDataset, ShardLoader
from llamafactory_sp.data.packing import Packs
from llamafactory_sp.data.sampler import StepSampler, training_sampler
from llamafactory_sp.models.bridge import ShardTask
from llamafactory_sp.sharding.planner import Planner
from llamafactory_sp.sharding.world import Group, World
from llamafactory_sp.training.meter import Meter


@dataclass(frozen=True, kw_only=True)
class Layout:
    world: World
    group: Group
    planner: Planner
    attention: AttentionSettings


class _SeedDropout(TrainerCallback):
    """By seed, step and rank, so that ranks differ and a resumed run needs no saved random state."""

    def on_step_begin(self, args: Any, state: Any, control: Any, **unused: Any) -> None:
        seeds = np.random.SeedSequence([args.seed, state.global_step, args.process_index])
        torch.manual_seed(int(seeds.generate_state(1)[0]))


class ShardTrainer(Trainer):
    loss_is_scaled_for_ga = True

    def __init__(self, *, options: Options, layout: Layout, **settings: Any) -> None:
        super().__init__(**settings)
        self.options, self.layout = options, layout
        self.meter = Meter(layout.world)
        self.add_callback(self.meter)
        self.add_callback(_SeedDropout)

    def get_train_dataloader(self) -> ShardLoader:
        packs = self.train_dataset
        return self._loader(packs, training_sampler(packs.lengths, self.options, self.layout.group.count))

    def get_resumed_dataloader(self, dataloader: ShardLoader, num_batches: int) -> ShardLoader:
        dataloader.skip_once(num_batches)
        return dataloader

    def get_eval_dataloader(self, eval_dataset: Packs | None = None) -> ShardLoader:
        packs = eval_dataset or self.eval_dataset
        batch_size, groups = self.args.per_device_eval_batch_size, self.layout.group.count
        return self._loader(packs, StepSampler(lengths=packs.lengths, batch_size=batch_size, groups=groups))

    def get_total_train_batch_size(self, args: Any) -> int:
        return args.per_device_train_batch_size * args.gradient_accumulation_steps * self.layout.group.count

    def get_batch_samples(
        self, epoch_iterator: Iterator[Shard], num_batches: int, device: torch.device
    ) -> tuple[list[Shard], int]:
        """This rank's shards for one optimizer step, and the labelled tokens of that step on all ranks."""
        if self.state.global_step >= self.state.max_steps:
            return [], 0  # resumed from the end, where the Trainer would otherwise take one step more
        shards = list(islice(epoch_iterator, num_batches))
        labelled, tokens = self.layout.world.sum(
            sum(len(shard["targets"]) for shard in shards), sum(int(shard["attention_mask"].sum()) for shard in shards)
        )
        self.meter.count(int(tokens))
        return shards, int(labelled)

    def compute_loss(self, model: nn.Module, inputs: Shard, num_items_in_batch: int) -> Tensor:
        # The engines average gradients over all ranks, and we want their sum.
        return self._summed_loss(model, inputs) * (self.layout.world.size / max(num_items_in_batch, 1))

    def evaluation_loop(self, *args: Any, metric_key_prefix: str = "eval", **settings: Any) -> Any:
        """The mean over all labelled tokens, where the Trainer would take a mean of batch means."""
        self._eval_totals = torch.zeros(2, dtype=torch.float64, device=self.args.device)
        output = super().evaluation_loop(*args, metric_key_prefix=metric_key_prefix, **settings)
        loss, labelled = self.layout.world.sum(*self._eval_totals.tolist())
        output.metrics[f"{metric_key_prefix}_loss"] = loss / max(labelled, 1)
        return output

    @torch.no_grad()
    def prediction_step(self, model: nn.Module, inputs: Shard, *args: Any, **settings: Any) -> tuple[None, None, None]:
        shard = {
            name: value.to(self.args.device) if isinstance(value, Tensor) else value for name, value in inputs.items()
        }
        self._eval_totals[0] += self._summed_loss(model, shard)
        self._eval_totals[1] += len(shard["targets"])
        return None, None, None

    def log(self, logs: dict[str, float], start_time: float | None = None) -> None:
        super().log(logs | self.meter.read() if "loss" in logs else logs, start_time)

    def _summed_loss(self, model: nn.Module, shard: Shard) -> Tensor:
        attention = MicroBatchAttention(shard["plan"], self.layout.group, self.layout.attention)
        task = ShardTask(attention, shard["labelled_rows"], shard["targets"], self.args.label_smoothing_factor)
        return model(input_ids=shard["input_ids"], position_ids=shard["position_ids"], shard_task=task)

    def _loader(self, packs: Packs, sampler: StepSampler) -> ShardLoader:
        group, args = self.layout.group, self.args
        dataset = ShardDataset(packs, self.layout.planner, group.rank, self.processing_class.pad_token_id)
        worker_settings = {
            "num_workers": args.dataloader_num_workers,
            "prefetch_factor": args.dataloader_prefetch_factor,
            "multiprocessing_context": args.dataloader_multiprocessing_context,
            "persistent_workers": args.dataloader_persistent_workers and args.dataloader_num_workers > 0,
            "pin_memory": args.dataloader_pin_memory,
        }
        return ShardLoader(dataset, sampler, group, worker_settings)
