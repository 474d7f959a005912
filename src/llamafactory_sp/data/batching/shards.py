"""Builds one rank's shard of a micro-batch: its tokens, and what it needs to compute its part of the loss.

Every rank of a group merges the same samples into a forest (see merging.py), makes the same plan, and takes its own
tokens. That needs no communication, so it can run in a DataLoader's workers.

- A *sequence* is one text from start to end. An ordinary sample has one, a preference pair two, and a tree one for each
  of its paths.
- A *label* is one labelled token of one sequence.
- A *target* is a token together with an id that it must predict. Sequences that share a prefix can have several labels
  for one target, which is then computed once. The last token of a shared prefix can have several targets.
- A rank *holds* the targets whose tokens are in its shard, and *scores* those that go through its LM head. The two
  differ when hidden states are sent between ranks to even out the heads' work.
- A *place* is an index into a shard, whereas a *position* counts along a sequence.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import numpy as np
import torch
from accelerate.utils import recursively_apply, send_to_device
from torch import Tensor

from llamafactory_sp.data.batching.merging import Merged, merge_samples
from llamafactory_sp.data.media.features import placeholders_of
from llamafactory_sp.data.media.processor import MediaProcessor
from llamafactory_sp.data.media.routing import Route, route_media
from llamafactory_sp.data.samples.sample import Sample
from llamafactory_sp.distributed.world import World
from llamafactory_sp.errors import UserError, refuse
from llamafactory_sp.sharding.blocks import consecutive
from llamafactory_sp.sharding.nesting import GroupPlan, Part
from llamafactory_sp.sharding.plan import PADDING
from llamafactory_sp.sharding.planner import Planner

_TARGETS_WORTH_MOVING = 8
"""Targets move between ranks only if some rank holds at least this many more than the mean."""
_ID_BITS = 31
"""The low bits that hold a token id, where a place and an id are packed into one integer."""


class Placement(NamedTuple):
    """Some samples of a micro-batch, and the ring that they are split over. On a ring of one rank they stay whole."""

    ranks: range
    """They count within the group."""
    ulysses_size: int
    samples: range


class ShardSizes(NamedTuple):
    """The sizes that decide how often a rank calls the model's modules for a shard."""

    tokens: int
    targets: int
    strands: int
    """The number of strands in the plan. An ordinary sample is one strand."""
    tower_calls: int
    """The number of batches for the vision tower."""


@dataclass(frozen=True, kw_only=True)
class Shard:
    """What one rank computes of a micro-batch. T counts the micro-batch's tokens, and P the group's ranks."""

    plan: GroupPlan
    rank: int
    """This rank's index in the group."""
    input_ids: Tensor  # [1, T/P]
    position_ids: Tensor  # [1, T/P], or [3, 1, T/P]
    is_real: Tensor  # [T/P], false for padding. It is for counting only: the plan does the masking.
    sequence: Tensor
    """[T/P], the number of each token's sequence. It is valid only if prefixes are not shared."""
    spans: np.ndarray
    """[T/P], 1 + the largest position in each token's sequence, for RoPE that depends on it. Valid as `sequence` is."""
    labelled: Tensor
    """For each target that this rank holds, the place of the token that predicts it."""
    labelled_counts: Tensor
    """The number of labels in each sequence of the whole micro-batch."""
    pair_weights: Tensor
    """The weight of each preference pair of the whole micro-batch."""
    head_route: list[list[int]]
    """[sent, received]: the split sizes of the all-to-all before the LM head. It is empty if no target moves."""
    targets: Tensor
    """The id to predict, for each target that this rank scores."""
    target_weights: Tensor
    """For each target that this rank scores, the sum of its labels' weights."""
    label_targets: Tensor
    """For each label of those targets, its index into `targets`."""
    label_sequences: Tensor
    """For each of those labels, the number of its sequence."""
    label_positions: np.ndarray
    """For each of those labels, its position in its sequence."""
    media: Route | None
    """The images that this rank encodes, and where their features go. It is None without a media processor."""
    trained_tokens: int
    """The summed length of the micro-batch's sequences on a group's first rank, and 0 on the others."""
    missed_tokens: int
    """How many of those prefix sharing would have spared. It is 0 unless the builder has `counts_missed`."""
    largest: ShardSizes
    """This shard's own sizes, until `agree_on_shards` replaces them with the largest on any rank of the job."""
    split: str = "train"
    """The split of the data that the samples come from."""
    members: Sequence[int] = ()
    """The samples' indices in that split."""
    ranks: range | None = None
    """The job's ranks that form the group. None stands for this rank's fixed group."""

    def to(self, device: torch.device) -> Self:
        return replace(self, **send_to_device(vars(self), device, non_blocking=True))

    def pin_memory(self) -> Self:
        return replace(self, **recursively_apply(Tensor.pin_memory, vars(self)))


class Planned(NamedTuple):
    """A micro-batch's plan and token counts, for callers that need no tensors."""

    plan: GroupPlan
    trained_tokens: int
    """The tokens of all sequences, as if each ran alone."""

    @property
    def computed_tokens(self) -> int:
        """The tokens that go through the model, without padding."""
        return self.plan.num_tokens


