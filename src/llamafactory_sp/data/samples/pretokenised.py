"""Samples from rows that already hold token ids."""

from itertools import pairwise

import numpy as np

from llamafactory_sp.data.conversations.conversation import InvalidRow, UnusableRow
from llamafactory_sp.data.reading.layouts import TokenRow
from llamafactory_sp.data.samples.sample import IGNORED, Labelled


def unpack_token_row(row: TokenRow, vocabulary_size: int) -> list[Labelled]:
    """Return the row's samples without padding. A packed row is split where its mask, positions or lengths say."""
    input_ids = _integers(row.input_ids, "input_ids", None)
    length = len(input_ids)
    labels = input_ids if row.labels is None else _integers(row.labels, "labels", length)
    for name, values in row.masks.items():
        labels = np.where(_flags(values, name, length), labels, IGNORED)
    mask = np.ones(length) if row.attention_mask is None else _integers(row.attention_mask, "attention_mask", length)
    positions = np.arange(length) if row.position_ids is None else _integers(row.position_ids, "position_ids", length)
    sequences = _sequence_numbers(row.seq_lengths, length)

    is_real = mask != 0
    if not is_real.any():
        raise UnusableRow("the row has no tokens")
    input_ids = input_ids[is_real]
    labels = labels[is_real]
    _check_vocabulary(input_ids, "input_ids", vocabulary_size)
    _check_vocabulary(labels[labels != IGNORED], "labels", vocabulary_size)

    starts = _later_starts(mask[is_real], positions[is_real], sequences[is_real])
    return [
        Labelled(input_ids[start:stop].tolist(), labels[start:stop].tolist(), stop - start)
        for start, stop in pairwise([0, *starts.tolist(), len(input_ids)])
    ]


def _check_vocabulary(ids: np.ndarray, name: str, vocabulary_size: int) -> None:
    outside = ids[(ids < 0) | (ids >= vocabulary_size)]
    if len(outside):
        raise InvalidRow(f"{name} holds {outside[0]}, outside the tokenizer's {vocabulary_size} tokens")


def _later_starts(mask: np.ndarray, positions: np.ndarray, sequences: np.ndarray) -> np.ndarray:
    """Return where each sample but the first starts. Trainers mark that in any one of the three."""
    mask_changes = np.diff(mask) != 0
    sequence_changes = np.diff(sequences) != 0
    position_restarts = (positions[1:] == 0) & (positions[:-1] != 0)
    return np.flatnonzero(mask_changes | sequence_changes | position_restarts) + 1


def _flags(values: object, name: str, length: int) -> np.ndarray:
    """Read a mask of labels. Trainers often save one as floating-point numbers."""
    if not isinstance(values, list | tuple) or not all(value in (0, 1) for value in values):
        raise InvalidRow(f"{name} must be a flat list of 0 and 1; to train without it, set ignored_columns: {name}")
    if len(values) != length:
        raise InvalidRow(f"{name} has {len(values)} values for {length} input_ids; pad it with 0 under the prompt")
    return np.array(values, bool)


def _sequence_numbers(seq_lengths: object, length: int) -> np.ndarray:
    """Return each token's sequence, from the lengths that TRL's packing records."""
    if seq_lengths is None:
        return np.zeros(length, int)
    lengths = _integers(seq_lengths, "seq_lengths", None)
    if ((lengths < 0) | (lengths > length)).any() or lengths.sum() != length:
        raise InvalidRow(f"seq_lengths does not add up to the {length} input_ids")
    return np.arange(len(lengths)).repeat(lengths)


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
