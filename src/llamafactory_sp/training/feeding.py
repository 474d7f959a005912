"""Handing loaded shards to a pass of the model."""

from collections.abc import Iterator
from itertools import islice

from llamafactory_sp.data.batching.loader import Loaded
from llamafactory_sp.data.batching.shards import Shard, agree_on_shards
from llamafactory_sp.devices.phases import phase
from llamafactory_sp.distributed.world import World
from llamafactory_sp.errors import DataError, UserError


class Feeder:
    """All ranks call each method together."""

    def __init__(self, world: World) -> None:
        self._world = world
        self.shards_in_work: list[Shard] = []
        """The latest shards, which the message describes if memory runs out. It is always the same list."""
        self._micro_batches: Iterator[Loaded] = iter(())
        self._next_step: list[Loaded] = []

    def agree_on(self, loaded: list[Loaded]) -> list[Shard]:
        """Return the shards, or raise `DataError` if any rank failed to load its own."""
        try:
            shards = agree_on_shards([shard for shard in loaded if shard is not None], self._world)
        except UserError as error:
            raise DataError(str(error)) from None
        self.shards_in_work[:] = shards
        return shards

    def begin_epoch(self, micro_batches: Iterator[Loaded]) -> None:
        self._micro_batches = micro_batches
        self._next_step = []

    def load_ahead(self) -> None:
        """Plan and load one micro-batch of the next step, if there is one.

        Call this when the device has work queued, so that it does not wait for the host.
        """
        with phase("loading the batch"):
            self._next_step += islice(self._micro_batches, 1)

    def take_step(self, accumulation: int) -> list[Shard]:
        """Return the shards of the next step, after loading those that are still missing."""
        with phase("loading the batch"):
            loaded = [*self._next_step, *islice(self._micro_batches, accumulation - len(self._next_step))]
            self._next_step = []
            return self.agree_on(loaded)
