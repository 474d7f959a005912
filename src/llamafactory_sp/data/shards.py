"""One rank's shard of a micro-batch."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import numpy as np
import torch
from accelerate.utils import recursively_apply, send_to_device
from torch import Tensor

from llamafactory_sp.data.media.item import MediaItem
from llamafactory_sp.data.media.processor import MediaProcessor
from llamafactory_sp.data.media.routing import Route, route_media
from llamafactory_sp.data.samples import IGNORED, Sample
from llamafactory_sp.distributed.world import World
from llamafactory_sp.errors import UserError, refuse
from llamafactory_sp.sharding.plan import PADDING, Plan
from llamafactory_sp.sharding.planner import Planner

_LABELS_WORTH_MOVING = 8


class ShardSizes(NamedTuple):
    tokens: int
    targets: int
    samples: int
    media: int


@dataclass(frozen=True, kw_only=True)
class Shard:
    """T counts the micro-batch's tokens, and P the group's ranks."""

    plan: Plan
    input_ids: Tensor  # [1, T/P]
    position_ids: Tensor  # [1, T/P], or [3, 1, T/P]
    is_real: Tensor  # [T/P], false for padding. It is for counting only: the plan does the masking.
    sequence: Tensor  # [T/P], numbered through the micro-batch. A pair has two.
    spans: np.ndarray  # [T/P], how far the positions of each token's whole sample reach
    labelled: Tensor  # the places of the tokens that have a target
    labelled_counts: Tensor  # for each whole sequence
    head_route: list[list[int]]  # how many labelled tokens go to and come from each rank, if any move
    targets: Tensor  # of the tokens that this rank's head then gets
    target_sequence: Tensor
    media: Route | None
    largest: ShardSizes  # on any rank of the job, once they have agreed
    split: str = "train"
    members: Sequence[int] = ()  # the samples' indices in that split

    def to(self, device: torch.device) -> Self:
        return replace(self, **send_to_device(vars(self), device))

    def pin_memory(self) -> Self:
        return replace(self, **recursively_apply(Tensor.pin_memory, vars(self)))


class _Sequence(NamedTuple):
    """A sample of the plan: one sequence, or the two of a pair on one prompt. The arrays have an entry a token."""

    input_ids: np.ndarray
    targets: np.ndarray
    positions: np.ndarray
    sequence: np.ndarray
    media: Sequence[MediaItem]
    branches: tuple[int, ...] = ()


@dataclass(frozen=True, kw_only=True)
class ShardBuilder:
    planner: Planner
    vision: MediaProcessor | None = None
    shares_prompts: bool = True

    def plan(self, samples: Sequence[Sample]) -> Plan:
        return self._plan(list(self._sequences(samples)))

    def build(self, samples: Sequence[Sample], rank: int) -> Shard:
        parts = list(self._sequences(samples))
        plan = self._plan(parts)
        index = plan.token_index(rank)
        padding = self._sequence(Sample(np.zeros(1, int), np.zeros(1, int)), 0)

        def joined(field: str) -> np.ndarray:
            # PADDING is -1, so it picks the token appended here.
            return np.concatenate([getattr(part, field) for part in (*parts, padding)], axis=-1).astype(np.int64)

        input_ids, targets, sequence, positions = map(joined, ("input_ids", "targets", "sequence", "positions"))
        halves = [half for sample in samples for half in sample.sequences()]
        route = None
        if self.vision:
            is_slot = np.isin(input_ids[:-1], self.vision.placeholder_ids)
            input_ids[:-1][is_slot] = self.vision.config.image_token_id  # the slices of a video pass as images
            route = route_media(self.vision, [item for part in parts for item in part.media], is_slot, plan, rank)
        scored, head_route = _share_labels(targets != IGNORED, plan, rank)
        spans = np.array([*(part.positions.max() + 1 for part in parts), 1]).repeat([*plan.lengths, 1])
        return Shard(
            plan=plan,
            input_ids=torch.from_numpy(input_ids[None, index]),
            position_ids=torch.from_numpy(positions[..., None, index]),
            is_real=torch.from_numpy(index != PADDING),
            sequence=torch.from_numpy(sequence[index]),
            spans=spans[index],
            labelled=torch.from_numpy(np.flatnonzero(targets[index] != IGNORED)),
            labelled_counts=torch.tensor([half.labelled_count for half in halves], dtype=torch.long),
            head_route=head_route,
            targets=torch.from_numpy(targets[scored]),
            target_sequence=torch.from_numpy(sequence[scored]),
            media=route,
            largest=ShardSizes(len(index), len(scored), len(plan.lengths), route.piece_count if route else 0),
        )

    def _plan(self, parts: list[_Sequence]) -> Plan:
        return self.planner.plan([len(part.input_ids) for part in parts], [part.branches for part in parts])

    def _sequences(self, samples: Sequence[Sample]) -> Iterator[_Sequence]:
        count = 0
        for sample in samples:
            parts = [self._sequence(half, number) for number, half in enumerate(sample.sequences(), count)]
            count += len(parts)
            yield from self._on_one_prompt(*parts) if sample.rejected_from and self.shares_prompts else parts

    def _sequence(self, sample: Sample, number: int) -> _Sequence:
        ids = sample.input_ids
        positions = self.vision.positions(ids, sample.media) if self.vision else np.arange(len(ids))
        # Shift first: once sharded, the next slot is not always the next token.
        return _Sequence(ids, np.append(sample.labels[1:], IGNORED), positions, np.full(len(ids), number), sample.media)

    def _on_one_prompt(self, chosen: _Sequence, rejected: _Sequence) -> list[_Sequence]:
        """Each answer starts with its own copy of the prompt's last token, which predicts its first."""
        most = min(int(np.argmax(side.targets != IGNORED)) for side in (chosen, rejected))
        trunk = int(np.argmax(np.append(chosen.input_ids[:most] != rejected.input_ids[:most], True)))
        if trunk == 0 or (self.vision and chosen.input_ids[trunk] in self.vision.placeholder_ids):
            return [chosen, rejected]
        ids, targets, positions, sequence = (
            np.concatenate([first, second[..., trunk:]], axis=-1)
            for first, second in zip(chosen[:4], rejected[:4], strict=True)
        )
        branches = len(chosen.input_ids) - trunk, len(rejected.input_ids) - trunk
        return [_Sequence(ids, targets, positions, sequence, chosen.media, branches)]


