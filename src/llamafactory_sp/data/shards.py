"""One rank's shard of a micro-batch."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch

from llamafactory_sp.data.media.family import VisionFamily
from llamafactory_sp.data.media.medium import Medium
from llamafactory_sp.data.media.routing import route_media
from llamafactory_sp.data.samples import IGNORED, Sample
from llamafactory_sp.errors import refuse
from llamafactory_sp.sharding.plan import PADDING, Plan
from llamafactory_sp.sharding.planner import Planner
from llamafactory_sp.sharding.world import World

_LABELS_WORTH_MOVING = 8

Shard = dict[str, Any]
"""A dict, so that the Trainer moves its tensors and counts its tokens. `ShardBuilder.build` lists the keys."""


class _Strand(NamedTuple):
    """A sample of the plan: one sequence, or the two of a pair on one prompt. The arrays have an entry a token."""

    input_ids: np.ndarray
    targets: np.ndarray
    positions: np.ndarray
    sequence: np.ndarray
    media: Sequence[Medium]
    branches: tuple[int, ...] = ()


@dataclass(frozen=True, kw_only=True)
class ShardBuilder:
    planner: Planner
    vision: VisionFamily | None = None
    shares_prompts: bool = True

    def plan(self, samples: Sequence[Sample]) -> Plan:
        return self._plan(list(self._strands(samples)))

    def build(self, samples: Sequence[Sample], rank: int) -> Shard:
        strands = list(self._strands(samples))
        plan = self._plan(strands)
        index = plan.token_index(rank)
        padding = self._strand(Sample(np.zeros(1, int), np.zeros(1, int)), 0)

        def joined(field: str) -> np.ndarray:
            # PADDING is -1, so it picks the token appended here.
            return np.concatenate([getattr(strand, field) for strand in (*strands, padding)], axis=-1).astype(np.int64)

        input_ids, targets, sequence, positions = map(joined, ("input_ids", "targets", "sequence", "positions"))
        sequences = [half for sample in samples for half in sample.sequences()]
        shard: Shard = {}
        if self.vision:
            is_slot = np.isin(input_ids[:-1], self.vision.placeholder_ids)
            input_ids[:-1][is_slot] = self.vision.config.image_token_id  # the slices of a video pass as images
            media = [medium for strand in strands for medium in strand.media]
            shard["media"] = route_media(self.vision, media, is_slot, plan, rank)
        scored, shard["head_route"] = _share_labels(targets != IGNORED, plan, rank)
        spans = np.array([*(strand.positions.max() + 1 for strand in strands), 1]).repeat([*plan.lengths, 1])
        tensors = {
            "input_ids": input_ids[None, index],  # [1, T/P]
            "position_ids": positions[..., None, index],  # [1, T/P], or [3, 1, T/P]
            "attention_mask": (index != PADDING)[None],  # for counting only: the plan does the masking
            "labelled_rows": np.flatnonzero(targets[index] != IGNORED),
            "targets": targets[scored],  # of the rows that this rank's head gets, under `head_route`
            "target_sequence": sequence[scored],
            "sequence": sequence[index],  # numbered through the micro-batch; a pair has two
            "labelled_counts": np.array([(half.labels[1:] != IGNORED).sum() for half in sequences], np.int64),
        }
        # `spans` tells, for each row, how far the positions of its whole sample reach.
        return (
            shard
            | {name: torch.from_numpy(array) for name, array in tensors.items()}
            | {"plan": plan, "spans": spans[index]}
        )

    def _plan(self, strands: list[_Strand]) -> Plan:
        return self.planner.plan([len(strand.input_ids) for strand in strands], [strand.branches for strand in strands])

    def _strands(self, samples: Sequence[Sample]) -> Iterator[_Strand]:
        count = 0
        for sample in samples:
            strands = [self._strand(half, number) for number, half in enumerate(sample.sequences(), count)]
            count += len(strands)
            yield from self._on_one_prompt(*strands) if sample.rejected_from and self.shares_prompts else strands

    def _strand(self, sample: Sample, number: int) -> _Strand:
        ids = sample.input_ids
        positions = self.vision.positions(ids, sample.media) if self.vision else np.arange(len(ids))
        # Shift first: once sharded, the next slot is not always the next token.
        return _Strand(ids, np.append(sample.labels[1:], IGNORED), positions, np.full(len(ids), number), sample.media)

    def _on_one_prompt(self, chosen: _Strand, rejected: _Strand) -> list[_Strand]:
        """Each answer starts with its own copy of the prompt's last token, which predicts its first."""
        trunk = int(np.argmax(chosen.targets != IGNORED))
        if trunk == 0 or (self.vision and chosen.input_ids[trunk] in self.vision.placeholder_ids):
            return [chosen, rejected]
        ids, targets, positions, sequence = (
            np.concatenate([first, second[..., trunk:]], axis=-1)
            for first, second in zip(chosen[:4], rejected[:4], strict=True)
        )
        branches = len(chosen.input_ids) - trunk, len(rejected.input_ids) - trunk
        return [_Strand(ids, targets, positions, sequence, chosen.media, branches)]


def _share_labels(is_labelled: np.ndarray, plan: Plan, rank: int) -> tuple[np.ndarray, list[list[int]]]:
    """The tokens that this rank scores, and the counts of rows that it sends and receives for that, if any move.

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


def agree_on_shards(shards: Sequence[Shard], world: World) -> None:
    """Stop if any rank could not build its shard, and tell each shard the largest sizes on any rank.

    ZeRO-3 and FSDP2 need all ranks to call a module equally often.
    """
    by_rank = world.gather([shard.get("problem") or _sizes(shard) for shard in shards])
    refuse(dict.fromkeys(entry for entries in by_rank for entry in entries if isinstance(entry, str)))
    for shard, of_ranks in zip(shards, zip(*by_rank, strict=True), strict=True):
        shard |= {name: max(of_rank[name] for of_rank in of_ranks) for name in of_ranks[0]}


def _sizes(shard: Shard) -> dict[str, int]:
    return {
        "most_tokens": shard["input_ids"].shape[1],
        "most_labelled": len(shard["targets"]),
        "most_samples": len(shard["plan"].lengths),
        "most_media": shard["media"]["piece_count"] if "media" in shard else 0,
    }
