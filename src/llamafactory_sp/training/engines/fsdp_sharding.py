"""Applying FSDP2 to a model: which modules are gathered together, and over which ranks each weight is cut.

accelerate can do this too, but only with one mesh for all weights.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from importlib import import_module
from itertools import pairwise
from typing import Any, NamedTuple

from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import FSDPModule, MixedPrecisionPolicy, OffloadPolicy, fully_shard
from torch.distributed.tensor import DTensor, Shard
from torch.distributed.tensor._utils import compute_local_shape_and_global_offset

from llamafactory_sp.distributed.weight_meshes import WeightMeshes
from llamafactory_sp.models.anatomy import Model, language_body, learned_rotations, without_adapter
from llamafactory_sp.training.engines.expert_parallel import distribute_experts


@dataclass(frozen=True, kw_only=True)
class Sharding:
    """How FSDP2 holds one model."""

    meshes: WeightMeshes
    is_layer: Callable[[nn.Module], bool]
    """Whether a module's weights are gathered on their own."""
    precision: MixedPrecisionPolicy
    offload: OffloadPolicy
    reshards_layers: bool = True
    """Whether a layer's whole weights are freed after its forward pass, and gathered again for the backward pass."""
    is_frozen: bool = False
    """Whether no backward pass ever follows, so that nothing stays gathered for one."""


class _Unit(NamedTuple):
    """Modules whose weights are gathered together."""

    modules: list[nn.Module]
    reshards: bool | None
    keeps_dtype: bool = False


def shard_model(model: Model, sharding: Sharding) -> None:
    """Turn every parameter into a DTensor, in place. The model may be on the meta device."""
    units = _units(model, sharding)
    expert_meshes = sharding.meshes.experts
    placement = None
    if expert_meshes:
        distribute_experts(model, expert_meshes)
        placement = _placing_experts_on(expert_meshes.within_experts)
    without_casts = replace(sharding.precision, param_dtype=None, cast_forward_inputs=False)
    for unit in units:
        fully_shard(
            unit.modules,
            mesh=sharding.meshes.dense,
            reshard_after_forward=unit.reshards,
            shard_placement_fn=placement,
            mp_policy=without_casts if unit.keeps_dtype else sharding.precision,
            offload_policy=sharding.offload,
        )
    if expert_meshes:
        # FSDP2 counts on the host running ahead to start the next gather early, but it waits for the tokens' counts.
        for layer, following in pairwise(sharded_layers(model)):
            layer.set_modules_to_forward_prefetch([following])


def sharded_layers(model: Model) -> list[FSDPModule]:
    """Return the layers of the language model that are gathered on their own, in their order."""
    body = language_body(without_adapter(model))
    stacks = [child for child in body.children() if isinstance(child, nn.ModuleList)]
    return [layer for layer in max(stacks, key=len, default=()) if isinstance(layer, FSDPModule)]


def local_box(weight: DTensor) -> tuple[slice, ...]:
    """Return the part of the whole weight that this rank holds. It may be empty."""
    shape, offset = compute_local_shape_and_global_offset(weight.shape, weight.device_mesh, weight.placements)
    return tuple(slice(start, start + length) for start, length in zip(offset, shape, strict=True))


def _units(model: Model, sharding: Sharding) -> list[_Unit]:
    """Return the units from the inside out. The last is the model itself, which takes the weights that are left."""
    inner_first = list(model.modules())[:0:-1]
    layers = [module for module in inner_first if sharding.is_layer(module)]
    units = [_Unit([layer], sharding.reshards_layers) for layer in layers]
    units += [_Unit([module], reshards=False, keeps_dtype=True) for module in learned_rotations(model)]
    if sharding.is_frozen:
        return [*units, _Unit([model], reshards=True)]

    embeddings = model.get_input_embeddings()
    head = model.get_output_embeddings()
    tail = [_final_norm(model), head]
    weight = getattr(embeddings, "weight", None)
    if weight is not None and weight is getattr(head, "weight", None):
        tail.insert(1, embeddings)
    elif embeddings not in layers:
        units.append(_Unit([embeddings], sharding.reshards_layers))
    last_modules = [module for module in tail if module is not None and module not in layers]
    if last_modules:  # the backward pass starts with them at once
        units.append(_Unit(last_modules, reshards=False))
    return [*units, _Unit([model], reshards=None)]


def _final_norm(model: Model) -> nn.Module | None:
    body = getattr(model, model.base_model_prefix, model)
    norms = [child for child in body.children() if "Norm" in type(child).__name__]
    return norms[-1] if norms else None


def has_mesh_for_each_weight() -> bool:
    """Return whether this version of torch lets the weights of one unit lie on different meshes."""
    return hasattr(_fsdp_internals(), "ShardPlacementResult")


def _fsdp_internals() -> Any:
    """`fully_shard` takes the classes of this module, which torch does not export."""
    return import_module("torch.distributed.fsdp._fully_shard._fsdp_common")


def _placing_experts_on(mesh: DeviceMesh) -> Callable[[nn.Parameter], Any]:
    """Return a `shard_placement_fn` that cuts the experts over `mesh`.

    So they stay in their layer's unit. In one of their own they would be gathered for each tile of a tiled MLP.
    """
    internals = _fsdp_internals()
    if mesh.ndim == 1:
        mesh_info = internals.FSDPMeshInfo(mesh, shard_mesh_dim=0)
    else:
        mesh_info = internals.HSDPMeshInfo(mesh, shard_mesh_dim=1, replicate_mesh_dim=0)
    num_shards = mesh.shape[-1]

    def place(weight: nn.Parameter) -> Any:
        if not isinstance(weight, DTensor):
            return None
        # Each expert is cut by rows, which stays even however few a rank has. FSDP2 needs them to leave no rest.
        dimension = 1 if weight.shape[1] % num_shards == 0 else 0
        return internals.ShardPlacementResult(Shard(dimension), mesh_info)

    return place
