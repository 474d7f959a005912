"""One rank's shard of a micro-batch."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import numpy as np
import torch
from accelerate.utils import recursively_apply, send_to_device
from torch import Tensor

from llamafactory_sp.data.batching.merging import Merged, merge_samples
from llamafactory_sp.data.media.processor import MediaProcessor
from llamafactory_sp.data.media.routing import Route, route_media
from llamafactory_sp.data.samples.sample import Sample
from llamafactory_sp.distributed.world import World
from llamafactory_sp.errors import UserError, refuse
from llamafactory_sp.sharding.plan import PADDING, ShardingPlan
from llamafactory_sp.sharding.planner import Planner

_LABELS_WORTH_MOVING = 8
_ID_BITS = 31


class ShardSizes(NamedTuple):
    tokens: int
    targets: int
    samples: int
    tower_calls: int


@dataclass(frozen=True, kw_only=True)
class Shard:
    """What one rank computes of a micro-batch. T counts the micro-batch's tokens, and P the group's ranks."""

    plan: ShardingPlan
    input_ids: Tensor  # [1, T/P]
    position_ids: Tensor  # [1, T/P], or [3, 1, T/P]
    is_real: Tensor  # [T/P], false for padding. It is for counting only: the plan does the masking.
    sequence: Tensor  # [T/P], each token's. This and `spans` serve models that cannot share, and hold only for those.
    spans: np.ndarray  # [T/P], how far the positions of each token's sequence reach
    labelled: Tensor  # the places of the tokens that have a target, once for each target
    labelled_counts: Tensor  # for each sequence of the micro-batch. A pair has two, and a tree one for each path.
    pair_weights: Tensor  # for each preference pair of the micro-batch
    head_route: list[list[int]]  # how many labelled tokens go to and come from each rank, if any move
    targets: Tensor  # of the tokens that this rank's head then gets
    target_weights: Tensor  # for each of those, the summed weights of the sequences that label it
    label_targets: Tensor  # for each of those labels, its target's index
    label_sequences: Tensor  # and its sequence
    label_positions: np.ndarray  # and its position there
    media: Route | None
    trained_tokens: int  # of all the micro-batch's sequences. Only a group's first rank counts them.
    missed_tokens: int  # those of them that sharing would have spared, if the builder counts that
    largest: ShardSizes  # on any rank of the job, once they have agreed
    split: str = "train"
    members: Sequence[int] = ()  # the samples' indices in that split

    def to(self, device: torch.device) -> Self:
        return replace(self, **send_to_device(vars(self), device, non_blocking=True))

    def pin_memory(self) -> Self:
        return replace(self, **recursively_apply(Tensor.pin_memory, vars(self)))


class Planned(NamedTuple):
    plan: ShardingPlan
    trained_tokens: int
    """The tokens of all sequences, as if each ran alone."""

    @property
    def computed_tokens(self) -> int:
        """The tokens that go through the model, without padding."""
        return sum(self.plan.lengths)


class _Targets(NamedTuple):
    """A target is a token and one that it predicts, however many sequences label that."""

    places: np.ndarray
    """Where the targets that this rank holds stand in its shard."""
    route: list[list[int]]
    ids: np.ndarray
    """The predicted ids of the targets that this rank scores."""
    labels: np.ndarray
    """The micro-batch's labels that those stand for."""
    target_of_label: np.ndarray


@dataclass(frozen=True, kw_only=True)
class ShardBuilder:
    planner: Planner
    vision: MediaProcessor | None = None
    shares_prefixes: bool = True
    counts_missed: bool = False
    """Whether shards say how many tokens sharing would have spared."""

    def plan(self, samples: Sequence[Sample]) -> Planned:
        """Return the plan of the samples as one micro-batch."""
        merged = self._merged(samples)
        return Planned(self._plan(merged), sum(merged.sequence_lengths))

    def build(self, samples: Sequence[Sample], rank: int) -> Shard:
        merged = self._merged(samples)
        plan = self._plan(merged)
        forest = merged.forest
        labels = merged.labels
        indices = plan.token_indices()
        index = indices[rank]
        trained = sum(merged.sequence_lengths)
        keys = _padded(merged.keys)
        route = None
        input_ids = keys[index]
        if self.vision:
            input_ids[input_ids < 0] = self.vision.config.image_token_id  # the slices of a video pass as images
            keys_by_rank = [keys[of_rank] for of_rank in indices]
            needed = [-1 - held[held < 0] for held in keys_by_rank]  # the numbers of their features
            route = route_media(self.vision, merged.media, needed, rank)
        targets = _targets(merged, indices, rank)
        starts = np.array([tokens.start for tokens in forest.tokens], int)
        segment = np.where(index == PADDING, PADDING, starts.searchsorted(index, side="right") - 1)
        reach = np.maximum.reduceat(np.atleast_2d(merged.positions), starts, axis=1).max(0)
        missed = 0
        if self.counts_missed and rank == 0:
            missed = trained - replace(self, shares_prefixes=True).plan(samples).computed_tokens
        target_weights = np.bincount(targets.target_of_label, labels.weight[targets.labels])
        pair_weights = np.array([sample.weight for sample in samples if sample.rejected_from], np.float32)
        return Shard(
            plan=plan,
            input_ids=torch.from_numpy(input_ids[None]),
            position_ids=torch.from_numpy(_padded(merged.positions)[..., None, index]),
            is_real=torch.from_numpy(index != PADDING),
            sequence=torch.from_numpy(segment),
            spans=_padded(reach)[segment] + 1,
            labelled=torch.from_numpy(targets.places),
            labelled_counts=torch.from_numpy(np.bincount(labels.sequence, minlength=len(merged.sequence_lengths))),
            pair_weights=torch.from_numpy(pair_weights),
            head_route=targets.route,
            targets=torch.from_numpy(targets.ids),
            target_weights=torch.from_numpy(target_weights.astype(np.float32)),
            label_targets=torch.from_numpy(targets.target_of_label),
            label_sequences=torch.from_numpy(labels.sequence[targets.labels]),
            label_positions=labels.position[targets.labels],
            media=route,
            trained_tokens=trained if rank == 0 else 0,
            missed_tokens=missed,
            largest=ShardSizes(len(index), len(targets.ids), len(plan.strands), len(route.batches) if route else 0),
        )

    def _merged(self, samples: Sequence[Sample]) -> Merged:
        return merge_samples(samples, self.vision, shares=self.shares_prefixes)

    def _plan(self, merged: Merged) -> ShardingPlan:
        plan = self.planner.plan(merged.forest.lengths, merged.forest.parents)
        if self.vision and self.vision.two_way_flags and merged.media:
            return plan.with_images(merged.keys < 0)
        return plan


