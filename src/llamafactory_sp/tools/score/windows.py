"""Cutting the rows into windows, and dealing each window to the ranks as if it were one optimizer step.

A *sequence* is one text from start to end: a plain sample, one half of a preference pair, or one path of a tree. A
window numbers its sequences in the order of its rows, and the ranks report their losses under those numbers.
"""

import math
import pickle
from collections.abc import Iterable, Iterator
from itertools import chain
from typing import NamedTuple

import numpy as np

from llamafactory_sp.data.batching.loader import MicroBatch
from llamafactory_sp.data.batching.packing import Packs
from llamafactory_sp.data.batching.sampler import StepSampler
from llamafactory_sp.data.samples.radix_tree import common_length
from llamafactory_sp.data.samples.sample import Sample
from llamafactory_sp.sharding.blocks import consecutive
from llamafactory_sp.tools.score.rows import EncodedRow, Origin, Position
from llamafactory_sp.training.setup.layout import Layout

_MICRO_BATCHES = 16
"""A window takes about this many. More would balance hardly any better, and a kill would lose more work."""
_LEAST_GPU_TOKENS = 8192
"""Short samples are packed up to this many tokens for each rank, which keeps a GPU busy."""
_LEAST_CPU_TOKENS = 1024
_MAX_TOKENS = 2**26
_MAX_ROWS = 2**19
"""These two bound the memory of a window whose rows share most of their tokens, or have none."""


class RowFacts(NamedTuple):
    """What a row's line says, apart from its losses."""

    origin: Origin
    sequence_count: int
    tokens_cut: int
    note: str


class Share(NamedTuple):
    """One group's part of a micro-batch."""

    ranks: range
    pickled: bytes | None
    """Its `Work`, which only the group's first rank gets. The job's first rank passes it on without unpickling it."""


class Work(NamedTuple):
    micro_batch: MicroBatch
    sequences: np.ndarray
    """The window's number for each sequence of the micro-batch."""


class Window(NamedTuple):
    """What one rank gets of a window."""

    shares: list[Share]
    """It has one for each micro-batch."""
    end: Position
    pickled_rows: bytes = b""
    """The `RowFacts` of each row. Only the first rank has them."""


class _Filling:
    """The rows of a window while it fills. It offers their samples as `Packs` takes them."""

    def __init__(self) -> None:
        self.rows: list[RowFacts] = []
        self.end = Position()
        self.samples: list[Sample] = []
        self.origins: list[Origin] = []
        self.lengths = np.arange(0)
        """It is set once the window is full."""
        self.longest = 0
        self.tokens = 0
        self.computed_tokens = 0
        """The tokens less the start that each sample shares with the one before it."""

    def __getitem__(self, index: int) -> Sample:
        return self.samples[index]

    def origin(self, index: int) -> tuple[str, int]:
        return self.origins[index].dataset, self.origins[index].row


class WindowDealer:
    def __init__(self, layout: Layout, cutoff_len: int) -> None:
        self._dealer = layout.dealer
        self._builder = layout.builder
        self._num_ranks = layout.world.size
        self._num_groups = layout.group.dp_size
        self._cutoff_len = cutoff_len
        least_tokens = _LEAST_GPU_TOKENS if layout.world.uses_gpu else _LEAST_CPU_TOKENS
        self._least_capacity = least_tokens * layout.group.size

    def windows(self, rows: Iterable[EncodedRow]) -> Iterator[list[Window]]:
        """Yield each window, as a list of what each rank gets."""
        filling = _Filling()
        for row in rows:
            samples = self._samples_to_run(row)
            if self._is_full(filling, samples):
                yield self._deal(filling)
                filling = _Filling()
            self._add(filling, row, samples)
        if filling.rows:
            yield self._deal(filling)

    def _samples_to_run(self, row: EncodedRow) -> list[Sample]:
        samples = list(row.content.samples)
        if not any(sample.labelled_count for sample in samples):
            return []
        if self._builder.shares_prefixes:
            return samples
        return [sequence for sample in samples for sequence in sample.sequences()]

    def _add(self, filling: _Filling, row: EncodedRow, samples: list[Sample]) -> None:
        sequence_count = sum(sample.sequence_count for sample in samples)
        filling.rows.append(RowFacts(row.origin, sequence_count, row.content.tokens_cut, row.content.note))
        filling.end = row.end
        for sample in samples:
            length = len(sample.input_ids)
            filling.tokens += length
            filling.computed_tokens += length - self._shared_length(filling, sample)
            filling.longest = max(filling.longest, length)
            filling.samples.append(sample)
            filling.origins.append(row.origin)

    def _shared_length(self, filling: _Filling, sample: Sample) -> int:
        if not (filling.samples and self._builder.shares_prefixes):
            return 0
        last = filling.samples[-1]
        if [item.sources for item in last.media] != [item.sources for item in sample.media]:
            return 0  # the placeholders of different images have the same ids
        return common_length(last.input_ids, sample.input_ids)

    def _is_full(self, filling: _Filling, next_samples: list[Sample]) -> bool:
        if len(filling.rows) >= _MAX_ROWS:
            return True
        budget = _MICRO_BATCHES * self._num_groups * self._capacity(filling)
        if filling.tokens >= max(_MAX_TOKENS, 2 * budget):
            return True
        if filling.computed_tokens < budget or not next_samples:
            return False
        # Rows that mostly repeat the one before them stay with it, within reason.
        following = next_samples[0]
        repeats = 2 * self._shared_length(filling, following) > len(following.input_ids)
        return not repeats or filling.computed_tokens >= 2 * budget

    def _capacity(self, filling: _Filling) -> int:
        """Return the tokens in a pack. It follows the data, since `cutoff_len` may be far more than a group can hold.

        Up to `cutoff_len`, it is twice the longest sample, which lets others share that sample's start.
        """
        return max(self._least_capacity, min(self._cutoff_len, 2 * filling.longest))

    def _deal(self, filling: _Filling) -> list[Window]:
        by_rank = [Window([], filling.end) for _ in range(self._num_ranks)]
        by_rank[0] = by_rank[0]._replace(pickled_rows=pickle.dumps(filling.rows))
        if not filling.samples:
            return by_rank

        filling.lengths = np.array([len(sample.input_ids) for sample in filling.samples])
        if self._builder.shares_prefixes:
            state_cost = self._builder.planner.state_cost
            packs = Packs.grouped(filling, self._capacity(filling), self._builder.vision, state_cost)
        else:
            packs = Packs.fitted(filling, self._capacity(filling))
        num_micro_batches = math.ceil(len(packs) / self._num_groups)
        sampler = StepSampler(
            lengths=packs.lengths, batch_size=1, accumulation=num_micro_batches, groups=self._num_groups
        )
        sequences_of_sample = consecutive(sample.sequence_count for sample in filling.samples)
        for assignment in chain.from_iterable(self._dealer.deal(packs, sampler.lots(np.arange(len(packs))))):
            samples = [filling.samples[member] for member in assignment.members]
            sequences = chain.from_iterable(sequences_of_sample[member] for member in assignment.members)
            work = Work(MicroBatch(assignment, samples), np.fromiter(sequences, np.int64))
            first_rank, *other_ranks = assignment.ranks
            by_rank[first_rank].shares.append(Share(assignment.ranks, pickle.dumps(work)))
            for rank in other_ranks:
                by_rank[rank].shares.append(Share(assignment.ranks, None))
        return by_rank
