"""Telling media apart. All images have the same placeholder tokens, so token ids alone cannot."""

from collections.abc import Hashable, Sequence

import numpy as np

from llamafactory_sp.data.media.item import MediaItem
from llamafactory_sp.data.media.processor import MediaProcessor


class FeatureNumbers:
    """Numbers the features of each distinct image or video that it meets, one item after another."""

    def __init__(self, vision: MediaProcessor | None) -> None:
        self._vision = vision
        self._count = 0
        self._numbers: dict[Hashable, range] = {}
        self.items: dict[int, MediaItem] = {}
        """Each distinct item, by the number of its first feature."""

    def keys(self, input_ids: np.ndarray, media: Sequence[MediaItem]) -> np.ndarray:
        """Return a key for each token, so that two are equal only if they embed alike.

        It is the token's id, or for a placeholder -1 minus the number of its feature.
        """
        keys = input_ids.astype(np.int64)
        if media:
            assert self._vision
            numbers = [self._numbers_of(item, self._vision) for item in media]
            features = np.concatenate([np.arange(run.start, run.stop) for run in numbers])
            keys[np.isin(input_ids, self._vision.placeholder_ids)] = -1 - features
        return keys

    def items_in(self, keys: np.ndarray) -> list[MediaItem]:
        """Return the items whose first feature is among these keys."""
        features = -1 - keys[keys < 0]
        return [self.items[number] for number in features.tolist() if number in self.items]

    def _numbers_of(self, item: MediaItem, vision: MediaProcessor) -> range:
        """Return the numbers of the item's features. The same file in another row has the same ones."""
        identity = tuple(tuple(value) if isinstance(value, list) else value for value in item._replace(origin=""))
        if identity not in self._numbers:
            first = self._count
            self._count += item.grid[0] * vision.tokens_per_slice(item)
            self._numbers[identity] = range(first, self._count)
            self.items[first] = item
        return self._numbers[identity]


def placeholders_of(vision: MediaProcessor, items: Sequence[MediaItem]) -> np.ndarray:
    """Return the token id of each of the items' features. Qwen4's n-grams tell a video's from an image's."""
    ids = [getattr(vision.config, f"{item.kind}_token_id") for item in items]
    counts = [item.grid[0] * vision.tokens_per_slice(item) for item in items]
    return np.array(ids, np.int64).repeat(np.array(counts, np.int64))