def _padded(values: np.ndarray) -> np.ndarray:
    """Append a zero. PADDING is -1, so as an index it picks that zero."""
    return np.concatenate([values, np.zeros((*values.shape[:-1], 1), values.dtype)], axis=-1)


def _targets(merged: Merged, indices: list[np.ndarray], rank: int) -> _Targets:
    """Find the distinct targets of a micro-batch, and choose those that this rank scores."""
    # A place counts through the shards of all ranks, laid end to end.
    shard_edges = np.cumsum([0, *map(len, indices)])
    # Copies of a token are equal, so the last one is scored for them all.
    place_of_token = np.empty(len(merged.keys) + 1, np.int64)
    place_of_token[np.concatenate(indices)] = np.arange(shard_edges[-1])

    # One integer holds a label's place and its id, so that sorting brings the labels of one target together.
    codes = (place_of_token[merged.labels.token] << _ID_BITS) | merged.labels.target
    order = codes.argsort(kind="stable")  # which is quick on sorted runs
    codes = codes[order]
    # These are the index of each target's first label, and then the end of the last one's.
    label_edges = np.zeros(1, np.int64)
    if len(codes):
        label_edges = np.flatnonzero(np.diff(codes, prepend=-1, append=-1))
    distinct = codes[label_edges[:-1]]

    held_edges = distinct.searchsorted(shard_edges << _ID_BITS)
    scored_edges, route = _share_targets(held_edges, rank)
    held = distinct[held_edges[rank] : held_edges[rank + 1]]
    own_edges = label_edges[scored_edges[rank] : scored_edges[rank + 1] + 1]
    return _Targets(
        places=(held >> _ID_BITS) - shard_edges[rank],
        route=route,
        ids=codes[own_edges[:-1]] % 2**_ID_BITS,
        labels=order[own_edges[0] : own_edges[-1]],
        target_of_label=np.arange(len(own_edges) - 1).repeat(np.diff(own_edges)),
    )


def _share_targets(held_edges: np.ndarray, rank: int) -> tuple[np.ndarray, list[list[int]]]:
    """Return the edges between the targets that the ranks score, and how many `rank` sends to and receives from each.

    `held_edges` are those between the targets that the ranks hold. An answer stands at the end of its sample, which
    one rank holds, and the head is too expensive to leave to that rank.
    """
    counts = np.diff(held_edges)
    if counts.max() - counts.mean() < _LABELS_WORTH_MOVING:
        return held_edges, []
    num_ranks = len(counts)
    num_targets = held_edges[-1]
    scored_edges = (np.arange(num_ranks + 1) * num_targets + num_ranks - 1) // num_ranks  # rounded up
    sent = np.diff(scored_edges.clip(held_edges[rank], held_edges[rank + 1]))
    received = np.diff(held_edges.clip(scored_edges[rank], scored_edges[rank + 1]))
    return scored_edges, [sent.tolist(), received.tolist()]


def agree_on_shards(shards: Sequence[Shard | UserError], world: World) -> list[Shard]:
    """Stop if any rank could not build its shard, and tell each shard the largest sizes on any rank.

    ZeRO-3 and FSDP2 need all ranks to call a module equally often.
    """
    built = [shard for shard in shards if isinstance(shard, Shard)]
    own_sizes = [shard.largest for shard in built]
    own_problems = [str(error) for error in shards if isinstance(error, UserError)]
    by_rank = world.gather((own_sizes, own_problems))
    refuse(dict.fromkeys(problem for _, problems in by_rank for problem in problems))
    largest = np.max([sizes for sizes, _ in by_rank], axis=0).tolist()
    return [replace(shard, largest=ShardSizes(*sizes)) for shard, sizes in zip(built, largest, strict=True)]