def _share_labels(is_labelled: np.ndarray, plan: Plan, rank: int) -> tuple[np.ndarray, list[list[int]]]:
    """The tokens that this rank scores, and the counts of tokens that it sends and receives for that, if any move.

    An answer stands at the end of its sample, which one rank holds, and the head is too dear to leave to that rank.
    """
    held = [index[is_labelled[index]] for index in map(plan.token_index, range(plan.size))]
    counts = np.array(list(map(len, held)))
    if counts.max() - counts.mean() < _LABELS_WORTH_MOVING:
        return held[rank], []
    holder = np.arange(plan.size).repeat(counts)
    scorer = np.arange(len(holder)) * plan.size // len(holder)
    route = [
        np.bincount(ranks, minlength=plan.size).tolist() for ranks in (scorer[holder == rank], holder[scorer == rank])
    ]
    return np.concatenate(held)[scorer == rank], route


def agree_on_shards(shards: Sequence[Shard | UserError], world: World) -> list[Shard]:
    """Stop if any rank could not build its shard, and tell each shard the largest sizes on any rank.

    ZeRO-3 and FSDP2 need all ranks to call a module equally often.
    """
    built = [shard for shard in shards if isinstance(shard, Shard)]
    by_rank = world.gather(
        ([shard.largest for shard in built], [str(one) for one in shards if isinstance(one, UserError)])
    )
    refuse(dict.fromkeys(problem for _, problems in by_rank for problem in problems))
    largest = np.max([sizes for sizes, _ in by_rank], axis=0).tolist()
    return [replace(shard, largest=ShardSizes(*sizes)) for shard, sizes in zip(built, largest, strict=True)]
