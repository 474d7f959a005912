"""Fitting samples into packs, which the sampler deals out."""

from collections.abc import Mapping
from typing import Self

import numpy as np

from llamafactory_sp.config.options import DataOptions
from llamafactory_sp.data.batching.best_fit import best_fit_decreasing
from llamafactory_sp.data.batching.prefix_groups import group_by_prefix
from llamafactory_sp.data.media.processor import MediaProcessor
from llamafactory_sp.data.reading.stage import DataStage
from llamafactory_sp.data.samples.sample import Blocks, Paths, Samples, Selection, by_dataset
from llamafactory_sp.data.templates.setup import Tokenisation


class Packs:
    """Lists of sample indices, ordered by their first sample. Nothing is copied or padded."""

    def __init__(self, samples: Samples, pack_of_sample: np.ndarray, added_lengths: np.ndarray) -> None:
        """`added_lengths` is what each sample adds to its pack, which is less if that already holds its start."""
        _, first_sample, pack = np.unique(pack_of_sample, return_index=True, return_inverse=True)
        self.samples = samples
        self._members = np.argsort(first_sample[pack], kind="stable")
        sample_counts = np.bincount(pack)[np.argsort(first_sample)]
        self._edges = np.append(0, np.cumsum(sample_counts))
        self.lengths = np.add.reduceat(added_lengths[self._members], self._edges[:-1])
        squares = added_lengths * (2.0 * samples.lengths - added_lengths)  # less the square of a start that is shared
        self.squared_lengths = np.add.reduceat(squares[self._members], self._edges[:-1])
        """The sum of the squared lengths in each pack, with which its attention grows."""
        self._pack_of_sample = pack
        self._added_lengths = added_lengths
        self.datasets: Mapping[str, int] = {}
        """The datasets that are kept apart, each with the number of its first pack."""

    @classmethod
    def one_sample_each(cls, samples: Samples) -> Self:
        return cls(samples, np.arange(len(samples.lengths)), samples.lengths)

    @classmethod
    def fitted(cls, samples: Samples, capacity: int, extra_room: np.ndarray | int = 0) -> Self:
        """`extra_room` is what each sample takes of the capacity beyond its length."""
        return cls(samples, best_fit_decreasing(samples.lengths + extra_room, capacity), samples.lengths)

    @classmethod
    def grouped(
        cls,
        samples: Samples,
        capacity: int,
        vision: MediaProcessor | None,
        state_cost: int = 0,
        extra_room: np.ndarray | int = 0,
    ) -> Self:
        return cls(samples, *group_by_prefix(samples, capacity, vision, state_cost, extra_room))

    @classmethod
    def apart(cls, datasets: Mapping[str, Self]) -> Self:
        """Put the packs of several datasets one after the other."""
        parts = list(datasets.values())
        firsts = np.cumsum([0, *map(len, parts[:-1])]).tolist()
        packs = np.concatenate([part._pack_of_sample + first for part, first in zip(parts, firsts, strict=True)])
        added_lengths = np.concatenate([part._added_lengths for part in parts])
        joined = cls(Selection([part.samples for part in parts]), packs, added_lengths)
        joined.datasets = dict(zip(datasets, firsts, strict=True))
        return joined

    def __len__(self) -> int:
        return len(self.lengths)

    def origin(self, member: int) -> tuple[str, int]:
        return self.samples.origin(member)

    def members(self, packs: list[int]) -> list[int]:
        """Return the indices of the samples in those packs."""
        members: list[int] = []
        for pack in packs:
            members += self._members[self._edges[pack] : self._edges[pack + 1]].tolist()
        return members


def cut_into_blocks(samples: Samples, stage: DataStage, options: DataOptions) -> Samples:
    """Cut texts into blocks of `cutoff_len`, if the stage joins them. Other samples stay as they are."""
    if stage.joins_texts(options):
        return Blocks(samples, options.cutoff_len, keep_apart=options.neat_packing)
    return samples


def cut_for_evaluation(samples: Samples, stage: DataStage, options: DataOptions) -> Samples:
    """Cut as for training, except that under `eval_on_each_dataset` no block holds texts of two datasets."""
    parts = by_dataset(samples).values() if options.eval_on_each_dataset else [samples]
    return Selection([cut_into_blocks(part, stage, options) for part in parts])


def pack_samples(samples: Samples, tokenisation: Tokenisation, options: DataOptions) -> Packs:
    """Pack the samples as the options say. If the model cannot share, every token of every path takes room."""
    extra_room: np.ndarray | int = 0
    if options.split_turns or options.tokenized_path:  # only these give trees
        if not tokenisation.can_share:
            samples = Paths(samples)
        elif tokenisation.state_cost:
            extra_room = _room_for_branches(samples, tokenisation.state_cost)
    if options.group_by_prefix and tokenisation.can_share:
        return Packs.grouped(samples, options.cutoff_len, tokenisation.vision, tokenisation.state_cost, extra_room)
    if tokenisation.stage.packs(options):
        return Packs.fitted(samples, options.cutoff_len, extra_room)
    return Packs.one_sample_each(samples)


def _room_for_branches(samples: Samples, state_cost: int) -> np.ndarray:
    """Return the tokens that each tree costs beyond its own. A branch takes a state, or else copies a short start."""
    room = np.zeros(len(samples.lengths), np.int64)
    for index, length in enumerate(samples.lengths):
        tree = samples[index].tree
        if tree:
            paths = tree.path_lengths()
            room[index] = min(state_cost * (len(paths) - 1), sum(paths) - length)
    return room


def pack_for_evaluation(samples: Samples, tokenisation: Tokenisation, options: DataOptions) -> Packs:
    if not options.eval_on_each_dataset:
        return pack_samples(samples, tokenisation, options)
    return Packs.apart({name: pack_samples(own, tokenisation, options) for name, own in by_dataset(samples).items()})