class _Targets(NamedTuple):
    """The targets that one rank holds, and those that it scores."""

    places: np.ndarray
    """Where the targets that this rank holds stand in its shard."""
    route: list[list[int]]
    """See `Shard.head_route`."""
    ids: np.ndarray
    """The predicted ids of the targets that this rank scores."""
    labels: np.ndarray
    """The labels of those targets, as indices into the micro-batch's labels."""
    target_of_label: np.ndarray
    """For each of those labels, its index into `ids`."""


@dataclass(frozen=True, kw_only=True)
class ShardBuilder:
    """Turns the samples of a micro-batch into the shard of any rank of the group."""

    planner: Planner
    vision: MediaProcessor | None = None
    shares_prefixes: bool = True
    counts_missed: bool = False
    """Whether shards say how many tokens sharing would have spared."""

    def plan(self, samples: Sequence[Sample], placements: Sequence[Placement] = ()) -> Planned:
        """Return the plan of the samples as one micro-batch. Without `placements`, it is that of a fixed group."""
        merged = self._merged(samples)
        return Planned(self._plan(samples, merged, placements), sum(merged.sequence_lengths))

    def build(self, samples: Sequence[Sample], rank: int, placements: Sequence[Placement] = ()) -> Shard:
        """Return the shard of `rank`, which counts within the group. Its tensors are on the CPU."""
        merged = self._merged(samples)
        plan = self._plan(samples, merged, placements)
        forest = merged.forest
        labels = merged.labels
        trained = sum(merged.sequence_lengths)

        indices = plan.token_indices()  # for each rank, its tokens' numbers in the forest, or PADDING
        index = indices[rank]  # [T/P]
        # A token's key is its id. For an image's or a video's token it is -1 minus the number of its vision feature.
        keys = _padded(merged.keys)
        input_ids = keys[index]
        media_route = None
        if self.vision:
            is_feature = input_ids < 0
            input_ids[is_feature] = placeholders_of(self.vision, merged.media)[-1 - input_ids[is_feature]]
            keys_by_rank = [keys[of_rank] for of_rank in indices]
            features_by_rank = [-1 - held[held < 0] for held in keys_by_rank]
            media_route = route_media(self.vision, merged.media, features_by_rank, rank)
        tower_calls = len(media_route.batches) if media_route else 0
        targets = _targets(merged, indices, rank)

        # Where prefixes are not shared, each segment of the forest is one sequence.
        segment_starts = np.array([tokens.start for tokens in forest.tokens], int)
        segment_of_token = np.where(index == PADDING, PADDING, segment_starts.searchsorted(index, side="right") - 1)
        positions = np.atleast_2d(merged.positions)  # [1, T], or [3, T] under M-RoPE
        max_position_of_segment = np.maximum.reduceat(positions, segment_starts, axis=1).max(0)

        missed = 0
        if self.counts_missed and rank == 0:
            missed = trained - replace(self, shares_prefixes=True).plan(samples).computed_tokens
        target_weights = np.bincount(targets.target_of_label, labels.weight[targets.labels])
        pair_weights = np.array([sample.weight for sample in samples if sample.rejected_from], np.float32)
        return Shard(
            plan=plan,
            rank=rank,
            input_ids=torch.from_numpy(input_ids[None]),
            position_ids=torch.from_numpy(_padded(merged.positions)[..., None, index]),
            is_real=torch.from_numpy(index != PADDING),
            sequence=torch.from_numpy(segment_of_token),
            spans=_padded(max_position_of_segment)[segment_of_token] + 1,
            labelled=torch.from_numpy(targets.places),
            labelled_counts=torch.from_numpy(np.bincount(labels.sequence, minlength=len(merged.sequence_lengths))),
            pair_weights=torch.from_numpy(pair_weights),
            head_route=targets.route,
            targets=torch.from_numpy(targets.ids),
            target_weights=torch.from_numpy(target_weights.astype(np.float32)),
            label_targets=torch.from_numpy(targets.target_of_label),
            label_sequences=torch.from_numpy(labels.sequence[targets.labels]),
            label_positions=labels.position[targets.labels],
            media=media_route,
            trained_tokens=trained if rank == 0 else 0,
            missed_tokens=missed,
            largest=ShardSizes(len(index), len(targets.ids), len(plan.strands), tower_calls),
        )

    def _merged(self, samples: Sequence[Sample]) -> Merged:
        return merge_samples(samples, self.vision, shares=self.shares_prefixes)

    def _plan(self, samples: Sequence[Sample], merged: Merged, placements: Sequence[Placement]) -> GroupPlan:
        if placements:
            plan = self._placed_plan(samples, merged, placements)
        else:
            plan = GroupPlan.of(self.planner.plan(merged.forest.lengths, merged.forest.parents))
        if self.vision and self.vision.two_way_flags and merged.media:
            # In this model the tokens of an image attend to each other both ways, so the plan must know the images.
            return plan.with_images(merged.keys < 0)
        return plan

    def _placed_plan(self, samples: Sequence[Sample], merged: Merged, placements: Sequence[Placement]) -> GroupPlan:
        sequences_of_sample = consecutive(sample.sequence_count for sample in samples)
        parts = []
        for ranks, ulysses_size, own_samples in placements:
            sequences = slice(sequences_of_sample[own_samples[0]].start, sequences_of_sample[own_samples[-1]].stop)
            planner = replace(self.planner, size=len(ranks), split_all=True)
            parts.append(Part(ranks, planner.plan_paths(merged.forest, merged.last_segments[sequences]), ulysses_size))
        group_size = max(self.planner.size, *(len(part.ranks) for part in parts))
        return GroupPlan.nested(group_size, parts)


