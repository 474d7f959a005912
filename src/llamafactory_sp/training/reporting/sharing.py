"""Tokens trained against tokens computed."""

import logging
from collections.abc import Sequence

from llamafactory_sp.data.batching.shards import Shard
from llamafactory_sp.distributed.world import World

logger = logging.getLogger(__name__)

_MISSED_SHARE_WORTH_NOTICE = 0.1


class SharingMeter:
    def __init__(self, world: World, notice: str) -> None:
        """`notice` is given once, at the first step in which a model that cannot share would have gained much."""
        self._world = world
        self._notice = notice
        self._trained = 0
        self._computed = 0

    def count(self, shards: Sequence[Shard]) -> None:
        trained = sum(shard.trained_tokens for shard in shards)
        missed = sum(shard.missed_tokens for shard in shards)
        self._trained += trained
        self._computed += sum(int(shard.is_real.sum()) for shard in shards)
        if self._notice and missed > _MISSED_SHARE_WORTH_NOTICE * trained:
            logger.warning("%s Sharing would have spared %.0f%% of this step.", self._notice, 100 * missed / trained)
            self._notice = ""

    def read(self) -> dict[str, float]:
        """Return the whole job's counts since the last reading. All ranks call this together."""
        trained, computed = self._world.sum(self._trained, self._computed)
        self._trained = 0
        self._computed = 0
        return {"trained_tokens": int(trained), "computed_tokens": int(computed)}
