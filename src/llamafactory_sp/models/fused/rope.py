"""Rotating queries and keys by their positions. Only the first R values of each head are rotated."""

import inspect
from collections.abc import Callable
from functools import partial
from types import FunctionType, MethodType

import torch
from torch import Tensor, nn
from torch.autograd.function import once_differentiable

from llamafactory_sp.attention.kernels.interface import HeadSpec, accumulator_dtype, matmul_dtype
from llamafactory_sp.devices.compiling import compiled
from llamafactory_sp.devices.self_check import require_agreement_with_gradients
from llamafactory_sp.models.fused.matching import Context, is_same
from llamafactory_sp.models.internals import global_used_by, with_global_replaced

_STOCK_NAME = "apply_rotary_pos_emb"


def fused_attention_forward(attention: nn.Module) -> MethodType | None:
    """Return a `forward` for the attention of a family that we test, or None unless it rotates as we do.

    The stock code calls a function of its own file, so the module gets a copy of that code which calls ours.
    """
    forward = inspect.unwrap(type(attention).forward)  # the wrappers only accept old names of arguments
    if not isinstance(forward, FunctionType):
        return None
    stock = global_used_by(forward, _STOCK_NAME)
    if stock is None:
        return None
    ours = _replacement_for(stock)
    if ours is None:
        return None
    return MethodType(with_global_replaced(forward, _STOCK_NAME, ours), attention)


def _replacement_for(stock: Callable[..., Tensor]) -> Callable[..., object] | None:
    """Return our function with the same arguments and results as `stock`, if we have one."""
    query = torch.randn(1, 4, 3, 8)
    key = torch.randn(1, 2, 3, 8)
    cos, sin = torch.randn(2, 1, 3, 8)
    expected = torch.cat([_rotate(_by_token(heads), cos[0], sin[0], heads.dtype) for heads in (query, key)], 1)
    if is_same(lambda: _by_token(torch.cat(tuple(stock(query, key, cos, sin)), 1)), expected):
        return partial(_for_one_row, _apply_to_both, stock)
    if is_same(lambda: stock(query.transpose(1, 2), cos, sin, unsqueeze_dim=2)[0], expected[:, :4]):
        return partial(_for_one_row, _apply_to_one, stock)
    return None


def _for_one_row(
    ours: Callable[..., object], stock: Callable[..., object], heads: Tensor, *args: object, **kwargs: object
) -> object:
    """Rotate a batch of one row, such as a shard, with our code. An ordinary forward pass may bring more rows."""
    if len(heads) == 1:
        return ours(heads, *args, **kwargs)
    return stock(heads, *args, **kwargs)


def _apply_to_both(query: Tensor, key: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, Tensor]:
    """Rotate queries and keys [1, H, T, D] by tables [1, T, R]."""
    query, key = _Rotation.apply(cos[0], sin[0], _result_type(query, cos), _by_token(query), _by_token(key))
    return query.transpose(0, 1)[None], key.transpose(0, 1)[None]


def _apply_to_one(heads: Tensor, cos: Tensor, sin: Tensor, unsqueeze_dim: int) -> Tensor:
    """Gemma 4 rotates its queries and its keys apart, as [1, T, H, D]."""
    assert unsqueeze_dim == 2
    (rotated,) = _Rotation.apply(cos[0], sin[0], _result_type(heads, cos), heads.squeeze(0))
    return rotated[None]


def _result_type(heads: Tensor, cos: Tensor) -> torch.dtype:
    """Under autocast, attention would downcast the results next, so we do."""
    return matmul_dtype(heads.device, torch.promote_types(heads.dtype, cos.dtype))


def _by_token(heads: Tensor) -> Tensor:
    return heads.squeeze(0).transpose(0, 1)  # [1, H, T, D] -> [T, H, D]


class _Rotation(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Context, cos: Tensor, sin: Tensor, dtype: torch.dtype, *tensors: Tensor) -> tuple[Tensor, ...]:
        ctx.save_for_backward(cos, sin)
        ctx.dtype = tensors[0].dtype
        return _rotate_each(cos, sin, dtype, *tensors)

    @staticmethod
    @once_differentiable
    def backward(ctx: Context, *grads: Tensor) -> tuple[Tensor | None, ...]:
        cos, sin = ctx.saved_tensors
        # The gradient is the transposed rotation, which swaps the halves of sin and negates them.
        transposed = -sin.roll(sin.shape[-1] // 2, -1)
        return None, None, None, *_rotate_each(cos, transposed, ctx.dtype, *grads)


def _rotate(heads: Tensor, cos: Tensor, sin: Tensor, dtype: torch.dtype) -> Tensor:
    """Rotate heads [T, H, D] by tables [T, R]."""
    half = cos.shape[-1] // 2
    upcast = heads.to(accumulator_dtype(heads.dtype))
    first = upcast[..., :half]
    second = upcast[..., half : 2 * half]
    unrotated = upcast[..., 2 * half :]
    cos = cos[:, None]
    sin = sin[:, None]
    rotated_first = first * cos[..., :half] - second * sin[..., :half]
    rotated_second = second * cos[..., half:] + first * sin[..., half:]
    return torch.cat([part.to(dtype) for part in (rotated_first, rotated_second, unrotated)], -1)


@compiled
def _rotate_each(cos: Tensor, sin: Tensor, dtype: torch.dtype, *tensors: Tensor) -> tuple[Tensor, ...]:
    return tuple(_rotate(heads, cos, sin, dtype) for heads in tensors)


def check_rope(heads: HeadSpec, tokens: int) -> None:
    """Raise if the fused rotation or its gradients differ from plain torch."""
    random = partial(torch.randn, device=heads.device, dtype=heads.dtype)
    query = random(tokens, heads.num_heads, heads.head_dim, requires_grad=True)
    key = random(tokens, heads.num_kv_heads, heads.head_dim, requires_grad=True)
    cos = random(tokens, heads.head_dim)
    sin = random(tokens, heads.head_dim)
    inputs = [query, key]
    ours = torch.cat(_Rotation.apply(cos, sin, heads.dtype, *inputs), 1)
    require_agreement_with_gradients(ours, _rotate(torch.cat(inputs, 1), cos, sin, heads.dtype), inputs, heads.dtype)
