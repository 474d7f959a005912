"""Tensors that fetch their values only when they are needed, and only the part that is needed.

transformers converts between a checkpoint's tensors and a model's: it stacks experts, splits fused projections and
transposes. Given lazy tensors, its conversions move no values. They yield lazy tensors that know where each part comes
from, so a rank can read just its shard of a weight, and a file can be written a piece at a time.

Views, casts and joins of lazy tensors stay lazy. Any other operation reads its operands whole and runs as usual.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Self

import torch
from torch import Tensor, nn

from llamafactory_sp.errors import UserError
from llamafactory_sp.models.internals import map_tensors, tensor_without_storage, viewed_tensor, writes_first_argument
from llamafactory_sp.models.loading.boxes import Box, covering_box, overlap, pieces, shape_of, whole_box, within

aten = torch.ops.aten

Reader = Callable[[Box], Tensor]
"""Returns the values in a box that is not empty. Nobody writes to the result."""


@dataclass
class _Source:
    """A tensor shares this with its aliases, so that they all see a write."""

    read: Reader


class LazyTensor(Tensor):
    """A tensor on the CPU that holds no values."""

    source: _Source

    def __new__(cls, shape: Sequence[int], dtype: torch.dtype, read: Reader) -> Self:
        tensor = tensor_without_storage(cls, shape, dtype)
        tensor.source = _Source(read)
        return tensor

    def __repr__(self) -> str:  # type: ignore[override]
        return f"LazyTensor({list(self.shape)}, {self.dtype})"

    @property
    def data(self) -> Tensor:
        return self.detach()

    @data.setter
    def data(self, values: Tensor) -> None:
        """Become another tensor. torch's own setter cannot change a tensor's class."""
        replacement = values.detach()
        if isinstance(self, nn.Parameter):
            replacement = nn.Parameter(replacement, self.requires_grad)
        torch.utils.swap_tensors(self, replacement)

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, operation: Any, types: object, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> object:
        kwargs = kwargs or {}
        if operation in _LAZY_OPERATIONS:
            return _LAZY_OPERATIONS[operation](*args, **kwargs)
        if operation in _JOINS and all(isinstance(tensor, LazyTensor) for tensor in args[0]):
            return _JOINS[operation](*args, **kwargs)
        if operation.is_view and operation != aten.view.dtype:
            # On the meta device, the operation tells where the values of each view lie.
            base = args[0]
            layouts = operation(torch.empty(base.shape, dtype=base.dtype, device="meta"), *args[1:], **kwargs)
            return map_tensors(Tensor, lambda layout: _view(base, layout), layouts)
        if writes_first_argument(operation) and isinstance(args[0], LazyTensor):
            return _write(operation, args[0], *args[1:], **kwargs)
        args, kwargs = map_tensors(LazyTensor, read_whole, (args, kwargs))
        return operation(*args, **kwargs)


def read_box(tensor: Tensor, box: Box) -> Tensor:
    """Return a part of any tensor as an ordinary one. Do not write to it."""
    if 0 in shape_of(box):
        return torch.empty(shape_of(box), dtype=tensor.dtype, device=tensor.device)
    return _reader(tensor)(box)


def read_whole(tensor: Tensor) -> Tensor:
    return read_box(tensor, whole_box(tensor.shape))


def read_in_pieces(tensor: Tensor) -> Tensor:
    """Return a contiguous copy. What the reading takes on the way, as for dequantising, stays small."""
    whole = torch.empty(tensor.shape, dtype=tensor.dtype)
    for box in pieces(tensor):
        whole[box] = read_box(tensor, box)
    return whole


def _reader(tensor: Tensor) -> Reader:
    if isinstance(tensor, LazyTensor):
        return tensor.source.read
    return tensor.detach().__getitem__


def _alias(tensor: LazyTensor) -> LazyTensor:
    alias = LazyTensor(tensor.shape, tensor.dtype, tensor.source.read)
    alias.source = tensor.source
    return alias


def _copy(
    tensor: LazyTensor, *, dtype: torch.dtype | None = None, device: torch.device | None = None, **_: object
) -> Tensor:
    new_dtype = dtype or tensor.dtype
    if device is None or device.type == "cpu":
        read = _reader(tensor)
        return LazyTensor(tensor.shape, new_dtype, lambda box: read(box).to(new_dtype))
    if device.type == "meta":
        return torch.empty(tensor.shape, dtype=new_dtype, device=device)
    return read_whole(tensor).to(device, new_dtype)


def _view(base: Tensor, layout: Tensor) -> LazyTensor:
    """Return the view of `base` that has the shape, the strides and the offset of `layout`."""
    read_base = _reader(base)
    base_shape = base.shape
    strides = layout.stride()
    offset = int(layout.storage_offset())

    def read(box: Box) -> Tensor:
        first = offset + sum(side.start * stride for side, stride in zip(box, strides, strict=True))
        last = offset + sum((side.stop - 1) * stride for side, stride in zip(box, strides, strict=True))
        covering, start = covering_box(base_shape, first, last)
        values = read_base(covering).contiguous()
        return values.as_strided(shape_of(box), strides, values.storage_offset() + first - start)

    return LazyTensor(layout.shape, base.dtype, read)


def _concatenate(tensors: Sequence[Tensor], dim: int = 0) -> LazyTensor:
    shape = list(tensors[0].shape)
    shape[dim] = 0
    dtype = tensors[0].dtype
    parts: list[tuple[Box, Reader]] = []
    for tensor in tensors:
        place = list(whole_box(shape))
        place[dim] = slice(shape[dim], shape[dim] + tensor.shape[dim])
        if shape_of(tuple(place)) != tensor.shape:
            raise ValueError(f"A tensor of shape {list(tensor.shape)} does not fit those that it is joined with.")
        parts.append((tuple(place), _reader(tensor)))
        shape[dim] += tensor.shape[dim]
        dtype = torch.promote_types(dtype, tensor.dtype)

    def read(box: Box) -> Tensor:
        values = []
        for place, read_part in parts:
            shared = overlap(box, place)
            if shared is not None:
                values.append(read_part(within(shared, place)))
        return torch.cat(values, dim).to(dtype)

    return LazyTensor(shape, dtype, read)


def _stack(tensors: Sequence[Tensor], dim: int = 0) -> LazyTensor:
    if len({tensor.shape for tensor in tensors}) > 1:
        raise ValueError("Tensors of different shapes cannot be stacked.")
    layout = torch.empty(tensors[0].shape, device="meta").unsqueeze(dim)
    return _concatenate([_view(tensor, layout) for tensor in tensors], dim)


def _equal(first: Tensor, second: Tensor) -> bool:
    """Compare a piece at a time. transformers compares the embeddings with the head if a file holds both."""
    if first.shape != second.shape:
        return False
    return all(read_box(first, box).equal(read_box(second, box)) for box in pieces(first))


def _write(operation: Any, tensor: LazyTensor, *args: object, **kwargs: object) -> LazyTensor:
    """Run an operation in place. From then on, the tensor holds its values in memory."""
    if viewed_tensor(tensor) is not None:
        raise UserError(
            f"The model's code writes to a part of a weight ({operation}) before the weight is read. "
            "Set cpu_ram_efficient_loading: false in fsdp_config."
        )
    values = read_whole(tensor).clone()
    operation(values, *args, **kwargs)
    tensor.source.read = values.__getitem__
    return tensor


_LAZY_OPERATIONS: dict[object, Callable[..., object]] = {
    aten.detach.default: _alias,
    aten.alias.default: _alias,
    aten.clone.default: _copy,
    aten._to_copy.default: _copy,
    aten.equal.default: _equal,
}
_JOINS: dict[object, Callable[..., Tensor]] = {aten.cat.default: _concatenate, aten.stack.default: _stack}
