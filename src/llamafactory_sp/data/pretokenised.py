"""Samples from rows that already hold token ids."""

from itertools import pairwise

import numpy as np

from llamafactory_sp.data.conversation import InvalidRow, UnusableRow
from llamafactory_sp.data.reading.layouts import TokenRow
from llamafactory_sp.data.samples import IGNORED, Labelled


def unpack_token_row(row: TokenRow, vocabulary_size: int) -> list[Labelled]:
    """Padding goes, and a row that was packed, as told by its mask's numbers or its positions, comes apart again."""
    input_ids = _integers(row.input_ids, "input_ids", None)
    length = len(input_ids)
    labels = input_ids if row.labels is None else _integers(row.labels, "labels", length)
    mask = np.ones(length) if row.attention_mask is None else _integers(row.attention_mask, "attention_mask", length)
    positions = np.arange(length) if row.position_ids is None else _integers(row.position_ids, "position_ids", length)
    input_ids, labels, positions, mask = (values[mask != 0] for values in (input_ids, labels, positions, mask))
    if len(input_ids) == 0:
        raise UnusableRow("the row has no tokens")
    for name, values in (("input_ids", input_ids), ("labels", labels[labels != IGNORED])):
        if len(outside := values[(values < 0) | (values >= vocabulary_size)]):
            raise InvalidRow(f"{name} holds {outside[0]}, outside the tokenizer's {vocabulary_size} tokens")
    starts = np.flatnonzero((mask[1:] != mask[:-1]) | ((positions[1:] == 0) & (positions[:-1] != 0))) + 1
    return [
        Labelled(input_ids[start:stop].tolist(), labels[start:stop].tolist(), stop - start)
        for start, stop in pairwise([0, *starts.tolist(), len(input_ids)])
    ]


def _integers(values: object, name: str, length: int | None) -> np.ndarray:
    try:
        array = np.asarray(values)
    except ValueError:
        array = np.empty(())
    if array.ndim != 1 or (len(array) and array.dtype.kind not in "iub"):
        raise InvalidRow(f"{name} is not a flat list of whole numbers")
    if length is not None and len(array) != length:
        raise InvalidRow(f"{name} has {len(array)} values for {length} input_ids")
    return array.astype(np.int64)
