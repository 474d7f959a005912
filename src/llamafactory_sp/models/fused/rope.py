"""Rotating queries and keys by their positions. R is the width that turns: a head's first R values."""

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

_STOCK_NAME = "apply_rotary_pos_emb"

Rotation = Callable[[Tensor, Tensor, Tensor, Tensor], tuple[Tensor, Tensor]]


def fused_attention_forward(attention: nn.Module) -> MethodType | None:
    """For the attention of a family that we test. None unless it rotates as we do.

    It calls a function of its file, so it gets a copy of its own code in which that name means ours.
    """
    forward = inspect.unwrap(type(attention).forward)  # the wrappers only accept old names of arguments
    if not isinstance(forward, FunctionType) or _STOCK_NAME not in forward.__code__.co_names:
        return None
    stock: Rotation = forward.__globals__[_STOCK_NAME]
    query, key, cos, sin = torch.randn(1, 4, 3, 8), torch.randn(1, 2, 3, 8), *torch.randn(2, 1, 3, 8)
    expected = torch.cat([_rotate(_by_token(heads), cos[0], sin[0], heads.dtype) for heads in (query, key)], 1)
    if not is_same(lambda: _by_token(torch.cat(stock(query, key, cos, sin), 1)), expected):
        return None
    names = forward.__globals__ | {_STOCK_NAME: _apply}
    own = FunctionType(forward.__code__, names, forward.__name__, forward.__defaults__, forward.__closure__)
    own.__kwdefaults__ = forward.__kwdefaults__
    return MethodType(own, attention)


def _apply(query: Tensor, key: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, Tensor]:
    """[1, H, T, D] and [1, T, R]. Under autocast, attention would narrow the results next, so we do."""
    dtype = matmul_dtype(query.device, torch.promote_types(query.dtype, cos.dtype))
    query, key = _Rotation.apply(_by_token(query), _by_token(key), cos[0], sin[0], dtype)
    return query.transpose(0, 1)[None], key.transpose(0, 1)[None]


def _by_token(heads: Tensor) -> Tensor:
    return heads.squeeze(0).transpose(0, 1)  # [1, H, T, D] -> [T, H, D]


class _Rotation(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Context, query: Tensor, key: Tensor, cos: Tensor, sin: Tensor, dtype: torch.dtype
    ) -> tuple[Tensor, Tensor]:
        ctx.save_for_backward(cos, sin)
        ctx.dtype = query.dtype
        return _fused_rotate_both(query, key, cos, sin, dtype)

    @staticmethod
    @once_differentiable
    def backward(ctx: Context, grad_query: Tensor, grad_key: Tensor) -> tuple[Tensor | None, ...]:
        cos, sin = ctx.saved_tensors
        transposed = -sin.roll(sin.shape[-1] // 2, -1)
        return *_fused_rotate_both(grad_query, grad_key, cos, transposed, ctx.dtype), None, None, None


def _rotate(heads: Tensor, cos: Tensor, sin: Tensor, dtype: torch.dtype) -> Tensor:
    half = cos.shape[-1] // 2
    wide = heads.to(accumulator_dtype(heads.dtype))
    first, second, rest = wide[..., :half], wide[..., half : 2 * half], wide[..., 2 * half :]
    cos, sin = cos[:, None], sin[:, None]
    turned = first * cos[..., :half] - second * sin[..., :half], second * cos[..., half:] + first * sin[..., half:]
    return torch.cat([part.to(dtype) for part in (*turned, rest)], -1)


@compiled
def _fused_rotate_both(q: Tensor, k: Tensor, cos: Tensor, sin: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    return _rotate(q, cos, sin, dtype), _rotate(k, cos, sin, dtype)


def check_rope(heads: HeadSpec, tokens: int) -> None:
    random = partial(torch.randn, device=heads.device, dtype=heads.dtype)
    inputs = [
        random(tokens, count, heads.head_dim, requires_grad=True) for count in (heads.num_heads, heads.num_kv_heads)
    ]
    cos, sin = random(tokens, heads.head_dim), random(tokens, heads.head_dim)
    ours = torch.cat(_Rotation.apply(*inputs, cos, sin, heads.dtype), 1)
    require_agreement_with_gradients(ours, _rotate(torch.cat(inputs, 1), cos, sin, heads.dtype), inputs, heads.dtype)
