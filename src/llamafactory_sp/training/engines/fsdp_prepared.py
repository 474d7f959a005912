"""FSDP2's side of a step."""

from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import cast

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from llamafactory_sp.config.options import ShardingOptions
from llamafactory_sp.training.engines.expert_parallel import routed_experts
from llamafactory_sp.training.engines.fsdp_sharding import sharded_layers
from llamafactory_sp.training.engines.prepared import PreparedModel

_CLIPPING_EPSILON = 1e-6  # as in torch's `clip_grad_norm_`


@dataclass(kw_only=True)
class FsdpPrepared(PreparedModel):
    sizes: ShardingOptions

    def accumulating(self, *, is_last: bool) -> AbstractContextManager[None]:
        """Reduce each micro-batch within a replica, or every rank would hold whole gradients.

        The replicas add their layers' gradients up only once a step. Other modules, such as a tower, may not run in
        the last micro-batch, and so cannot wait for it.
        """
        for layer in sharded_layers(self.model):
            layer.set_requires_all_reduce(is_last, recurse=False)
        return nullcontext()

    @torch.no_grad()
    def clip_gradients(self) -> None:
        """Clip the local parts, which takes one all-reduce on whatever meshes the weights lie."""
        self.accelerator.unscale_gradients()
        self._finish_average_of_experts()
        gradients = _local_gradients(self.model)
        squares = nn.utils.get_total_norm(gradients).to(self.arguments.device, torch.float32).square()
        dist.all_reduce(squares)
        norm = (squares / self.sizes.dp_replicate_size).sqrt()  # each replica has counted every value once
        self._gradient_norm = norm
        if gradients and self.arguments.max_grad_norm > 0:
            factor = (self.arguments.max_grad_norm / (norm + _CLIPPING_EPSILON)).clamp(max=1)
            torch._foreach_mul_(gradients, factor.to(gradients[0].device))

    def _finish_average_of_experts(self) -> None:
        """An expert has met the tokens of all ranks, but FSDP2 has divided only by those that hold it."""
        size = self.sizes.expert_parallel_size
        if size == 1:
            return
        for experts in routed_experts(self.model):
            for gradient in _local_gradients(experts):
                gradient.div_(size)


def _local_gradients(module: nn.Module) -> list[Tensor]:
    return [cast(DTensor, weight.grad).to_local() for weight in module.parameters() if weight.grad is not None]
