"""Expert parallelism: each rank keeps a run of every layer's routed experts, and the tokens come to them.

Routers, shared experts and adapters stay ordinary weights.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple, Self

import torch.distributed as dist
from torch import Tensor
from torch.distributed.tensor import Shard
from transformers.distributed.expert_parallel import EpDispatchExpertsParallel, MoEParamShard

from llamafactory_sp.attention.kernels.interface import matmul_dtype
from llamafactory_sp.distributed.weight_meshes import ExpertMeshes
from llamafactory_sp.errors import counted, either
from llamafactory_sp.models.anatomy import Model, language_body, without_adapter
from llamafactory_sp.models.expert_stacks import is_stock_experts
from llamafactory_sp.models.memory.recomputation import count_as_weight
from llamafactory_sp.training.engines.expert_exchange import run_on_owners


def routed_experts(model: Model) -> list[Any]:
    """Return the language model's modules of experts, as far as they follow transformers' common interface."""
    return [module for module in language_body(without_adapter(model)).modules() if is_stock_experts(module)]


class ExpertSharing(NamedTuple):
    """What decides how many ranks can share the experts of a model."""

    model_type: str
    counts: tuple[int, ...]
    """The numbers of experts that its layers have."""
    has_only_stacks: bool

    @classmethod
    def of(cls, model: Model) -> Self:
        """Describe a model, which needs no weights."""
        layers = routed_experts(model)
        counts = sorted({layer.num_experts for layer in layers})
        return cls(model.config.model_type, tuple(counts), all(map(_has_only_stacks, layers)))

    @classmethod
    def together(cls, models: Sequence["ExpertSharing"]) -> Self:
        """Describe the models of one run. It is enough that one of them has experts."""
        counts = sorted({count for model in models for count in model.counts})
        odd_models = [model for model in models if not model.has_only_stacks]
        return cls((odd_models or models)[0].model_type, tuple(counts), not odd_models)

    def sizes(self, replica_ranks: int) -> list[int]:
        """Return the values of `expert_parallel_size` that work, in rising order."""
        if not (self.counts and self.has_only_stacks):
            return [1]
        largest = math.gcd(*self.counts, replica_ranks)
        return [size for size in range(1, largest + 1) if largest % size == 0]

    def problems(self, size: int, replica_ranks: int) -> Iterator[str]:
        """Yield why `size` ranks cannot share the experts."""
        working = self.sizes(replica_ranks)
        if size in working:
            return
        if not self.counts:
            yield (
                f"expert_parallel_size={size} needs routed experts with transformers' common interface, "
                f"and this {self.model_type} model has none. Remove it."
            )
        elif not self.has_only_stacks:
            yield (
                f"The experts of {self.model_type} hold more than a stack of weights each. Remove expert_parallel_size."
            )
        else:
            counts = " and ".join(map(str, self.counts))
            yield (
                f"expert_parallel_size={size} must divide both the {counts} experts of a layer "
                f"and the {counted(replica_ranks, 'rank')} holding a copy of the model. Use {either(working)}."
            )


def _has_only_stacks(experts: Any) -> bool:
    """Return whether every tensor of the module is a weight of its own with one entry for each expert."""
    own_weights = list(experts.parameters(recurse=False))
    if len(own_weights) < len([*experts.parameters(), *experts.buffers()]):
        return False
    return all(weight.shape[:1] == (experts.num_experts,) for weight in own_weights)


def distribute_experts(model: Model, meshes: ExpertMeshes) -> None:
    """Turn the experts' weights into DTensors of which this rank holds its run, and make the tokens travel."""
    mesh = meshes.across_experts
    by_expert = MoEParamShard(Shard(0), shards_expert_dim=True)  # it also makes `num_experts` the local count
    for experts in routed_experts(model):
        for name in dict(experts.named_parameters()):
            by_expert.shard_param(experts, name, mesh)
        experts.first_expert = mesh.get_local_rank() * experts.num_experts  # for an adapter, which covers all experts
        experts.forward = partial(_forward, experts, experts.forward, meshes.exchange_group)


def _forward(
    experts: Any,
    local_forward: Callable[..., Tensor],
    group: dist.ProcessGroup,
    hidden_states: Tensor,
    top_k_index: Tensor,
    top_k_weights: Tensor,
    **kwargs: object,
) -> Tensor:
    tokens = hidden_states.to(matmul_dtype(hidden_states.device, experts.down_proj.dtype))
    num_experts = experts.num_experts * group.size()
    # In here the module holds this rank's experts as plain tensors.
    with EpDispatchExpertsParallel().context_around_forward(experts, mesh=None):
        for weight in experts.parameters():
            count_as_weight(weight)
        output = run_on_owners(partial(local_forward, **kwargs), tokens, top_k_index, top_k_weights, num_experts, group)
    return output.to(hidden_states.dtype)
