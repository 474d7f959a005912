"""The measured share of time in which the mean rank waits for the slowest.

A whole pass takes equally long on all ranks, as they wait inside it: for a ring's keys, and under ZeRO-3 or FSDP2 for
each module's weights. So each rank times its own work, which is its decoder layers' forward passes less those waits.
"""

from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager

from torch import nn
from torch.distributed.fsdp import FSDPModule

from llamafactory_sp.distributed.stopwatch import Stopwatch
from llamafactory_sp.distributed.world import World
from llamafactory_sp.models.anatomy import Model, decoder_layers, without_adapter


class WaitMeter:
    def __init__(self, model: Model, world: World, *, is_shardable: bool) -> None:
        # A model that cannot be sharded may keep its layers anywhere, so it counts as one.
        self._layers: list[nn.Module] = list(decoder_layers(without_adapter(model))) if is_shardable else [model]
        self._world = world
        self._stopwatch = Stopwatch(uses_gpu=world.uses_gpu)
        self._seconds: list[float] = []
        """This rank's own work in each micro-batch since the last reading."""

    @contextmanager
    def watching(self) -> Iterator[None]:
        """Hook into the layers for the block. The engine must have its hooks in place, so that ours go around them."""

        def start(*_: object) -> None:
            self._stopwatch.start()

        def stop(*_: object) -> None:
            self._stopwatch.stop()

        with ExitStack() as hooks:
            for layer in self._layers if self._world.size > 1 else ():
                hooks.enter_context(layer.register_forward_hook(stop, prepend=True))
                for module in _where_weights_are_gathered(layer):
                    hooks.enter_context(module.register_forward_pre_hook(stop, prepend=True))
                    hooks.enter_context(module.register_forward_pre_hook(start))
            yield

    def forward_pass(self) -> AbstractContextManager[None]:
        """Surround a micro-batch's forward pass. Recomputation and evaluation lie outside it, and do not count."""
        return self._stopwatch.in_use()

    def finish_step(self) -> None:
        """Call this once the device has finished the step."""
        self._seconds += self._stopwatch.take_seconds()

    def read(self) -> dict[str, float]:
        """Return the share since the last reading, or nothing for a single rank. All ranks call this together."""
        seconds = self._seconds
        self._seconds = []
        (of_all_ranks,) = self._world.sum(sum(seconds))
        of_slowest_ranks = sum(self._world.max(*seconds))
        if not of_slowest_ranks:
            return {}
        return {"wait": round(max(1 - of_all_ranks / self._world.size / of_slowest_ranks, 0.0), 4)}


def _where_weights_are_gathered(layer: nn.Module) -> list[nn.Module]:
    """Return the layer, and the modules in it before which an engine may wait: FSDP2's units, or under ZeRO-3 all."""
    is_zero3 = any(hasattr(weight, "ds_id") for weight in layer.parameters())
    return [module for module in layer.modules() if module is layer or is_zero3 or isinstance(module, FSDPModule)]
