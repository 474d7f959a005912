"""A few of the user's samples, short enough for stock eager attention."""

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
_PATHS = 4
_MEDIA_ALLOWANCE = 8
"""A sample with media cannot be cut, so it may be this many times as long."""


class Chosen:
    def __init__(self, samples: Sequence[Sample], origins: Sequence[tuple[str, int]]) -> None:
        self.samples, self.origins = samples, origins
        self.lengths = np.array([len(sample.input_ids) for sample in samples])

    def __getitem__(self, index: int) -> Sample:
        return self.samples[index]

    def origin(self, index: int) -> tuple[str, int]:
        return self.origins[index]

    def renumbered(self, vocabulary: np.ndarray) -> "Chosen":
        """With each token replaced by its place in the sorted `vocabulary`."""

        def places(tokens: np.ndarray) -> np.ndarray:
            return np.where(tokens == IGNORED, IGNORED, vocabulary.searchsorted(tokens))

        samples = [one._replace(input_ids=places(one.input_ids), labels=places(one.labels)) for one in self.samples]
        return Chosen(samples, self.origins)


def choose(samples: Samples, max_tokens: int, takes_media: bool) -> Chosen:
    """The longest, the middle and the shortest text, and the shortest sample with each kind of media."""
    spread = np.unique(np.linspace(0, len(samples.lengths) - 1, 5 * ROWS_READ).astype(int))
    by_length = [int(index) for index in spread[np.argsort(samples.lengths[spread], kind="stable")]]
    by_length = [index for index in by_length if samples[index].labelled_count]
    texts = [index for index in by_length if not samples[index].media]
    picks = [texts[int(place)] for place in np.linspace(len(texts) - 1, 0, _TEXT_SAMPLES)] if texts else []
    if takes_media and len(texts) == len(by_length):
        logger.warning("The first %d rows hold no image or video, so only text is checked.", ROWS_READ)
    for kind in ("image", "video"):
        with_kind = [index for index in by_length if any(item.kind == kind for item in samples[index].media)]
        if with_kind and samples.lengths[with_kind[0]] > _MEDIA_ALLOWANCE * max_tokens:
            logger.warning("No row with a %s is short enough to be checked. Raise --max_tokens.", kind)
        else:
            picks += with_kind[:1]
    if not (picks := list(dict.fromkeys(picks))):
        raise UserError(
            "No sample has labels and is short enough. Raise --max_tokens, or check the data with `inspect`."
        )
    chosen = [_shortened(samples[index], max_tokens) for index in picks]
    return Chosen([_forked(chosen[0]), *chosen[1:]], list(map(samples.origin, picks)))


def _shortened(sample: Sample, max_tokens: int) -> Sample:
    """To the tokens round the start of each sequence's labels. What the sequences share is cut alike in all."""
    if sample.media:
        return sample._replace(weight=1.0)  # as for the others: weights of both signs could cancel out
    sequences = [sequence for sequence in sample.sequences() if sequence.labelled_count or not sample.tree][:_PATHS]
    radix = RadixTree(rows=1)
    ends = [radix.add(sequence.input_ids[None]) for sequence in sequences]
    forest, table, segment_of = radix.flattened()
    paths = [forest.tokens_at(segment_of[end], np.arange(forest.ends[segment_of[end]])) for end in ends]
    is_kept, width = np.zeros(table.shape[1], bool), max_tokens // (len(paths) + (len(paths) > 1))
    for tokens, sequence in zip(paths, sequences, strict=True):
        start = max(int(np.argmax(sequence.labels != IGNORED)) - width // 2, 0)
        is_kept[tokens[start : start + width]] = True
        is_kept[tokens[:width]] |= len(paths) > 1  # the sequences may part long before their labels
    cut = [
        Sample(sequence.input_ids[is_kept[tokens]], sequence.labels[is_kept[tokens]])
        for tokens, sequence in zip(paths, sequences, strict=True)
    ]
    if sample.tree:
        return _joined(cut)
    ids, labels = (np.concatenate([getattr(half, name) for half in cut]) for name in ("input_ids", "labels"))
    return Sample(ids, labels, len(cut[0].input_ids) if sample.rejected_from else 0)


def _forked(sample: Sample) -> Sample:
    """One sequence becomes a tree of three, so that sharing is checked even if these few samples start differently."""
    if sample.media or sample.tree or sample.rejected_from:
        return sample
    places = np.arange(length := len(sample.input_ids))
    forks = length, 3 * length // 4, length // 2
    orders = [np.r_[places[:fork], places[fork:][::-1][: length // 4]] for fork in forks if fork]
    return _joined([Sample(sample.input_ids[order], sample.labels[order]) for order in orders])


def _joined(paths: Sequence[Sample]) -> Sample:
    tree = join_paths(
        Labelled(ids.tolist(), np.where(labels == IGNORED, IGNORED, ids).tolist(), len(ids))
        for ids, labels, *_ in paths
    )
    return Sample(np.array(tree.input_ids), np.array(tree.labels), tree=tree.tree)
