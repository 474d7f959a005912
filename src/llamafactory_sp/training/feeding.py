"""Handing loaded shards to a pass of the model."""

from llamafactory_sp.data.batching.shards import Shard, agree_on_shards
from llamafactory_sp.distributed.world import World
from llamafactory_sp.errors import DataError, UserError


class Feeder:
    def __init__(self, world: World) -> None:
        self._world = world
        self.shards_in_work: list[Shard] = []
        """The latest shards, which the message describes if memory runs out. It is always the same list."""

    def agree_on(self, loaded: list[Shard | UserError]) -> list[Shard]:
        """Return the shards, or raise `DataError` if any rank failed to load its own. All ranks call this together."""
        try:
            shards = agree_on_shards(loaded, self._world)
        except UserError as error:
            raise DataError(str(error)) from None
        self.shards_in_work[:] = shards
        return shards
