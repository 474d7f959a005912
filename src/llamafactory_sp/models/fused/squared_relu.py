"""The squared ReLU of Nemotron-H's MLPs and experts. Under autocast, the stock one squares in float32."""

from collections.abc import Callable

import torch
from torch import Tensor, nn
from torch.autograd.function import once_differentiable
from transformers.activations import ReLUSquaredActivation

from llamafactory_sp.devices.compiling import compiled
from llamafactory_sp.devices.self_check import require_agreement_with_gradients
from llamafactory_sp.models.fused.matching import Context


def fused_squared_relu_forward(activation: nn.Module) -> Callable[[Tensor], Tensor] | None:
    """Return a `forward` whose result has the input's type, or None for any other module."""
    return _SquaredRelu.apply if type(activation) is ReLUSquaredActivation else None


class _SquaredRelu(torch.autograd.Function):
    """Tensors are flattened, so that MLPs of all widths share the compiled code."""

    @staticmethod
    def forward(ctx: Context, hidden: Tensor) -> Tensor:
        ctx.save_for_backward(hidden)
        return _squared_relu(hidden.reshape(-1, 1)).view(hidden.shape)

    @staticmethod
    @once_differentiable
    def backward(ctx: Context, grad: Tensor) -> Tensor:
        (hidden,) = ctx.saved_tensors
        return _squared_relu_gradient(grad.reshape(-1, 1), hidden.reshape(-1, 1)).view(hidden.shape)


@compiled
def _squared_relu(hidden: Tensor) -> Tensor:
    return hidden.relu().square()


@compiled
def _squared_relu_gradient(grad: Tensor, hidden: Tensor) -> Tensor:
    return 2 * hidden.relu() * grad


def check_squared_relu(hidden: Tensor) -> None:
    """Raise if the fused activation or its gradient differs from transformers' own."""
    hidden.requires_grad_()
    plain = ReLUSquaredActivation()(hidden.float())
    require_agreement_with_gradients(_SquaredRelu.apply(hidden), plain, [hidden], hidden.dtype)
