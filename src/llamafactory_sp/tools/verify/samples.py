"""Choose a few of the user's samples, and cut them short enough for stock eager attention."""

import logging
from collections.abc import Sequence

import numpy as np

from llamafactory_sp.data.samples.radix_tree import RadixTree
from llamafactory_sp.data.samples.sample import IGNORED, Labelled, Sample, Samples
from llamafactory_sp.data.samples.trees import join_paths
from llamafactory_sp.errors import UserError

logger = logging.getLogger(__name__)

ROWS_READ = 200
_TEXT_SAMPLES = 3
_MAX_PATHS = 4
"""At most this many paths of a tree are checked."""
_MEDIA_ALLOWANCE = 8
"""A sample with media cannot be cut, so it may be this many times as long."""


class Chosen:
    """The samples to check, behind the `Samples` interface that training reads."""

    def __init__(self, samples: Sequence[Sample], origins: Sequence[tuple[str, int]]) -> None:
        self.samples = samples
        self.origins = origins
        self.lengths = np.array([len(sample.input_ids) for sample in samples])

    def __getitem__(self, index: int) -> Sample:
        return self.samples[index]

    def origin(self, index: int) -> tuple[str, int]:
        return self.origins[index]

    def renumbered(self, vocabulary: np.ndarray) -> "Chosen":
        """Return the samples with each token id replaced by its index in the sorted `vocabulary`."""

        def new_ids(tokens: np.ndarray) -> np.ndarray:
            return np.where(tokens == IGNORED, IGNORED, vocabulary.searchsorted(tokens))

        samples = [
            sample._replace(input_ids=new_ids(sample.input_ids), labels=new_ids(sample.labels))
            for sample in self.samples
        ]
        return Chosen(samples, self.origins)


def choose(samples: Samples, max_tokens: int, takes_media: bool) -> Chosen:
    """Choose the longest, the median and the shortest text, and the shortest sample with each kind of media."""
    evenly_spaced = np.unique(np.linspace(0, len(samples.lengths) - 1, 5 * ROWS_READ).astype(int))
    shortest_first = evenly_spaced[np.argsort(samples.lengths[evenly_spaced], kind="stable")].tolist()
    candidates = [index for index in shortest_first if samples[index].labelled_count]
    # A sample of weight 0 has no gradient to compare.
    candidates = [index for index in candidates if _weight_of(samples[index])] or candidates

    picked = []
    texts = [index for index in candidates if not samples[index].media]
    if texts:
        picked = [texts[int(position)] for position in np.linspace(len(texts) - 1, 0, _TEXT_SAMPLES)]
    if takes_media and len(texts) == len(candidates):
        logger.warning("The first %d rows hold no image or video, so only text is checked.", ROWS_READ)

    for kind in ("image", "video"):
        with_kind = [index for index in candidates if any(item.kind == kind for item in samples[index].media)]
        if not with_kind:
            continue
        if samples.lengths[with_kind[0]] > _MEDIA_ALLOWANCE * max_tokens:
            logger.warning("No row with a %s is short enough to be checked. Raise --max_tokens.", kind)
        else:
            picked.append(with_kind[0])

    picked = list(dict.fromkeys(picked))
    if not picked:
        raise UserError(
            "No sample has labels and is short enough. Raise --max_tokens, or check the data with `inspect`."
        )
    chosen = [_shortened(samples[index], max_tokens) for index in picked]
    chosen[0] = _forked(chosen[0])
    weights = _scaled([_weight_of(samples[index]) for index in picked])
    weighted = [sample._replace(weight=weight) for sample, weight in zip(chosen, weights, strict=True)]
    return Chosen(weighted, [samples.origin(index) for index in picked])


def _weight_of(sample: Sample) -> float:
    """Return the sample's weight. Of a block whose texts differ in weight, return the one that is furthest from 0."""
    weights = np.atleast_1d(sample.weight)
    return float(weights[np.abs(weights).argmax()])


def _scaled(weights: list[float]) -> list[float]:
    """Scale the weights so that the largest is 1 or -1. A much smaller step would be lost in the model's rounding."""
    largest = max(map(abs, weights))
    if largest == 0:
        return [1.0] * len(weights)
    return [weight / largest for weight in weights]


def _shortened(sample: Sample, max_tokens: int) -> Sample:
    """Cut a sample down to the tokens around the first label of each of its sequences."""
    if sample.media:
        return sample
    sequences = list(sample.sequences())
    if sample.tree:
        sequences = [sequence for sequence in sequences if sequence.labelled_count]
    cut = _cut_alike(sequences[:_MAX_PATHS], max_tokens)
    if sample.tree:
        return _as_tree(cut)
    input_ids = np.concatenate([sequence.input_ids for sequence in cut])
    labels = np.concatenate([sequence.labels for sequence in cut])
    rejected_from = len(cut[0].input_ids) if sample.rejected_from else 0
    return Sample(input_ids, labels, rejected_from)


def _cut_alike(sequences: Sequence[Sample], max_tokens: int) -> list[Sample]:
    """Cut the sequences so that a token which they share is either kept in all of them or dropped from all."""
    radix = RadixTree(rows=1)
    last_nodes = [radix.add(sequence.input_ids[None]) for sequence in sequences]
    forest, unique_tokens, segment_of = radix.flattened()
    paths = []  # for each sequence, the indices of its tokens among the unique tokens
    for node in last_nodes:
        segment = segment_of[node]
        paths.append(forest.tokens_at(segment, np.arange(forest.ends[segment])))

    # Several sequences may part long before their labels, so they keep one more window, at their start.
    keeps_start = len(paths) > 1
    num_windows = len(paths) + 1 if keeps_start else len(paths)
    width = max_tokens // num_windows
    is_kept = np.zeros(unique_tokens.shape[1], bool)
    for path, sequence in zip(paths, sequences, strict=True):
        first_label = int(np.argmax(sequence.labels != IGNORED))
        start = max(first_label - width // 2, 0)
        is_kept[path[start : start + width]] = True
        if keeps_start:
            is_kept[path[:width]] = True
    return [
        Sample(sequence.input_ids[is_kept[path]], sequence.labels[is_kept[path]])
        for path, sequence in zip(paths, sequences, strict=True)
    ]


def _forked(sample: Sample) -> Sample:
    """Turn a plain sequence into a tree of three, so that prefix sharing is checked whatever the data holds."""
    if sample.media or sample.tree or sample.rejected_from:
        return sample
    length = len(sample.input_ids)
    positions = np.arange(length)
    paths = []
    for fork in (length, 3 * length // 4, length // 2):
        if fork == 0:
            continue
        branch = positions[fork:][::-1][: length // 4]  # reversed, so that it differs from the original
        order = np.concatenate([positions[:fork], branch])
        paths.append(Sample(sample.input_ids[order], sample.labels[order]))
    return _as_tree(paths)


def _as_tree(paths: Sequence[Sample]) -> Sample:
    labelled = []
    for path in paths:
        labels = np.where(path.labels == IGNORED, IGNORED, path.input_ids)
        labelled.append(Labelled(path.input_ids.tolist(), labels.tolist(), len(path.input_ids)))
    joined = join_paths(labelled)
    return Sample(np.array(joined.input_ids), np.array(joined.labels), tree=joined.tree)