def _padded(values: np.ndarray) -> np.ndarray:
    """Append a zero. PADDING is -1, so as an index it picks that zero."""
    return np.concatenate([values, np.zeros((*values.shape[:-1], 1), values.dtype)], axis=-1)


def _targets(merged: Merged, indices: list[np.ndarray], rank: int) -> _Targets:
    """Find the distinct targets of a micro-batch, and choose those that this rank scores."""
    # Here a place counts through the shards of all ranks, laid end to end. N ranges have N + 1 edges.
    shard_edges = np.cumsum([0, *map(len, indices)])
    # A plan may copy a prefix into several branches. The copies compute the same, so the last one stands for them all.
    # The extra entry at the end takes the writes for PADDING, which is -1.
    place_of_token = np.empty(len(merged.keys) + 1, np.int64)
    place_of_token[np.concatenate(indices)] = np.arange(shard_edges[-1])

    # One integer holds a label's place and its id, so that sorting brings the labels of one target together.
    codes = (place_of_token[merged.labels.token] << _ID_BITS) | merged.labels.target
    order = codes.argsort(kind="stable")  # which is quick on sorted runs
    codes = codes[order]
    # The labels of target i are order[label_edges[i] : label_edges[i + 1]].
    label_edges = np.zeros(1, np.int64)
    if len(codes):
        label_edges = np.flatnonzero(np.diff(codes, prepend=-1, append=-1))
    target_codes = codes[label_edges[:-1]]

    # Rank r holds the targets from held_edges[r] to held_edges[r + 1], and scores those between its scored_edges.
    held_edges = target_codes.searchsorted(shard_edges << _ID_BITS)
    scored_edges, route = _share_targets(held_edges, rank)
    held_codes = target_codes[held_edges[rank] : held_edges[rank + 1]]
    own_label_edges = label_edges[scored_edges[rank] : scored_edges[rank + 1] + 1]
    return _Targets(
        places=(held_codes >> _ID_BITS) - shard_edges[rank],
        route=route,
        ids=codes[own_label_edges[:-1]] % 2**_ID_BITS,
        labels=order[own_label_edges[0] : own_label_edges[-1]],
        target_of_label=np.arange(len(own_label_edges) - 1).repeat(np.diff(own_label_edges)),
    )


def _share_targets(held_edges: np.ndarray, rank: int) -> tuple[np.ndarray, list[list[int]]]:
    """Divide the targets evenly among the ranks. Return the new edges, and the `head_route` of `rank`.

    Rank r holds the targets from `held_edges[r]` to `held_edges[r + 1]`. Labels cluster in the answer at the end of a
    sample, so one rank may hold most of them. The others would then wait while it runs the LM head.
    """
    counts = np.diff(held_edges)
    if counts.max() - counts.mean() < _TARGETS_WORTH_MOVING:
        return held_edges, []
    num_ranks = len(counts)
    num_targets = held_edges[-1]
    scored_edges = (np.arange(num_ranks + 1) * num_targets + num_ranks - 1) // num_ranks  # rounded up
    sent = np.diff(scored_edges.clip(held_edges[rank], held_edges[rank + 1]))
    received = np.diff(held_edges.clip(scored_edges[rank], scored_edges[rank + 1]))
    return scored_edges, [sent.tolist(), received.tolist()]


def agree_on_shards(shards: Sequence[Shard | UserError], world: World) -> list[Shard]:
    """Stop if any rank could not build its shard, and tell each shard the largest sizes on any rank.

    All ranks call this together. ZeRO-3 and FSDP2 need them to call a module equally often, so a rank with a smaller
    shard makes as many calls as the largest needs.
    """
    built = [shard for shard in shards if isinstance(shard, Shard)]
    own_sizes = [shard.largest for shard in built]
    own_problems = [str(error) for error in shards if isinstance(error, UserError)]
    by_rank = world.gather((own_sizes, own_problems))
    refuse(dict.fromkeys(problem for _, problems in by_rank for problem in problems))
    largest = np.max([sizes for sizes, _ in by_rank], axis=0).tolist()
    return [replace(shard, largest=ShardSizes(*sizes)) for shard, sizes in zip(built, largest, strict=True)]
