"""Compiles a small function once, so that it serves every count of tokens."""

from collections.abc import Callable
from functools import cache, wraps
from typing import Any, ParamSpec, TypeVar

import torch
from torch import Tensor

P = ParamSpec("P")
R = TypeVar("R")

_MAX_VARIANTS = 64
"""Each width and dtype is one variant. Past its own limit of 8, which Gemma 4's norms exceed, torch would give up."""
_OPTIONS: dict[str, Any] = {
    "compile_threads": 1,  # with more, every rank would start a pool of workers
    # Past these, the compiler stores an expression in float32 rather than repeat it. Ours are bound by memory.
    "realize_opcount_threshold": 1000,
    "realize_reads_threshold": 100,
    "realize_acc_reads_threshold": 100,
}


def compiled(function: Callable[P, R]) -> Callable[P, R]:
    """Compile a function that needs no gradients, and whose tensors of two or more dimensions have the tokens first.

    Nothing that the compiler would specialise on may vary, so it gets plain contiguous tensors in one mode.
    A tensor that the function writes into must be contiguous already.
    """

    @wraps(function)
    def call(*args: P.args, **settings: P.kwargs) -> R:
        arguments = [arg.detach().contiguous() if isinstance(arg, Tensor) else arg for arg in args]
        token_tensors = [arg for arg in arguments if isinstance(arg, Tensor) and arg.ndim > 1]
        for tensor in token_tensors:
            torch._dynamo.maybe_mark_dynamic(tensor, 0)
        num_tokens = len(token_tensors[0])
        device = token_tensors[0].device
        # The compiler would specialise on the lengths 0 and 1, so those run eagerly.
        chosen: Callable[..., R] = function if num_tokens < 2 else _optimised(function)
        no_autocast = torch.autocast(device.type, torch.bfloat16, enabled=False, cache_enabled=False)
        with torch.no_grad(), no_autocast:
            return chosen(*arguments, **settings)

    return call


@cache
def _optimised(function: Callable[P, R]) -> Callable[P, R]:
    """Return the compiled function. It is made on first use, since importing the compiler takes seconds."""
    optimised = torch.compile(function, dynamic=False, options=_OPTIONS)
    return torch._dynamo.config.patch(recompile_limit=_MAX_VARIANTS)(optimised)
