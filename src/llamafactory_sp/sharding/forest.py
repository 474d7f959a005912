"""A micro-batch as a forest of segments.

A segment is a run of tokens that continues its parent's positions. It attends to all of its ancestors and, causally, to
itself. An ordinary sample is a tree of one segment. Two answers to one prompt are a tree of three:

    segment 0 (prompt) --+-- segment 1 (answer)      lengths = [5, 3, 2]
                         +-- segment 2 (answer)      parents = [None, 0, 0]

A token's *number* counts through all segments laid end to end, so segment 2 holds the tokens 8 and 9. Its *position*
counts along its own path from the root, so those two tokens have the positions 5 and 6.
"""

from collections.abc import Sequence

import numpy as np

from llamafactory_sp.sharding.blocks import consecutive

Parents = Sequence[int | None]
"""The parent of each segment, or None for a root. A parent comes before its children."""


class Forest:
    """The shape of a micro-batch's trees, without the tokens' values."""

    def __init__(self, lengths: Sequence[int], parents: Parents = ()) -> None:
        """Without `parents`, every segment is a root."""
        assert all(length > 0 for length in lengths)
        self.lengths = lengths
        self.parents = parents or [None] * len(lengths)
        self.tokens = consecutive(lengths)
        """The numbers of each segment's tokens."""
        self.ends: list[int] = []
        """The position after each segment's last token, which is the length of the path that ends with it."""
        for length, parent in zip(lengths, self.parents, strict=True):
            start = 0 if parent is None else self.ends[parent]
            self.ends.append(start + length)

    def path(self, segment: int, since: int = 0) -> list[int]:
        """Return the segments that lead down to `segment`, beginning with the one that holds the position `since`."""
        path = [segment]
        parent = self.parents[segment]
        while parent is not None and self.ends[parent] > since:
            path.append(parent)
            parent = self.parents[parent]
        return path[::-1]

    def tokens_at(self, segment: int, positions: np.ndarray) -> np.ndarray:
        """Return the numbers of the tokens at some ascending positions of the path that ends with `segment`."""
        if not len(positions):
            return positions
        path = self.path(segment, positions[0])
        ends = [self.ends[member] for member in path]
        positions_per_segment = np.diff(positions.searchsorted([0, *ends]))
        # Within a segment, a token's number and its position differ by a constant.
        offsets = [self.tokens[member].stop - self.ends[member] for member in path]
        return positions + np.repeat(offsets, positions_per_segment)
