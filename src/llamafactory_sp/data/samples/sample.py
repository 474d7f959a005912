"""Tokenised samples: their Arrow files, and views that choose among them, unfold them or cut them into blocks."""

import json
from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import chain
from pathlib import Path
from typing import NamedTuple, Protocol, Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from llamafactory_sp.data.media.item import MediaItem, from_columns, to_columns
from llamafactory_sp.sharding.blocks import consecutive
from llamafactory_sp.sharding.forest import Forest, Parents

IGNORED = -100
SCHEMA = pa.schema(
    {
        **{"row": pa.int64(), "length": pa.int64(), "input_ids": pa.list_(pa.int32()), "labels": pa.list_(pa.int32())},
        **{"rejected_from": pa.int64(), "media": pa.large_string(), "embedded_files": pa.list_(pa.large_binary())},
        "tree": pa.large_string(),
        "weights": pa.list_(pa.float32()),  # none for a weight of 1, or else one for the sample or for each token
    }
)


class Tree(NamedTuple):
    """How the tokens of a sample form several paths, which hold what they share once. See `trees.join_paths`.

    The tokens are those of the segments laid end to end. The fields' names are keys in tokenized_path folders.
    """

    lengths: Sequence[int]
    parents: Parents
    media_counts: Sequence[int]
    """These three have an entry for each segment."""
    last_segments: Sequence[int]
    labelled_runs: Sequence[Sequence[Sequence[int]]]
    """These two have one for each path. A run is a start and a stop, as positions in the path."""

    def labelled_positions(self, path: int) -> np.ndarray:
        return np.concatenate([np.arange(0), *(np.arange(*run) for run in self.labelled_runs[path])])

    def path_lengths(self) -> list[int]:
        ends = Forest(self.lengths, self.parents).ends
        return [ends[last] for last in self.last_segments]

    def to_json(self) -> str:
        return json.dumps(self._asdict(), separators=(",", ":"))

    @classmethod
    def from_json(cls, text: str) -> Self:
        return cls(**json.loads(text))


class Sample(NamedTuple):
    input_ids: np.ndarray
    labels: np.ndarray
    """Not shifted yet, and IGNORED where masked. In a tree, where every path masks it."""
    rejected_from: int = 0
    """A preference pair is prompt + chosen and then, from this index on, prompt + rejected."""
    media: Sequence[MediaItem] = ()
    """In the order of their tokens. For a pair, those of either half."""
    tree: Tree | None = None
    weight: float | np.ndarray = 1.0
    """The factor of its loss. A block of texts whose weights differ has one for each token."""

    @property
    def is_weighted(self) -> bool:
        return isinstance(self.weight, np.ndarray) or self.weight != 1

    @property
    def labelled_count(self) -> int:
        if self.tree:
            return sum(stop - max(start, 1) for runs in self.tree.labelled_runs for start, stop in runs)
        return int((self.labels[1:] != IGNORED).sum())

    @property
    def sequence_count(self) -> int:
        return len(self.tree.last_segments) if self.tree else 1 + bool(self.rejected_from)

    def sequences(self) -> list["Sample"]:
        """Itself, the two halves of a pair, or the paths of a tree, which together can be far longer than it.

        The halves have no weight, since a pair's weight applies to the loss of the pair.
        """
        return list(map(self.sequence, range(self.sequence_count)))

    def sequence(self, number: int) -> "Sample":
        if self.tree:
            return self._path(self.tree, number)
        if not self.rejected_from:
            return self
        half = slice(self.rejected_from, None) if number else slice(self.rejected_from)
        return Sample(self.input_ids[half], self.labels[half], media=self.media)

    def _path(self, tree: Tree, number: int) -> "Sample":
        forest, media = Forest(tree.lengths, tree.parents), consecutive(tree.media_counts)
        last = tree.last_segments[number]
        tokens, labelled = forest.tokens_at(last, np.arange(forest.ends[last])), tree.labelled_positions(number)
        labels = np.full(len(tokens), IGNORED, self.labels.dtype)
        labels[labelled] = self.labels[tokens[labelled]]
        items = tuple(self.media[item] for segment in forest.path(last) for item in media[segment])
        return Sample(self.input_ids[tokens], labels, media=items, weight=self.weight)


