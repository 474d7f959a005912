"""A linear layer, with or without a LoRA adapter, as one autograd function.

Sums are formed inside the products, so no pass over the large tensors only casts, scales or adds. The weights are cast
for each product and are not held in 16 bits. The activation budget can keep the result.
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
from llamafactory_sp.models.fused.shared_input import GradientSum, gradient_sum_of, shared_input
from llamafactory_sp.models.memory.kept_products import keepable, placeholder_for


def fused_projection_forward(layer: nn.Module) -> Callable[[Tensor], Tensor] | None:
    """Return a `forward` for a linear layer or a plain LoRA layer, and None for others, such as DoRA's."""
    if type(layer) is nn.Linear:
        return partial(_linear_forward, layer)
    if reads_weights_of_parts(layer):
        return partial(_lora_forward, cast(lora.Linear, layer))
    if type(layer).__module__ == "peft.tuners.lora.bnb" and _has_plain_adapter(cast(lora.Linear, layer)):
        return partial(_quantised_lora_forward, cast(lora.Linear, layer))
    return None


def reads_weights_of_parts(layer: nn.Module) -> bool:
    """Return whether the fused layer reads the weights of its child modules, and never calls those."""
    return type(layer) is lora.Linear and type(layer.base_layer) is nn.Linear and _has_plain_adapter(layer)


def _has_plain_adapter(layer: lora.Linear) -> bool:
    return not layer.lora_variant and len(layer.lora_A) == 1 and not any(layer.lora_bias.values())


def _linear_forward(layer: nn.Linear, input: Tensor) -> Tensor:
    x = input.to(matmul_dtype(input.device, layer.weight.dtype))
    weight = layer.weight
    bias = layer.bias

    def multiply() -> Tensor:
        return functional.linear(x, weight.to(x.dtype), None if bias is None else bias.to(x.dtype))

    placeholder = _Projection.apply(x, weight, bias, None, None, None, None, 0.0, gradient_sum_of(x))
    return keepable(multiply, layer.in_features, placeholder)


def _uses_its_one_adapter(layer: lora.Linear) -> bool:
    """Return whether the layer is still as it was when it was fused. A program may switch, merge or add adapters."""
    if layer.disable_adapters or layer.merged or not _has_plain_adapter(layer):
        return False
    return list(layer.lora_A) == list(layer.active_adapters)


def _lora_forward(layer: lora.Linear, x: Tensor, **kwargs: object) -> Tensor:
    base = cast(nn.Linear, layer.base_layer)
    if kwargs or not _uses_its_one_adapter(layer):
        return type(layer).forward(layer, x, **kwargs)
    (name,) = layer.lora_A
    lora_a = cast(nn.Linear, layer.lora_A[name]).weight
    lora_b = cast(nn.Linear, layer.lora_B[name]).weight
    scale = layer.scaling[name]
    x = x.to(matmul_dtype(x.device, base.weight.dtype))
    dropped = layer.lora_dropout[name](x)

    def project_down() -> Tensor:
        return _scaled_product(_rows(dropped), lora_a.to(x.dtype).T, scale)

    def multiply() -> Tensor:
        output = low_rank @ lora_b.to(x.dtype).T
        output.addmm_(_rows(x), base.weight.to(x.dtype).T)
        if base.bias is not None:
            output += base.bias
        return output.view(*x.shape[:-1], base.out_features)

    # The low-rank result is tiny, and computing it again would read all of the input.
    low_rank = keepable(project_down, depth=torch.inf)
    adapter = (None if dropped is x else dropped, lora_a, lora_b, low_rank, scale)
    placeholder = _Projection.apply(x, base.weight, base.bias, *adapter, gradient_sum_of(x))
    return keepable(multiply, base.in_features, placeholder)


def _quantised_lora_forward(layer: lora.Linear, x: Tensor, **kwargs: object) -> Tensor:
    """A quantised product cannot add into another, so the sum stays a pass of its own."""
    if kwargs or not _uses_its_one_adapter(layer):
        return type(layer).forward(layer, x, **kwargs)
    (name,) = layer.lora_A
    lora_a = cast(nn.Linear, layer.lora_A[name])
    dropped = layer.lora_dropout[name](x.to(matmul_dtype(x.device, lora_a.weight.dtype)))
    addend = layer.lora_B[name](lora_a(dropped) * layer.scaling[name])
    output = layer.base_layer(x)
    return output + addend.to(output.dtype)


