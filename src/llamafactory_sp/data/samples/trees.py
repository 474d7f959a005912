"""Making one tree-shaped sample of several sequences."""

from collections.abc import Iterable, Iterator
from itertools import groupby

import numpy as np

from llamafactory_sp.data.media.features import FeatureNumbers
from llamafactory_sp.data.media.processor import MediaProcessor
from llamafactory_sp.data.samples.radix_tree import RadixTree, common_length
from llamafactory_sp.data.samples.sample import IGNORED, Labelled, Tree


def trees_within(paths: Iterable[Labelled], cutoff_len: int, vision: MediaProcessor | None) -> Iterator[Labelled]:
    """Join a conversation's paths, in order, into trees of at most `cutoff_len` tokens each."""
    tree_number = 0
    size = 0
    previous = np.empty(0, np.int64)

    def number_of_tree(path: Labelled) -> int:
        nonlocal tree_number, size, previous
        ids = np.asarray(path.input_ids, np.int64)
        # The tree holds at least what a path shares with the one before it.
        size += len(ids) - common_length(previous, ids)
        if size > cutoff_len:
            tree_number += 1
            size = len(ids)
        previous = ids
        return tree_number

    for _, paths_of_tree in groupby(paths, number_of_tree):
        yield join_paths(paths_of_tree, vision)


def join_paths(paths: Iterable[Labelled], vision: MediaProcessor | None = None) -> Labelled:
    """Return one sample that trains as `paths` would, and stores the starts that they share once.

    Each path is one sequence, already cut to length, and labels a token with itself or not at all. Its media must fit
    its placeholders, and need `vision`. Paths may label a shared token differently, and one may be the start of
    another. They are taken one at a time, so a generator never holds them all. `Sample.sequences` gives them back.
    """
    radix = RadixTree(rows=2)
    features = FeatureNumbers(vision)
    ends = []
    labelled_runs = []
    uncut_length = 0
    for path in paths:
        ids = np.asarray(path.input_ids, np.int64)
        labels = np.asarray(path.labels, np.int64)
        assert not path.tree
        assert not path.rejected_from
        assert ((labels == ids) | (labels == IGNORED)).all()
        ends.append(radix.add(np.stack([features.keys(ids, path.media), ids])))
        # Each run of labelled tokens has two edges: its start and its stop.
        edges = np.flatnonzero(np.diff(labels != IGNORED, prepend=False, append=False))
        labelled_runs.append(edges.reshape(-1, 2).tolist())
        uncut_length = max(uncut_length, path.uncut_length)

    forest, (keys, ids), segment_of = radix.flattened()
    media = [features.items_in(keys[tokens.start : tokens.stop]) for tokens in forest.tokens]
    tree = Tree(
        lengths=forest.lengths,
        parents=forest.parents,
        media_counts=[len(of_segment) for of_segment in media],
        last_segments=[segment_of[end] for end in ends],
        labelled_runs=labelled_runs,
    )
    labels = np.full_like(ids, IGNORED)
    for number, last in enumerate(tree.last_segments):
        tokens = forest.tokens_at(last, tree.labelled_positions(number))
        labels[tokens] = ids[tokens]
    items = [item for of_segment in media for item in of_segment]
    return Labelled(ids.tolist(), labels.tolist(), uncut_length, media=items, tree=tree if len(ends) > 1 else None)
