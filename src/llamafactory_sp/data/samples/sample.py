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
        "row": pa.int64(),
        "length": pa.int64(),
        "input_ids": pa.list_(pa.int32()),
        "labels": pa.list_(pa.int32()),
        "rejected_from": pa.int64(),
        "media": pa.large_string(),
        "embedded_files": pa.list_(pa.large_binary()),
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
    """They are not shifted yet, and IGNORED where masked. In a tree, that is where every path masks the token."""
    rejected_from: int = 0
    """A preference pair is prompt + chosen and then, from this index on, prompt + rejected."""
    media: Sequence[MediaItem] = ()
    """The items stand in the order of their tokens. The two halves of a pair share one list."""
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
        if self.tree:
            return len(self.tree.last_segments)
        return 2 if self.rejected_from else 1

    def sequences(self) -> list["Sample"]:
        """Return the sample itself, the two halves of a pair, or the paths of a tree.

        The paths together can be far longer than the tree. The halves have no weight, since a pair's weight applies to
        the loss of the pair.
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
        forest = Forest(tree.lengths, tree.parents)
        media = consecutive(tree.media_counts)
        last = tree.last_segments[number]
        tokens = forest.tokens_at(last, np.arange(forest.ends[last]))
        labelled = tree.labelled_positions(number)
        labels = np.full(len(tokens), IGNORED, self.labels.dtype)
        labels[labelled] = self.labels[tokens[labelled]]
        items = tuple(self.media[item] for segment in forest.path(last) for item in media[segment])
        return Sample(self.input_ids[tokens], labels, media=items, weight=self.weight)


class Labelled(NamedTuple):
    """A sample on its way into a file."""

    input_ids: list[int]
    labels: list[int]
    uncut_length: int
    """The length before cutting. For a pair it is that of the longer half, and for a tree that of the longest path."""
    rejected_from: int = 0
    media: Sequence[MediaItem] = ()
    tree: Tree | None = None
    """With one, `input_ids` and `labels` must not be cut."""
    weight: float = 1.0


class Samples(Protocol):
    """A list of samples whose lengths are known without reading them."""

    lengths: np.ndarray

    def __getitem__(self, index: int) -> Sample: ...

    def origin(self, index: int) -> tuple[str, int]:
        """Return the dataset and the row that a sample comes from."""
        ...


def record_batch(rows: Sequence[int], samples: Sequence[Sample | Labelled]) -> pa.RecordBatch:
    """Return the samples in the form in which files hold them, each with the number of its row."""
    media = [to_columns(sample.media) for sample in samples]
    columns = {
        "row": rows,
        "length": [len(sample.input_ids) for sample in samples],
        "input_ids": [sample.input_ids for sample in samples],
        "labels": [sample.labels for sample in samples],
        "rejected_from": [sample.rejected_from for sample in samples],
        "media": [description for description, _ in media],
        "embedded_files": [files for _, files in media],
        "tree": [sample.tree.to_json() if sample.tree else "" for sample in samples],
        "weights": [_stored_weights(sample.weight) for sample in samples],
    }
    return pa.record_batch(columns, schema=SCHEMA)


def _stored_weights(weight: float | np.ndarray) -> list[float]:
    if isinstance(weight, np.ndarray):
        return weight.tolist()
    return [] if weight == 1 else [weight]


class SampleTable:
    """The samples of an Arrow table. It may lack columns that none of them needs."""

    def __init__(self, table: pa.Table, name: str) -> None:
        self._table = table
        self._name = name
        self._input_ids = table["input_ids"]
        self._labels = table["labels"]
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
        input_ids = self._input_ids[index].values.to_numpy()
        labels = self._labels[index].values.to_numpy()
        tree = Tree.from_json(self._table["tree"][index].as_py()) if self._is_tree[index] else None
        return Sample(input_ids, labels, int(self._rejected_from[index]), self._media(index), tree, self._weight(index))

    def _weight(self, index: int) -> float | np.ndarray:
        if not self._is_weighted[index]:
            return 1.0
        weights = self._table["weights"][index].values.to_numpy()
        return float(weights[0]) if len(weights) == 1 else weights

    def media_files(self) -> Iterator[tuple[str, str]]:
        """Yield the origin and the path of each file that the samples refer to."""
        for index in np.flatnonzero(self._has_media).tolist():
            for item in self._media(index):
                yield from ((item.origin, source) for source in item.sources if isinstance(source, str))

    def _media(self, index: int) -> Sequence[MediaItem]:
        if not self._has_media[index]:
            return ()
        description = self._table["media"][index].as_py()
        embedded_files = self._table["embedded_files"][index].as_py()
        return tuple(from_columns(description, embedded_files))

    def origin(self, index: int) -> tuple[str, int]:
        return self._name, int(self.rows[index])


class SampleFile(SampleTable):
    """The samples of an Arrow file. It is memory-mapped, so the ranks of a machine share one copy."""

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
    """Group the samples by their dataset, in the order in which each first occurs."""
    indices = defaultdict(list)
    for index in range(len(samples.lengths)):
        indices[samples.origin(index)[0]].append(index)
    return {name: Selection([samples], np.array(own)) for name, own in indices.items()}


class Paths:
    """Each path of a tree as a sample of its own. Other samples stay as they are."""

    def __init__(self, samples: Samples) -> None:
        trees = (samples[index].tree for index in range(len(samples.lengths)))
        lengths = [tree.path_lengths() if tree else [own] for tree, own in zip(trees, samples.lengths, strict=True)]
        self._samples = samples
        self._starts = np.cumsum([0, *map(len, lengths)])
        self.lengths = np.fromiter(chain.from_iterable(lengths), np.int64)

    def __getitem__(self, index: int) -> Sample:
        number = _interval(self._starts, index)
        sample = self._samples[number]
        if sample.tree is None:
            return sample
        return sample.sequence(index - self._starts[number])

    def origin(self, index: int) -> tuple[str, int]:
        return self._samples.origin(_interval(self._starts, index))


class Blocks:
    """Pre-training texts as one stream of tokens, cut into samples of at most `length`. No token is dropped."""

    def __init__(self, texts: Samples, length: int, *, keep_apart: bool) -> None:
        """With `keep_apart`, no sample holds tokens of two texts."""
        self._texts = texts
        text_edges = np.cumsum(np.append(0, texts.lengths))
        self._text_edges = text_edges
        if keep_apart:
            long_texts = np.flatnonzero(texts.lengths > length).tolist()
            cuts = [np.arange(text_edges[text], text_edges[text + 1], length) for text in long_texts]
            self._edges = np.unique(np.concatenate([text_edges, *cuts]))
        else:
            num_tokens = text_edges[-1]
            self._edges = np.append(np.arange(0, num_tokens, length), num_tokens)
        self.lengths = np.diff(self._edges)

    def __getitem__(self, index: int) -> Sample:
        start, stop = self._edges[index : index + 2]
        input_ids = []
        labels = []
        weights = []
        for text in range(_interval(self._text_edges, start), _interval(self._text_edges, stop - 1) + 1):
            sample = self._texts[text]
            offset = self._text_edges[text]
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
    """Return the number of the interval between two edges that holds the position."""
    return int(edges.searchsorted(position, side="right")) - 1
