"""Boxes: the parts of a tensor that one slice for each dimension picks out."""

import math
from collections.abc import Iterator, Sequence

from torch import Tensor

Box = tuple[slice, ...]
"""Each slice has a start and a stop inside the tensor, and no step."""

PIECE_VALUES = 2**23
"""About this many values are read, sent or written at a time. In float32 they take 32 MiB."""


def whole_box(shape: Sequence[int]) -> Box:
    return tuple(slice(0, length) for length in shape)


def shape_of(box: Box) -> tuple[int, ...]:
    return tuple(side.stop - side.start for side in box)


def overlap(first: Box, second: Box) -> Box | None:
    """Return the part that two boxes share, or None if it is empty."""
    shared = tuple(slice(max(a.start, b.start), min(a.stop, b.stop)) for a, b in zip(first, second, strict=True))
    if any(side.start >= side.stop for side in shared):
        return None
    return shared


def within(box: Box, outer: Box) -> Box:
    """Return the place of `box` in a tensor that holds only `outer`."""
    return tuple(slice(a.start - b.start, a.stop - b.start) for a, b in zip(box, outer, strict=True))


def pieces(tensor: Tensor, box: Box | None = None) -> Iterator[Box]:
    """Cut a box of the tensor, or all of it, into runs of rows that are small enough to hold."""
    whole = whole_box(tensor.shape)
    if box is None:
        box = whole
    if 0 in shape_of(box):
        return
    if not box:  # a scalar
        yield box
        return
    rows = box[0]
    rows_per_piece = max(PIECE_VALUES // math.prod(tensor.shape[1:]), 1)
    if box[1:] != whole[1:]:  # reading several rows at once would also read the gaps between them
        rows_per_piece = 1
    for start in range(rows.start, rows.stop, rows_per_piece):
        yield (slice(start, min(start + rows_per_piece, rows.stop)), *box[1:])


def covering_box(shape: Sequence[int], first: int, last: int) -> tuple[Box, int]:
    """Return the smallest box without gaps that holds the values from `first` to `last`, and where it starts.

    All three positions count through the flattened tensor.
    """
    sides: list[slice] = []
    start = 0
    for dim, length in enumerate(shape):
        stride = math.prod(shape[dim + 1 :])
        low = first // stride % length
        high = last // stride % length
        sides.append(slice(low, high + 1))
        start += low * stride
        if low != high:
            break
    return (*sides, *whole_box(shape[len(sides) :])), start
