"""Attention sinks. A sink is one more key for every token, with a learned score for each head and a zero value."""

import torch
from torch import Tensor

from llamafactory_sp.attention.kernels.interface import AttentionResult


def with_sinks(result: AttentionResult, sinks: Tensor) -> AttentionResult:
    """Merge the sinks [H] into a result, whose output is changed in place."""
    lse = torch.logaddexp(result.lse, sinks.to(result.lse.dtype))
    weight_of_real_keys = (result.lse - lse).exp()  # [T/P, H]
    return AttentionResult(result.output.mul_(weight_of_real_keys[..., None]), lse)


def sinks_gradient(sinks: Tensor, dout: Tensor, merged: AttentionResult) -> Tensor:
    """Return these tokens' share of the sinks' gradient [H]. A sink's weight only shrinks the output."""
    sink_weights = (sinks - merged.lse).exp()  # [T/P, H]
    grad_along_output = (dout * merged.output).sum(-1, dtype=merged.lse.dtype)
    return -(sink_weights * grad_along_output).sum(0)
