"""Finding out whether a model's own code computes what a fused function does."""

import copy
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

Context = Any
"""The `ctx` of an autograd function. Torch's own type lacks the saved tensors and the attributes that we add."""


def stand_in(module: nn.Module, **parts: nn.Module | nn.Parameter) -> Callable[..., Tensor]:
    """Return the module's own `forward` on a copy that has only these small parts.

    The real parts may be sharded, quantised or on the meta device.
    """
    twin = copy.copy(module)
    twin._parameters = {}
    twin._modules = {}
    twin._buffers = {}
    twin.training = True
    for name, part in parts.items():
        setattr(twin, name, part)
    return type(module).forward.__get__(twin)


def is_same(stock: Callable[[], Tensor], expected: Tensor | tuple[Tensor, ...]) -> bool:
    """Return whether calling `stock` succeeds and gives `expected`."""
    try:
        torch.testing.assert_close(stock(), expected, rtol=1e-5, atol=1e-5)
    except Exception:  # code that needs other parts or arguments may raise anything
        return False
    return True