class _Projection(torch.autograd.Function):
    """The graph of linear(x) + scale x B(A(x)), without its values. `dropped` is the adapter's own input, if any."""

    @staticmethod
    def forward(
        ctx: Context,
        x: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        dropped: Tensor | None,
        lora_a: Tensor | None,
        lora_b: Tensor | None,
        low_rank: Tensor | None,
        scale: float,
        gradient_sum: GradientSum | None,
    ) -> Tensor:
        needs_x = ctx.needs_input_grad[1] or (lora_a is not None and dropped is None)
        ctx.save_for_backward(x if needs_x else None, weight, dropped, lora_a, lora_b, low_rank)
        ctx.scale = scale
        ctx.gradient_sum = gradient_sum
        return placeholder_for((*x.shape[:-1], len(weight)), x)

    @staticmethod
    @once_differentiable
    def backward(ctx: Context, grad_output: Tensor) -> tuple[Tensor | None, ...]:
        x, weight, dropped, lora_a, lora_b, low_rank = ctx.saved_tensors
        wants_x, wants_weight, wants_bias, wants_dropped, wants_a, wants_b, *_ = ctx.needs_input_grad
        grad = _rows(grad_output)
        input_shape = (*grad_output.shape[:-1], weight.shape[1])
        grad_x_sum = ctx.gradient_sum or GradientSum()
        grad_dropped = None
        grad_a = None
        grad_b = None

        if lora_a is not None:
            grad_low_rank = _scaled_product(grad, lora_b.to(grad.dtype), ctx.scale)
            if wants_a:
                adapter_input = x if dropped is None else dropped
                grad_a = _weight_gradient(grad_low_rank, _rows(adapter_input), lora_a.dtype)
            if wants_b:
                grad_b = _weight_gradient(grad, low_rank, lora_b.dtype)
            if wants_dropped:
                grad_dropped = (grad_low_rank @ lora_a.to(grad.dtype)).view(input_shape)
            elif wants_x:  # first, so that the large product hides the reading of this one
                grad_x_sum.add_product(grad_low_rank, lora_a.to(grad.dtype))
        if wants_x:
            grad_x_sum.add_product(grad, weight.to(grad.dtype))

        grad_x = grad_x_sum.take(input_shape) if ctx.gradient_sum is None else None
        grad_weight = _weight_gradient(grad, _rows(x), weight.dtype) if wants_weight else None
        grad_bias = grad.sum(0) if wants_bias else None
        return grad_x, grad_weight, grad_bias, grad_dropped, grad_a, grad_b, None, None, None


def _rows(tensor: Tensor) -> Tensor:
    return tensor.reshape(-1, tensor.shape[-1])


def _scaled_product(left: Tensor, right: Tensor, scale: float) -> Tensor:
    return left.new_empty(len(left), right.shape[1]).addmm_(left, right, beta=0, alpha=scale)


def _weight_gradient(grad: Tensor, x: Tensor, dtype: torch.dtype) -> Tensor:
    """Return `grad.T @ x`. On a GPU a 16-bit product can write float32, which spares autograd a cast."""
    if grad.is_cuda and dtype == torch.float32 and grad.dtype != dtype:
        return torch.mm(grad.T, x, out_dtype=dtype)
    return grad.T @ x


def check_projection(hidden: Tensor) -> None:
    """Compare a trained linear layer and a LoRA layer on one input with their own code, with float32 weights."""
    settings = LoraConfig(r=8, lora_alpha=16, init_lora_weights=False)
    frozen = nn.Linear(hidden.shape[-1], 64).requires_grad_(False)
    adapted = lora.Linear(frozen, "default", config=settings, r=8, lora_alpha=16)
    trained = nn.Linear(hidden.shape[-1], 64)
    layers = nn.ModuleList([adapted, trained]).to(hidden.device)
    inputs = [hidden.requires_grad_(), *(weight for weight in layers.parameters() if weight.requires_grad)]
    plain = torch.cat([layer(hidden.float()) for layer in layers])
    with torch.autocast(hidden.device.type, hidden.dtype, enabled=hidden.dtype != torch.float32):
        x = shared_input(hidden)
        ours = torch.cat([_lora_forward(adapted, x), _linear_forward(trained, x)])
    require_agreement_with_gradients(ours, plain, inputs, hidden.dtype)