class Labelled(NamedTuple):
    """A sample on its way into a file."""

    input_ids: list[int]
    labels: list[int]
    uncut_length: int
    """For a pair, that of its longer half, and for a tree, that of its longest path."""
    rejected_from: int = 0
    media: Sequence[MediaItem] = ()
    tree: Tree | None = None
    """With one, `input_ids` and `labels` must not be cut."""
    weight: float = 1.0


class Samples(Protocol):
    lengths: np.ndarray

    def __getitem__(self, index: int) -> Sample: ...

    def origin(self, index: int) -> tuple[str, int]:
        """The dataset and the row that a sample comes from."""
        ...


def record_batch(rows: Sequence[int], samples: Sequence[Sample | Labelled]) -> pa.RecordBatch:
    records = [
        (
            *(row, len(sample.input_ids), sample.input_ids, sample.labels, sample.rejected_from),
            *(*to_columns(sample.media), sample.tree.to_json() if sample.tree else "", _stored_weights(sample.weight)),
        )
        for row, sample in zip(rows, samples, strict=True)
    ]
    return pa.record_batch(list(zip(*records, strict=True)) or [[]] * len(SCHEMA), schema=SCHEMA)


def _stored_weights(weight: float | np.ndarray) -> list[float]:
    if isinstance(weight, np.ndarray):
        return weight.tolist()
    return [] if weight == 1 else [weight]


class SampleTable:
    def __init__(self, table: pa.Table, name: str) -> None:
        self._table, self._name = table, name
        self.lengths = self._table["length"].to_numpy()
        self.rows = self._table["row"].to_numpy()
        self._rejected_from = self._has_media = self._is_tree = np.zeros(len(self.rows), bool)
        if "media" in self._table.column_names:  # files of plain text may lack the columns after `labels`
            self._rejected_from = self._table["rejected_from"].to_numpy()
            self._has_media = pc.not_equal(self._table["media"], "").to_numpy()
        if "tree" in self._table.column_names:
            self._is_tree = pc.not_equal(self._table["tree"], "").to_numpy()
        self._is_weighted = np.zeros(len(self.rows), bool)
        if "weights" in self._table.column_names:
            self._is_weighted = pc.list_value_length(self._table["weights"]).to_numpy() > 0

    def __getitem__(self, index: int) -> Sample:
        input_ids, labels = (self._table[column][index].values.to_numpy() for column in ("input_ids", "labels"))
        tree = Tree.from_json(self._table["tree"][index].as_py()) if self._is_tree[index] else None
        return Sample(input_ids, labels, int(self._rejected_from[index]), self._media(index), tree, self._weight(index))

    def _weight(self, index: int) -> float | np.ndarray:
        if not self._is_weighted[index]:
            return 1.0
        weights = self._table["weights"][index].values.to_numpy()
        return float(weights[0]) if len(weights) == 1 else weights

    def media_files(self) -> Iterator[tuple[str, str]]:
        """The origin and the path of each file that the samples refer to."""
        for index in np.flatnonzero(self._has_media).tolist():
            for item in self._media(index):
                yield from ((item.origin, source) for source in item.sources if isinstance(source, str))

    def _media(self, index: int) -> Sequence[MediaItem]:
        if not self._has_media[index]:
            return ()
        return tuple(from_columns(*(self._table[column][index].as_py() for column in ("media", "embedded_files"))))

    def origin(self, index: int) -> tuple[str, int]:
        return self._name, int(self.rows[index])


