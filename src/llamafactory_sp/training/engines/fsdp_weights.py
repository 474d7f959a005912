"""Moving weights into FSDP2's shards and out of them, a piece at a time, so that no rank holds a whole one.

A rank's shard is one box of the weight, whatever its placements are. So expert parallelism and hybrid sharding need
nothing of their own here.
"""

import logging
from collections.abc import Iterator
from contextlib import contextmanager

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.fsdp import CPUOffloadPolicy
from torch.distributed.tensor import DTensor

from llamafactory_sp.distributed.world import World
from llamafactory_sp.errors import UserError, counted, first_line
from llamafactory_sp.models.anatomy import Model
from llamafactory_sp.models.loading.boxes import Box, overlap, pieces, shape_of, whole_box, within
from llamafactory_sp.models.loading.lazy import LazyTensor, read_box
from llamafactory_sp.training.engines.engine import from_first_rank
from llamafactory_sp.training.engines.fsdp_sharding import Sharding, local_box, shard_model

logger = logging.getLogger(__name__)

_SAMPLE_VALUES = 64


@torch.no_grad()
def shard_and_fill(model: Model, sharding: Sharding, world: World) -> None:
    """Shard the model in place, and keep its values. All ranks call this together.

    Its weights may be lazy. On any rank but the first, they may also be on the meta device.
    """
    values = _tensors_of(model)
    # transformers keeps some weights in float32, but only where it has loaded them.
    dtypes = world.broadcast({name: value.dtype for name, value in values.items()})
    _move_weights_to_meta(model, dtypes)
    shard_model(model, sharding)
    model.to_empty(device="cpu" if isinstance(sharding.offload, CPUOffloadPolicy) else world.device)
    for name, buffer in list(model.named_buffers(remove_duplicate=False)):  # which are never offloaded
        _put(model, name, torch.empty(buffer.shape, dtype=dtypes[name], device=world.device))
    fill(_tensors_of(model), values, world)


@torch.no_grad()
def fill(weights: dict[str, Tensor], values: dict[str, Tensor], world: World) -> None:
    """Set weights to the first rank's whole values, and empty `values`. All ranks call this together.

    If all ranks have a value as a lazy tensor, each reads only its own shard. Otherwise the first rank sends it.
    """
    names = world.broadcast(list(values))
    with _reading_together(world):
        samples = [_sample(values.get(name)) for name in names]
    first_samples = world.broadcast(samples)
    # A machine may lack the files, or hold another version of them under the same path.
    objections = [
        own != first or _is_in_memory(values.get(name))
        for name, own, first in zip(names, samples, first_samples, strict=True)
    ]
    sent = [name for name, count in zip(names, world.sum(*objections), strict=True) if count > 0]
    num_from_files = sum(isinstance(values.get(name), LazyTensor) for name in sent)
    if num_from_files:
        logger.info(
            "The ranks do not all see the same files, so the first reads %s.", counted(num_from_files, "weight")
        )

    for name in sent:
        _receive_shard(weights[name], values.pop(name, None), world)
    with _reading_together(world):
        for name in names:
            if name in values:
                _read_shard(weights[name], values.pop(name))


def gather_lazily(weight: DTensor, world: World, *, keeps: bool) -> LazyTensor:
    """Return the whole weight as a lazy tensor, as `Engine.gathered_lazily` does. Only what is read is gathered."""
    shard, own_box = _shard_of(weight)

    def gather(box: Box) -> Tensor:
        gathered = torch.zeros(shape_of(box), dtype=weight.dtype, device=world.device)
        shared = overlap(box, own_box)
        if shared is not None:
            gathered[within(shared, box)].copy_(shard[within(shared, own_box)])
        # Each byte is zero except on the ranks that hold it. A sum would count replicas twice.
        dist.all_reduce(gathered.view(-1).view(torch.uint8), dist.ReduceOp.MAX)
        return gathered.to("cpu" if keeps else "meta")

    return LazyTensor(weight.shape, weight.dtype, gather)


def _tensors_of(model: nn.Module) -> dict[str, Tensor]:
    return dict(model.named_parameters()) | dict(model.named_buffers(remove_duplicate=False))


def _shard_of(weight: Tensor) -> tuple[Tensor, Box]:
    """Return what this rank holds of a weight or a buffer, and where that lies in the whole."""
    if isinstance(weight, DTensor):
        return weight.to_local().detach(), local_box(weight)
    return weight.detach(), whole_box(weight.shape)


def _is_in_memory(value: Tensor | None) -> bool:
    return value is not None and not value.is_meta and not isinstance(value, LazyTensor)


def _sample(value: Tensor | None) -> list[float] | None:
    """Return a few values from the middle of a lazy tensor, or None for any other."""
    if not isinstance(value, LazyTensor):
        return None
    middle = value.numel() // 2
    span = slice(middle, min(middle + _SAMPLE_VALUES, value.numel()))
    return read_box(value.detach().reshape(-1), (span,)).tolist()


def _read_shard(weight: Tensor, value: Tensor) -> None:
    shard, own_box = _shard_of(weight)
    for box in pieces(value, own_box):
        shard[within(box, own_box)].copy_(read_box(value, box))


def _receive_shard(weight: Tensor, value: Tensor | None, world: World) -> None:
    """Take this rank's shard of the first rank's value. All ranks call this together."""
    shard, own_box = _shard_of(weight)
    for box in pieces(weight):
        piece = read_box(value, box) if world.rank == 0 and value is not None else None
        piece = from_first_rank(piece, torch.Size(shape_of(box)), weight.dtype, world)
        shared = overlap(box, own_box)
        if shared is not None:
            shard[within(shared, own_box)].copy_(piece[within(shared, box)])


@contextmanager
def _reading_together(world: World) -> Iterator[None]:
    """Turn one rank's failure to read into the same message on all of them."""
    with world.together():
        try:
            yield
        except OSError as error:
            raise UserError(
                f"Rank {world.rank} could not read its weights: {first_line(error)}\n"
                "Check the files, and leave them in place until training has begun."
            ) from None


def _move_weights_to_meta(model: nn.Module, dtypes: dict[str, torch.dtype]) -> None:
    """Replace each parameter by one without values. Tied ones stay tied."""
    replacements: dict[nn.Parameter, nn.Parameter] = {}
    for name, weight in list(model.named_parameters(remove_duplicate=False)):
        if weight not in replacements:
            empty = torch.empty(weight.shape, dtype=dtypes[name], device="meta")
            replacements[weight] = nn.Parameter(empty, weight.requires_grad)
        _put(model, name, replacements[weight])


def _put(model: nn.Module, name: str, tensor: Tensor) -> None:
    owner, _, attribute = name.rpartition(".")
    setattr(model.get_submodule(owner), attribute, tensor)
