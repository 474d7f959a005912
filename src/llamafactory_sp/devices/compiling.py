"""Compiling a small function once, for every count of tokens."""

from collections.abc import Callable
from functools import cache, wraps
from typing import ParamSpec, TypeVar

import torch
from torch import Tensor

P = ParamSpec("P")
R = TypeVar("R")

_MOST_VARIANTS = 64
"""Each width and type is one. Past its own limit of 8, which Gemma 4's norms exceed, torch would stop compiling."""


def compiled(function: Callable[P, R]) -> Callable[P, R]:
    """For a function without gradients. Its tensors of two or more dimensions all have the tokens first.

    Nothing that the compiler would specialise on may vary, so it gets plain contiguous tensors in one mode.
    A tensor that the function writes into must be contiguous already.
    """

    @wraps(function)
    def call(*args: P.args, **settings: P.kwargs) -> R:
        plain = [arg.detach().contiguous() if isinstance(arg, Tensor) else arg for arg in args]
        by_token = [arg for arg in plain if isinstance(arg, Tensor) and arg.ndim > 1]
        for tensor in by_token:
            torch._dynamo.maybe_mark_dynamic(tensor, 0)
        # The lengths 0 and 1 would each be compiled apart.
        chosen: Callable[..., R] = function if len(by_token[0]) < 2 else _optimised(function)
        no_autocast = torch.autocast(by_token[0].device.type, torch.bfloat16, enabled=False, cache_enabled=False)
        with torch.no_grad(), no_autocast:
            return chosen(*plain, **settings)

    return call


@cache
def _optimised(function: Callable[P, R]) -> Callable[P, R]:
    """On first use, as importing the compiler takes seconds. Its pool of workers would be started by every rank."""
    optimised = torch.compile(function, dynamic=False, options={"compile_threads": 1})
    return torch._dynamo.config.patch(recompile_limit=_MOST_VARIANTS)(optimised)