class SampleFile(SampleTable):
    """Memory-mapped, so the ranks of a machine share one copy."""

    def __init__(self, path: Path, name: str) -> None:
        super().__init__(pa.ipc.open_file(pa.memory_map(str(path))).read_all(), name)
        self._path = path

    def __reduce__(self) -> tuple[object, ...]:
        return SampleFile, (self._path, self._name)


class Selection:
    """Samples chosen by their index in the parts laid end to end."""

    def __init__(self, parts: Sequence[Samples], indices: np.ndarray | None = None) -> None:
        lengths = np.concatenate([part.lengths for part in parts])
        self._parts = parts
        self._starts = np.cumsum([0, *(len(part.lengths) for part in parts)])
        self.indices = np.arange(len(lengths)) if indices is None else indices
        self.lengths = lengths[self.indices]

    def __getitem__(self, index: int) -> Sample:
        part, place = self._locate(index)
        return part[place]

    def origin(self, index: int) -> tuple[str, int]:
        part, place = self._locate(index)
        return part.origin(place)

    def _locate(self, index: int) -> tuple[Samples, int]:
        part = _interval(self._starts, self.indices[index])
        return self._parts[part], int(self.indices[index] - self._starts[part])


def by_dataset(samples: Samples) -> dict[str, Samples]:
    """In the order in which each first occurs."""
    indices = defaultdict(list)
    for index in range(len(samples.lengths)):
        indices[samples.origin(index)[0]].append(index)
    return {name: Selection([samples], np.array(own)) for name, own in indices.items()}


class Paths:
    """Each path of a tree as a sample of its own. Other samples stay as they are."""

    def __init__(self, samples: Samples) -> None:
        trees = (samples[index].tree for index in range(len(samples.lengths)))
        lengths = [tree.path_lengths() if tree else [own] for tree, own in zip(trees, samples.lengths, strict=True)]
        self._samples, self._starts = samples, np.cumsum([0, *map(len, lengths)])
        self.lengths = np.fromiter(chain.from_iterable(lengths), np.int64)

    def __getitem__(self, index: int) -> Sample:
        sample = self._samples[number := _interval(self._starts, index)]
        return sample.sequence(index - self._starts[number]) if sample.tree else sample

    def origin(self, index: int) -> tuple[str, int]:
        return self._samples.origin(_interval(self._starts, index))


class Blocks:
    """Pre-training texts as one stream of tokens, cut into samples of at most `length`. No token is dropped."""

    def __init__(self, texts: Samples, length: int, *, keep_apart: bool) -> None:
        self._texts = texts
        self._text_edges = edges = np.cumsum(np.r_[0, texts.lengths])
        if keep_apart:
            inner = [np.arange(edges[i], edges[i + 1], length) for i in np.flatnonzero(texts.lengths > length).tolist()]
            self._edges = np.unique(np.concatenate([edges, *inner]))
        else:
            self._edges = np.r_[np.arange(0, edges[-1], length), edges[-1]]
        self.lengths = np.diff(self._edges)

    def __getitem__(self, index: int) -> Sample:
        start, stop = self._edges[index : index + 2]
        input_ids, labels, weights = [], [], []
        for text in range(_interval(self._text_edges, start), _interval(self._text_edges, stop - 1) + 1):
            sample, offset = self._texts[text], self._text_edges[text]
            inside = slice(max(start - offset, 0), stop - offset)
            input_ids.append(sample.input_ids[inside])
            labels.append(sample.labels[inside])
            weights.append(float(sample.weight))
        block = Sample(np.concatenate(input_ids), np.concatenate(labels), weight=weights[0])
        if len(set(weights)) == 1:
            return block
        return block._replace(weight=np.repeat(np.array(weights, np.float32), [len(ids) for ids in input_ids]))

    def origin(self, index: int) -> tuple[str, int]:
        return self._texts.origin(_interval(self._text_edges, self._edges[index]))


def _interval(edges: np.ndarray, position: int) -> int:
    return int(np.searchsorted(edges, position, side="right")) - 1
