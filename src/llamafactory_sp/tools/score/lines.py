"""From the scores of all ranks to one line of JSON for each row of a window."""

import math
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple, Self

import numpy as np
from pydantic import TypeAdapter
from transformers import PreTrainedTokenizerFast

from llamafactory_sp.tools.score.windows import RowFacts
from llamafactory_sp.training.evaluation import LabelScores

_DECIMALS = 7
_PLURALS = {"loss": "losses", "divergence": "divergences"}
_LINE = TypeAdapter(dict[str, Any])
"""It writes long lists of numbers several times as fast as the standard library, and NaN as null."""


class Scores(NamedTuple):
    """Entries for single labelled tokens, or for all of a sequence's that one rank has scored."""

    sequences: np.ndarray
    """Their numbers in the window."""
    counts: np.ndarray
    sums: dict[str, np.ndarray]
    """Each figure, such as the loss, summed over an entry's tokens."""
    positions: np.ndarray
    token_ids: np.ndarray
    """These two are empty unless the entries are single tokens."""

    @classmethod
    def of(cls, labels: LabelScores, sequences: np.ndarray, *, per_token: bool) -> Self:
        """Return what a rank sends of one micro-batch. `sequences` has the window's number for each of its own."""
        if per_token:
            ones = np.ones(len(labels.sequences), np.int8)
            return cls(sequences[labels.sequences], ones, labels.figures, labels.positions, labels.token_ids)
        own, entry_of_label, counts = np.unique(labels.sequences, return_inverse=True, return_counts=True)
        sums = {name: np.bincount(entry_of_label, values) for name, values in labels.figures.items()}
        return cls(sequences[own], counts, sums, np.arange(0), np.arange(0))


class LineFormat:
    """Every line of a file has the same keys, as readers of tables expect."""

    def __init__(
        self, figures: Sequence[str], tokenizer: PreTrainedTokenizerFast, *, takes_pairs: bool, per_token: bool
    ) -> None:
        self._figures = figures
        self._takes_pairs = takes_pairs
        self._per_token = per_token
        self._spellings = {token_id: token for token, token_id in tokenizer.get_vocab().items()} if per_token else {}

    def lines(self, rows: Iterable[RowFacts], parts: Sequence[Scores]) -> bytes:
        scores = self._sorted(parts)
        lines = []
        first_sequence = 0
        for row in rows:
            lines.append(_LINE.dump_json(self._line(row, first_sequence, scores)))
            lines.append(b"\n")
            first_sequence += row.sequence_count
        return b"".join(lines)

    def _sorted(self, parts: Sequence[Scores]) -> Scores:
        """Join the parts, in the order of the sequences and of their tokens."""
        parts = [part for part in parts if len(part.sequences)]
        sequences = _joined(part.sequences for part in parts)
        positions = _joined(part.positions for part in parts)
        token_ids = _joined(part.token_ids for part in parts)
        if self._per_token:
            order = np.lexsort((positions, sequences))
            positions = positions[order]
            token_ids = token_ids[order]
        else:
            order = sequences.argsort(kind="stable")
        counts = _joined(part.counts for part in parts)[order]
        sums = {name: _joined(part.sums[name] for part in parts)[order].astype(float) for name in self._figures}
        return Scores(sequences[order], counts, sums, positions, token_ids)

    def _line(self, row: RowFacts, first_sequence: int, scores: Scores) -> dict[str, object]:
        sequences = range(first_sequence, first_sequence + row.sequence_count)
        sides = {"": sequences[:1], "rejected_": sequences[1:]} if self._takes_pairs else {"": sequences}
        means: dict[str, object] = {}
        by_token: dict[str, object] = {}
        note = row.note
        for prefix, own_sequences in sides.items():
            entries = slice(*scores.sequences.searchsorted([own_sequences.start, own_sequences.stop]))
            tokens = int(scores.counts[entries].sum())
            means[f"{prefix}tokens"] = tokens
            for name, sums in scores.sums.items():
                mean = float(sums[entries].sum()) / tokens if tokens else math.nan
                means[f"{prefix}{name}"] = round(mean, _DECIMALS)
                if not math.isfinite(mean):
                    note = note or (f"the {name} is not finite" if tokens else "it has no labelled token")
            if self._per_token:
                lists = self._lists(scores, entries, own_sequences.start)
                by_token |= {f"{prefix}token_{name}": values for name, values in lists.items()}
        line = row.origin._asdict() | means | {"tokens_cut": row.tokens_cut, "note": note}
        return {key: _encodable(value) for key, value in line.items()} | by_token

    def _lists(self, scores: Scores, entries: slice, first_sequence: int) -> dict[str, object]:
        """Return the lists that have an item for each labelled token."""
        token_ids = scores.token_ids[entries].tolist()
        lists: dict[str, object] = {}
        for name, sums in scores.sums.items():
            lists[_PLURALS[name]] = sums[entries].round(_DECIMALS).tolist()
        lists["ids"] = token_ids
        lists["texts"] = list(map(self._spellings.get, token_ids))
        lists["positions"] = scores.positions[entries].tolist()
        lists["sequences"] = (scores.sequences[entries] - first_sequence).tolist()
        return lists


def _joined(arrays: Iterable[np.ndarray]) -> np.ndarray:
    return np.concatenate([np.arange(0), *arrays])


def _encodable(value: object) -> object:
    """Escape the lone surrogates that a file's name, or a note that quotes a row, may hold."""
    if isinstance(value, str):
        return value.encode(errors="backslashreplace").decode()
    return value
