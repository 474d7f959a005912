"""Sharding a model that is only evaluated, before there is a Trainer to do it."""

import torch
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import CPUOffloadPolicy, OffloadPolicy, fully_shard
from torch.distributed.tensor import DTensor

from llamafactory_sp.distributed.world import World
from llamafactory_sp.training.engines.engine import from_first_rank


def shard_frozen(model: nn.Module, world: World, *, offloads: bool) -> nn.Module:
    """The first rank's weights reach the devices a layer at a time. The other ranks may have none."""
    mesh = init_device_mesh(world.device.type, (world.size,))
    policy = CPUOffloadPolicy(pin_memory=world.uses_gpu) if offloads else OffloadPolicy()
    kinds = getattr(model, "_no_split_modules", None) or ()
    layers = [module for module in model.modules() if type(module).__name__ in kinds]
    for module in (*reversed(layers), model):  # the inner ones first
        tensors = [one for one in (*module.parameters(), *module.buffers()) if not isinstance(one, DTensor)]
        # transformers keeps some weights in float32, but only where it has loaded them.
        for tensor, dtype in zip(tensors, world.broadcast([one.dtype for one in tensors]), strict=True):
            whole = from_first_rank(None if world.rank else tensor, tensor.shape, dtype, world)
            # Swapped in place, so that tied weights stay tied.
            torch.utils.swap_tensors(
                tensor, nn.Parameter(whole, False) if isinstance(tensor, nn.Parameter) else whole.detach()
            )
        fully_shard(module, mesh=mesh, reshard_after_forward=True, offload_policy=policy)
    return model
