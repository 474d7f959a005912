"""FSDP2's side of a step."""

from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass

from llamafactory_sp.training.engines.expert_parallel import routed_experts
from llamafactory_sp.training.engines.fsdp_sharding import sharded_layers
from llamafactory_sp.training.engines.prepared import PreparedModel


@dataclass(kw_only=True)
class FsdpPrepared(PreparedModel):
    expert_parallel_size: int

    def accumulating(self, *, is_last: bool) -> AbstractContextManager[None]:
        """Reduce each micro-batch within a replica, or every rank would hold whole gradients.

        The replicas add their layers' gradients up only once a step. Other modules, such as a tower, may not run in
        the last micro-batch, and so cannot wait for it.
        """
        for layer in sharded_layers(self.model):
            layer.set_requires_all_reduce(is_last, recurse=False)
        return nullcontext()

    def clip_gradients(self) -> None:
        """First finish the experts' average. FSDP2 has divided only by the ranks that hold the same experts."""
        if self.expert_parallel_size > 1:
            for experts in routed_experts(self.model):
                for weight in experts.parameters():
                    if weight.grad is not None:
                        weight.grad.to_local().div_(self.expert_parallel_size)
        super().clip_gradients()
