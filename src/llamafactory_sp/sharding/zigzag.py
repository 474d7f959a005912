"""Zigzag order, which makes causal attention cost every rank the same.

A late token attends to more keys than an early one. So a sample is cut into 2P chunks for P ranks, and each rank holds
one early chunk and one late chunk. With P = 4:

    chunk   0  1  2  3  4  5  6  7
    rank    0  1  2  3  3  2  1  0
"""

from collections.abc import Sequence
from typing import TypeVar

T = TypeVar("T")


def chunk_length(length: int, size: int) -> int:
    """Return the length of one chunk, once `length` is padded to a multiple of 2 x `size`."""
    return -(-length // (2 * size))


def zigzag_split(values: Sequence[T], size: int, pad_value: T) -> list[list[T]]:
    """Cut `values` into `size` shards of equal length, after padding their end to a multiple of 2 x `size`.

    >>> zigzag_split([1, 2, 3, 4, 5, 6, 7], 2, pad_value=0)
    [[1, 2, 7, 0], [3, 4, 5, 6]]
    """
    if size < 1:
        raise ValueError(f"size must be at least 1, not {size}.")
    chunk = chunk_length(len(values), size)
    padded = [values[index] for index in range(len(values))]
    padded += [pad_value] * (2 * size * chunk - len(values))
    chunks = [padded[number * chunk : (number + 1) * chunk] for number in range(2 * size)]
    return [chunks[rank] + chunks[-1 - rank] for rank in range(size)]


def zigzag_merge(shards: Sequence[Sequence[T]], length: int) -> list[T]:
    """Undo `zigzag_split`: return the `length` original values in their order, without the padding.

    >>> zigzag_merge([[1, 2, 7, 0], [3, 4, 5, 6]], 7)
    [1, 2, 3, 4, 5, 6, 7]
    """
    if len(shards) == 0 or length < 0:
        raise ValueError("zigzag_merge needs at least one shard and a length of 0 or more.")
    chunk = chunk_length(length, len(shards))
    if any(len(shard) != 2 * chunk for shard in shards):
        raise ValueError(
            f"{length} values split {len(shards)} ways give shards of {2 * chunk}, "
            f"but these hold {[len(shard) for shard in shards]}."
        )
    early = [value for shard in shards for value in shard[:chunk]]
    late = [value for shard in reversed(shards) for value in shard[chunk:]]
    return (early + late)[:length]
