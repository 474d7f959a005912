"""Tries fast code on the user's own device before the run relies on it.

A check compares a kernel or a compiled function with plain torch. If it fails on any rank, all ranks do without.
"""

import logging
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence

import torch
from torch import Tensor

from llamafactory_sp.distributed.world import World
from llamafactory_sp.errors import first_line

logger = logging.getLogger(__name__)

Check = Callable[[], None]
"""Raises if the code under test does not work here."""


def passing(checks: Mapping[str, Check], world: World) -> list[str]:
    """Run the checks, and return the names of those that pass on every rank. All ranks call this together."""
    own_failures = {name: _failure(check, world.device) for name, check in checks.items()}
    failures_by_rank = world.gather(own_failures)
    if world.uses_gpu:  # the log and the activation budget go by the run's own peak, without the checks'
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats(world.device)

    passed = []
    names_by_failure: dict[str, list[str]] = defaultdict(list)  # a missing compiler fails many checks alike
    for name in checks:
        for rank, failures in enumerate(failures_by_rank):
            if failures[name]:
                names_by_failure[f"rank {rank}: {failures[name]}"].append(name)
                break
        else:
            passed.append(name)
    for failure, names in names_by_failure.items():
        logger.warning("The run goes on without %s, which failed the self-check on %s", ", ".join(names), failure)
    return passed


def require_agreement(results: Sequence[Tensor], plain: Sequence[Tensor], dtype: torch.dtype) -> None:
    """Raise unless each result equals that of plain torch, within the rounding of `dtype` or of TF32."""
    tolerance = max(3 * torch.finfo(dtype).eps, 2e-3)
    for result, expected in zip(results, plain, strict=True):
        if result.shape != expected.shape:
            raise ValueError(f"it gives the shape {tuple(result.shape)}, and plain torch {tuple(expected.shape)}")
        for order in (2, torch.inf):  # the 2-norm shows many slightly wrong tokens, and the maximum a single one
            error = (result.float() - expected.float()).norm(order) / expected.float().norm(order)
            if not error <= tolerance:  # so that NaN fails too
                raise ValueError(f"it differs from plain torch by {error.item():.1%}")


def require_agreement_with_gradients(ours: Tensor, plain: Tensor, inputs: Sequence[Tensor], dtype: torch.dtype) -> None:
    """Raise unless two outputs agree, and so do the gradients that they give to `inputs`."""
    grad_output = torch.randn_like(ours)
    our_grads = torch.autograd.grad(ours, inputs, grad_output)
    plain_grads = torch.autograd.grad(plain, inputs, grad_output)
    require_agreement([ours, *our_grads], [plain, *plain_grads], dtype)


def _failure(check: Check, device: torch.device) -> str | None:
    """Return why the check fails, or None. It has a fixed seed, and leaves the run's random state as it was."""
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
