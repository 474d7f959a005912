"""Finding out whether a model's own code computes what a fused function does."""

import copy
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

Context = Any
"""Of an autograd function. Torch's own type lacks its saved tensors, and what we note on it."""


def stand_in(module: nn.Module, **parts: nn.Module | nn.Parameter) -> Callable[..., Tensor]:
    """The module's own forward with small parts in place of its own, which may be sharded, quantised or absent."""
    twin = copy.copy(module)
    twin._parameters, twin._modules, twin._buffers, twin.training = {}, {}, {}, True
    for name, part in parts.items():
        setattr(twin, name, part)
    return type(module).forward.__get__(twin)


def is_same(stock: Callable[[], Tensor], expected: Tensor) -> bool:
    try:
        torch.testing.assert_close(stock(), expected, rtol=1e-5, atol=1e-5)
    except Exception:  # code that needs other parts or arguments may raise anything
        return False
    return True
