"""Telling media apart. All images have the same placeholder tokens, so token ids alone cannot."""

from collections.abc import Hashable, Sequence

import numpy as np

from llamafactory_sp.data.media.item import MediaItem
from llamafactory_sp.data.media.processor import MediaProcessor


class FeatureNumbers:
    """Numbers the features of each distinct image or video that it meets, one item after another."""

    def __init__(self, vision: MediaProcessor | None) -> None:
        self._vision, self._count = vision, 0
        self._numbers: dict[Hashable, range] = {}
        self.items: dict[int, MediaItem] = {}
        """By the number of their first feature."""

    def keys(self, input_ids: np.ndarray, media: Sequence[MediaItem]) -> np.ndarray:
        """Equal only where tokens embed alike: the token's id, or for a placeholder -1 - its feature's number."""
        keys = input_ids.astype(np.int64)
        if media:
            assert self._vision
            numbers = [self._of(item, self._vision) for item in media]
            features = np.concatenate([np.arange(run.start, run.stop) for run in numbers])
            keys[np.isin(input_ids, self._vision.placeholder_ids)] = -1 - features
        return keys

    def items_in(self, keys: np.ndarray) -> list[MediaItem]:
        """Those that start among these tokens."""
        return [self.items[number] for number in (-1 - keys[keys < 0]).tolist() if number in self.items]

    def _of(self, item: MediaItem, vision: MediaProcessor) -> range:
        identity = tuple(tuple(value) if isinstance(value, list) else value for value in item._replace(origin=""))
        if identity not in self._numbers:
            first, self._count = self._count, self._count + item.grid[0] * vision.tokens_per_slice(item)
            self._numbers[identity], self.items[first] = range(first, self._count), item
        return self._numbers[identity]
