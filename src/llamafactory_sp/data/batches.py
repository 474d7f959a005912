"""Building this rank's shard of each micro-batch."""

import signal
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader, Dataset

from llamafactory_sp.data.packing import Packs
from llamafactory_sp.data.sampler import StepSampler
from llamafactory_sp.data.samples import IGNORED, Sample
from llamafactory_sp.sharding.plan import PADDING, Plan
from llamafactory_sp.sharding.planner import Planner
from llamafactory_sp.sharding.world import Group, World

Shard = dict[str, Any]
"""A dict, so that the Trainer moves its tensors and counts its tokens. `build_shard` lists the keys."""


def build_shard(samples: Sequence[Sample], plan: Plan, rank: int, pad_id: int) -> Shard:
    index = plan.token_index(rank)

    def shard(values: list[np.ndarray], padding: int) -> torch.Tensor:
        # PADDING is -1, so it picks the value appended here.
        return torch.from_numpy(np.concatenate([*values, [padding]]).astype(np.int64)[index])

    # Shift first: once sharded, the next slot is not always the next token.
    labels = shard([np.append(sample.labels[1:], IGNORED) for sample in samples], IGNORED)
    labelled_rows = (labels != IGNORED).nonzero()[:, 0]
    return {
        "input_ids": shard([sample.input_ids for sample in samples], pad_id)[None],  # [1, T/P]
        "position_ids": shard([np.arange(length) for length in plan.lengths], 0)[None],
        "attention_mask": torch.from_numpy(index != PADDING)[None],  # for counting only: the plan does the masking
        "labelled_rows": labelled_rows,
        "targets": labels[labelled_rows],
        "plan": plan,
    }


def agree_on_shapes(shards: Sequence[Shard], world: World) -> None:
    """Tell each shard the largest sizes on any rank, as ZeRO-3 and FSDP2 need all to call a module equally often."""
    sizes = [{"most_tokens": shard["input_ids"].shape[1], "most_labelled": len(shard["targets"])} for shard in shards]
    for shard, of_ranks in zip(shards, zip(*world.gather(sizes), strict=True), strict=True):
        shard |= {name: max(of_rank[name] for of_rank in of_ranks) for name in of_ranks[0]}


@dataclass(frozen=True)
class ShardDataset(Dataset[Shard]):
    """Indexed by the packs of a whole micro-batch."""

    packs: Packs
    planner: Planner
    rank: int
    pad_id: int

    def __len__(self) -> int:
        return len(self.packs)

    def __getitem__(self, packs: list[int]) -> Shard:
        members = self.packs.members(packs)
        samples = [self.packs.samples[member] for member in members]
        plan = self.planner.plan([len(sample.input_ids) for sample in samples])
        return build_shard(samples, plan, self.rank, self.pad_id) | {"members": np.array(members)}


class ShardLoader:
    """Every rank of a group draws the same micro-batches, so accelerate must not deal them out again."""

    def __init__(
        self, dataset: ShardDataset, sampler: StepSampler, group: Group, worker_settings: Mapping[str, Any]
    ) -> None:
        self.dataset = dataset
        self._order = _EpochOrder(sampler, group.index)
        # With a generator of its own, the loader leaves the random state that dropout uses alone.
        self._loader = DataLoader(
            dataset,
            None,
            sampler=self._order,
            collate_fn=dict,
            generator=torch.Generator(),
            worker_init_fn=_ignore_stop_signals,
            **worker_settings,
        )

    def __len__(self) -> int:
        return self._order.sampler.steps_per_epoch * self._order.sampler.accumulation

    def __iter__(self) -> Iterator[Shard]:
        return iter(self._loader)

    def set_epoch(self, epoch: int) -> None:
        self._order.epoch = epoch

    def skip_once(self, micro_batches: int) -> None:
        self._order.skipped = micro_batches


def _ignore_stop_signals(worker: int) -> None:
    """Launchers signal a rank's workers too, and the rank needs them to finish its step and save."""
    for number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(number, signal.SIG_IGN)


@dataclass
class _EpochOrder:
    sampler: StepSampler
    group: int
    epoch: int = 0
    skipped: int = 0

    def __iter__(self) -> Iterator[list[int]]:
        # A generator, because a DataLoader with workers makes one iterator that it never starts.
        skipped, self.skipped = self.skipped, 0
        yield from islice(self.sampler.micro_batches(self.epoch, self.group), skipped, None)
