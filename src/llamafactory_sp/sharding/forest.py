"""A forest of segments. Each continues its parent's positions, and sees its ancestors and, causally, itself."""

from collections.abc import Sequence

import numpy as np

from llamafactory_sp.sharding.blocks import consecutive

Parents = Sequence[int | None]


class Forest:
    """Tokens are numbered through the segments laid end to end. A parent comes before its children."""

    def __init__(self, lengths: Sequence[int], parents: Parents = ()) -> None:
        """Without `parents`, every segment is a root."""
        assert all(length > 0 for length in lengths)
        self.lengths, self.parents = lengths, parents or [None] * len(lengths)
        self.tokens = consecutive(lengths)
        self.ends: list[int] = []
        """The length of the path that ends with each segment."""
        for length, parent in zip(lengths, self.parents, strict=True):
            self.ends.append(length + (0 if parent is None else self.ends[parent]))

    def path(self, segment: int, since: int = 0) -> list[int]:
        """From the root, or the segment that holds the position `since`, to `segment`."""
        path = [segment]
        while (parent := self.parents[path[-1]]) is not None and self.ends[parent] > since:
            path.append(parent)
        return path[::-1]

    def tokens_at(self, segment: int, positions: np.ndarray) -> np.ndarray:
        """The tokens at some rising positions of the path that ends with `segment`."""
        if not len(positions):
            return positions
        path = self.path(segment, positions[0])
        counts = np.diff(positions.searchsorted([0, *(self.ends[one] for one in path)]))
        return positions + np.repeat([self.tokens[one].stop - self.ends[one] for one in path], counts)
