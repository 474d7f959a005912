"""A LoRA layer whose base product is added into the adapter's, with no pass over the wide side to cast, scale or add.

The base product comes last, so a recomputation that needs nothing after it stops before it.
"""

from collections.abc import Callable
from functools import partial
from typing import cast

import torch
from peft import LoraConfig
from peft.tuners import lora
from torch import Tensor, nn
from torch.autograd.function import once_differentiable
from torch.nn import functional

from llamafactory_sp.attention.kernels.interface import matmul_dtype
from llamafactory_sp.devices.self_check import require_agreement_with_gradients
from llamafactory_sp.models.fused.matching import Context


def fused_lora_forward(layer: lora.Linear) -> Callable[[Tensor], Tensor] | None:
    """None for variants such as DoRA. Each part is still called, for the sake of the engines' hooks."""
    is_plain = type(layer) is lora.Linear and type(layer.base_layer) is nn.Linear
    if not is_plain and type(layer).__module__ != "peft.tuners.lora.bnb":
        return None
    if layer.lora_variant or len(layer.lora_A) != 1 or any(layer.lora_bias.values()):
        return None
    if is_plain:
        layer.base_layer.forward = partial(_base_forward, cast(nn.Linear, layer.base_layer))
    return partial(_forward, layer, is_plain)


def _forward(layer: lora.Linear, is_plain: bool, x: Tensor) -> Tensor:
    if layer.disable_adapters or layer.merged:
        return type(layer).forward(layer, x)
    (name,) = layer.lora_A
    down, up = cast(nn.Linear, layer.lora_A[name]), layer.lora_B[name]
    narrow = down(layer.lora_dropout[name](x.to(matmul_dtype(x.device, down.weight.dtype))))
    addend = up(narrow * layer.scaling[name])
    if is_plain:
        return layer.base_layer(x, addend)
    output = layer.base_layer(x)  # a quantised product cannot be added in place
    return output + addend.to(output.dtype)


def _base_forward(base: nn.Linear, x: Tensor, addend: Tensor | None = None) -> Tensor:
    if addend is None:
        return functional.linear(x, base.weight, base.bias)
    dtype = matmul_dtype(x.device, base.weight.dtype)
    x = x.to(dtype)
    output = _AttachProduct.apply(addend.to(dtype), x, base.weight, base.bias)
    with torch.no_grad():
        output.view(-1, output.shape[-1]).addmm_(x.flatten(0, -2), base.weight.to(dtype).T)
        if base.bias is not None:
            output += base.bias
    return output


class _AttachProduct(torch.autograd.Function):
    """The graph of addend + linear(x), whose product the caller then adds in place."""

    @staticmethod
    def forward(ctx: Context, addend: Tensor, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.save_for_backward(x if ctx.needs_input_grad[2] else None, weight)
        return addend.detach()

    @staticmethod
    @once_differentiable
    def backward(ctx: Context, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, weight = ctx.saved_tensors
        _, wants_x, wants_weight, wants_bias = ctx.needs_input_grad
        tokens = grad.flatten(0, -2)
        return (
            grad,
            grad @ weight.to(grad.dtype) if wants_x else None,
            tokens.T @ x.flatten(0, -2) if wants_weight else None,
            tokens.sum(0) if wants_bias else None,
        )


def check_lora(hidden: Tensor) -> None:
    settings = LoraConfig(r=8, lora_alpha=16, init_lora_weights=False)
    base = nn.Linear(hidden.shape[-1], 64).requires_grad_(False)
    layer = lora.Linear(base, "default", config=settings, r=8, lora_alpha=16).to(hidden)
    inputs = [hidden.requires_grad_(), *layer.lora_A.parameters(), *layer.lora_B.parameters()]
    plain = layer(hidden)
    forward = fused_lora_forward(layer)
    assert forward
    require_agreement_with_gradients(forward(hidden), plain, inputs, hidden.dtype)
