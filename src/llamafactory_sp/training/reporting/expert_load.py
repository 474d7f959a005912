"""How unevenly the routers load the experts."""

from functools import partial

import torch
from torch import Tensor, nn

from llamafactory_sp.distributed.world import World
from llamafactory_sp.models.anatomy import Model
from llamafactory_sp.models.memory.first_pass import once
from llamafactory_sp.training.engines.expert_parallel import routed_experts


class ExpertLoadMeter:
    """Counts the picks of each expert during a step. The counts stay on the device until they are read."""

    def __init__(self, model: Model, world: World, expert_parallel_size: int) -> None:
        """The model must be wrapped already, so that its modules count only their local experts."""
        self._world = world
        layers = routed_experts(model)
        self._num_experts = [experts.num_experts * expert_parallel_size for experts in layers]
        # One more column takes the picks that name no expert, with which some routers skip a token.
        shape = (len(layers), max(self._num_experts, default=0) + 1)
        self._counts = torch.zeros(shape, dtype=torch.int64, device=world.device)
        for number, experts in enumerate(layers):
            experts.register_forward_pre_hook(partial(self._note_call, number), with_kwargs=True)

    def begin_step(self) -> None:
        if self._num_experts:
            self._counts.zero_()

    def _note_call(self, layer: int, experts: nn.Module, args: tuple[Tensor, ...], kwargs: dict[str, Tensor]) -> None:
        picks = args[1] if len(args) > 1 else kwargs.get("top_k_index")
        if experts.training and picks is not None:
            once(partial(self._count, layer, picks))

    def _count(self, layer: int, picks: Tensor) -> None:
        columns = picks.flatten().clamp(0, self._num_experts[layer])
        self._counts[layer].index_add_(0, columns, torch.ones_like(columns, dtype=torch.int64))

    def read(self) -> dict[str, float]:
        """Return the last step's load of a layer's busiest expert over the mean load, averaged over the layers.

        So it is 1 for an even load. All ranks call this together.
        """
        if not self._num_experts:
            return {}
        counts = self._world.add_up(self._counts.to("cpu", copy=True))
        ratios = []
        for row, num_experts in zip(counts, self._num_experts, strict=True):
            loads = row[:num_experts].double()
            if loads.any():
                ratios.append(float(loads.max() / loads.mean()))
        return {"expert_imbalance": sum(ratios) / len(ratios)} if ratios else {}
