"""A micro-batch's samples as one forest, which holds each shared start once."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from llamafactory_sp.data.media.features import FeatureNumbers
from llamafactory_sp.data.media.item import MediaItem
from llamafactory_sp.data.media.processor import MediaProcessor
from llamafactory_sp.data.samples.radix_tree import Node, RadixTree
from llamafactory_sp.data.samples.sample import IGNORED, Sample, Tree
from llamafactory_sp.sharding.blocks import consecutive
from llamafactory_sp.sharding.forest import Forest


class Labels(NamedTuple):
    """An entry for each labelled token of each sequence."""

    token: np.ndarray
    """The forest's token that predicts it. The last one before a fork predicts a token for each branch."""
    target: np.ndarray
    sequence: np.ndarray
    position: np.ndarray
    """The position of the target in its sequence."""
    weight: np.ndarray


class Merged(NamedTuple):
    forest: Forest
    keys: np.ndarray
    """The key of each of the forest's tokens, as `FeatureNumbers` gives it."""
    positions: np.ndarray  # [T], or [3, T]
    media: list[MediaItem]
    """Each distinct item, in the order of the features' numbers."""
    labels: Labels
    sequence_lengths: list[int]
    last_segments: list[int]
    """The forest's segment with which each sequence ends."""


class _Sequence(NamedTuple):
    end: Node
    labelled: np.ndarray
    """The positions of its labels."""
    targets: np.ndarray
    weights: np.ndarray


def merge_samples(samples: Sequence[Sample], vision: MediaProcessor | None, *, shares: bool) -> Merged:
    """Merge the samples into one forest. Unless it `shares`, each sequence is one root, and they keep their order."""
    merger = _Merger(vision, shares)
    sequences = [sequence for sample in samples for sequence in merger.add(sample)]
    forest, table, segment_of = merger.radix.flattened()
    # Shift first: once sharded, the next slot is not always the next token.
    tokens = [forest.tokens_at(segment_of[sequence.end], sequence.labelled - 1) for sequence in sequences]
    labels = Labels(
        token=np.concatenate([np.arange(0), *tokens]),
        target=np.concatenate([np.arange(0), *(sequence.targets for sequence in sequences)]),
        sequence=np.arange(len(sequences)).repeat([len(of_sequence) for of_sequence in tokens]),
        position=np.concatenate([np.arange(0), *(sequence.labelled for sequence in sequences)]),
        weight=np.concatenate([np.zeros(0), *(sequence.weights for sequence in sequences)]),
    )
    keys = table[0]
    positions = table[1:]  # [1, T], or [3, T] under M-RoPE
    if len(positions) == 1:
        positions = positions[0]
    last_segments = [segment_of[sequence.end] for sequence in sequences]
    lengths = [forest.ends[segment] for segment in last_segments]
    return Merged(forest, keys, positions, list(merger.features.items.values()), labels, lengths, last_segments)


def _weights_at(sample: Sample, tokens: np.ndarray) -> np.ndarray:
    return np.broadcast_to(sample.weight, len(sample.input_ids))[tokens]


class _Merger:
    def __init__(self, vision: MediaProcessor | None, shares: bool) -> None:
        self._vision = vision
        self._shares = shares
        self.features = FeatureNumbers(vision)
        self.radix = RadixTree(rows=len(self._table(np.zeros(1, int), ())), shares=shares)

    def add(self, sample: Sample) -> Iterator[_Sequence]:
        if sample.tree and self._shares:
            yield from self._add_tree(sample, sample.tree)
            return
        for sequence in sample.sequences():
            labelled = np.flatnonzero(sequence.labels[1:] != IGNORED) + 1
            end = self.radix.add(self._table(sequence.input_ids, sequence.media))
            yield _Sequence(end, labelled, sequence.labels[labelled], _weights_at(sequence, labelled))

    def _add_tree(self, sample: Sample, tree: Tree) -> Iterator[_Sequence]:
        """Add a tree a segment at a time, as its paths together can be far longer than it."""
        stored = Forest(tree.lengths, tree.parents)
        ends: dict[int | None, tuple[Node | None, int]] = {None: (None, 0)}  # with the position that follows
        for segment, (tokens, items) in enumerate(zip(stored.tokens, consecutive(tree.media_counts), strict=True)):
            after, position = ends[stored.parents[segment]]
            # Under M-RoPE an image advances the position by less than its tokens. One more token shows by how much.
            ids = np.append(sample.input_ids[tokens.start : tokens.stop], -1)
            table = self._table(ids, sample.media[items.start : items.stop])
            table[1:] += position
            ends[segment] = self.radix.add(table[:, :-1], after), int(table[1, -1])
        for path, last in enumerate(tree.last_segments):
            end = ends[last][0]
            labelled = tree.labelled_positions(path)
            assert end
            labelled = labelled[labelled > 0]
            targets = stored.tokens_at(last, labelled)
            yield _Sequence(end, labelled, sample.labels[targets], _weights_at(sample, targets))

    def _table(self, input_ids: np.ndarray, media: Sequence[MediaItem]) -> np.ndarray:
        """Return the tokens as the radix tree takes them: a row of keys, and one or three of positions."""
        positions = self._vision.positions(input_ids, media) if self._vision else np.arange(len(input_ids))
        return np.vstack([self.features.keys(input_ids, media), positions])
