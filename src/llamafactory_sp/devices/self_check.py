"""Trying fast code on the user's own device before the run relies on it."""

import logging
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence

import torch
from torch import Tensor

from llamafactory_sp.distributed.world import World
from llamafactory_sp.errors import first_line

logger = logging.getLogger(__name__)

Check = Callable[[], None]
"""Raises if the code is unfit."""


def passing(checks: Mapping[str, Check], world: World) -> list[str]:
    """The names of the checks that pass on every rank. All ranks call this together."""
    by_rank = world.gather({name: _failure(check, world.device) for name, check in checks.items()})
    if world.uses_gpu:  # the run's own peak is what the log and the activation budget go by
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats(world.device)
    passed: list[str] = []
    failed: dict[str, list[str]] = defaultdict(list)
    for name in checks:
        failures = [f"rank {rank}: {of_rank[name]}" for rank, of_rank in enumerate(by_rank) if of_rank[name]]
        (failed[failures[0]] if failures else passed).append(name)
    for failure, names in failed.items():  # a missing compiler fails many alike
        logger.warning("The run goes on without %s, which failed the self-check on %s", ", ".join(names), failure)
    return passed


def require_agreement(results: Sequence[Tensor], plain: Sequence[Tensor], dtype: torch.dtype) -> None:
    """Within the rounding of `dtype`, or of TF32. The largest error shows one wrong token, and the norm many."""
    tolerance = max(3 * torch.finfo(dtype).eps, 2e-3)
    for result, expected in zip(results, plain, strict=True):
        if result.shape != expected.shape:
            raise ValueError(f"it gives the shape {tuple(result.shape)}, and plain torch {tuple(expected.shape)}")
        for order in (2, torch.inf):
            error = (result.float() - expected.float()).norm(order) / expected.float().norm(order)
            if not error <= tolerance:
                raise ValueError(f"it differs from plain torch by {error.item():.1%}")


def require_agreement_with_gradients(ours: Tensor, plain: Tensor, inputs: Sequence[Tensor], dtype: torch.dtype) -> None:
    grad = torch.randn_like(ours)
    results, expected = ([output, *torch.autograd.grad(output, inputs, grad)] for output in (ours, plain))
    require_agreement(results, expected, dtype)


def _failure(check: Check, device: torch.device) -> str | None:
    gpus = [device] if device.type == "cuda" else []
    with torch.random.fork_rng(gpus), torch.enable_grad():
        torch.random.default_generator.manual_seed(0)
        if gpus:
            torch.cuda.manual_seed(0)
        try:
            check()
        except Exception as error:  # a library or a compiler may raise anything
            return first_line(error)
    return None
