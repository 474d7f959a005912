"""Combines attention over several sets of keys into attention over all of them, and adds up its gradients.

Each part comes with `lse`, the log-sum-exp of its scores, which is the log of its softmax's denominator. The parts'
outputs are weighted by their share of the whole denominator, which is exact:

    lse = logsumexp(lse_1, ..., lse_n)
    output = exp(lse_1 - lse) output_1 + ... + exp(lse_n - lse) output_n
"""

from collections.abc import Sequence
from functools import partial

import torch
from torch import Tensor

from llamafactory_sp.attention.kernels.interface import AttentionResult, HeadSpec, accumulator_dtype
from llamafactory_sp.devices.compiling import compiled
from llamafactory_sp.devices.self_check import require_agreement

MAX_PARTS = 7
"""The most parts that one merge takes. It is all that a ring of eight ranks adds to a token."""

Tensors = Sequence[Tensor]


class Merge:
    """Adds parts into a total, in place. It computes in at least float32, and rounds once to the total's dtype."""

    def add_results(self, total: Tensors, parts: Sequence[Tensors]) -> None:
        """Merge results, each of which is an output [T, H, D] and its log-sum-exp [T, H]."""
        output, lse = total
        part_outputs, part_lses = zip(*parts, strict=True)
        lses = torch.stack([lse, *part_lses], -1)  # [T, H, 1 + parts]
        log_weights = lses.log_softmax(-1)
        # In every column, lse - log weight is the merged lse. The largest weight's column rounds least.
        torch.sub(lses.amax(-1), log_weights.amax(-1), out=lse)
        self._add_weighted(output, part_outputs, log_weights.exp_())

    def add_gradients(self, total: Tensors, parts: Sequence[Tensors]) -> None:
        """Add each part's gradients to the total's, one by one."""
        addends_by_gradient = zip(*parts, strict=True)
        for grad, addends in zip(total, addends_by_gradient, strict=True):
            if len(addends) == 1:
                grad.add_(addends[0])
            else:
                self._add(grad, addends)

    def _add_weighted(self, total: Tensor, parts: Tensors, weights: Tensor) -> None:
        """Set `total` to a weighted sum. The first column of `weights` [T, H, 1 + parts] is for `total` itself."""
        summed = total.to(accumulator_dtype(total.dtype))
        summed.mul_(weights[..., :1])
        for column, part in enumerate(parts, start=1):
            summed.addcmul_(part, weights[..., column, None])
        total.copy_(summed)

    def _add(self, total: Tensor, parts: Tensors) -> None:
        summed = total.to(accumulator_dtype(total.dtype))
        for part in parts:
            summed.add_(part)
        total.copy_(summed)


class FusedMerge(Merge):
    """A compiled merge, which reads each part once and writes the total once. The total must be contiguous."""

    def _add_weighted(self, total: Tensor, parts: Tensors, weights: Tensor) -> None:
        # Heads are folded into the first dimension, since Ulysses varies their number.
        head_dim = total.shape[-1]
        weights = torch.nn.functional.pad(weights.flatten(0, -2), (0, MAX_PARTS - len(parts)))  # with zeros
        _fused_weighted_sum(total.view(-1, head_dim), weights, *_as_max_parts(parts, head_dim))

    def _add(self, total: Tensor, parts: Tensors) -> None:
        head_dim = total.shape[-1]
        is_real = torch.arange(MAX_PARTS, device=total.device) < len(parts)
        _fused_sum(total.view(-1, head_dim), is_real, *_as_max_parts(parts, head_dim))


plain_merge = Merge()
fused_merge = FusedMerge()


def _as_max_parts(parts: Tensors, head_dim: int) -> list[Tensor]:
    """Return `MAX_PARTS` matrices, so that one compilation serves every count of parts.

    The first part stands in for the missing ones, with a weight of zero. Reading it again only reaches the cache.
    """
    matrices = [part.contiguous().view(-1, head_dim) for part in parts]
    return matrices + [matrices[0]] * (MAX_PARTS - len(parts))


def _weighted_sum(total: Tensor, weights: Tensor, *parts: Tensor) -> None:
    summed = total * weights[:, :1]
    for column, part in enumerate(parts, start=1):
        summed = summed + part * weights[:, column, None]
    total.copy_(summed)


def _sum(total: Tensor, is_real: Tensor, *parts: Tensor) -> None:
    summed = total.to(accumulator_dtype(total.dtype))
    for number, part in enumerate(parts):
        summed = summed + torch.where(is_real[number], part, 0)
    total.copy_(summed)


_fused_weighted_sum = compiled(_weighted_sum)
_fused_sum = compiled(_sum)


def check_fused_merge(heads: HeadSpec, tokens: int) -> None:
    """Raise unless the fused merge agrees with plain torch, for totals in the compute type and in float32."""
    shape = (tokens, heads.num_heads)
    random = partial(torch.randn, device=heads.device)
    num_results = 4  # the first stands for the total
    outputs = random(num_results, *shape, heads.value_dim, dtype=heads.dtype)
    lses = random(num_results, *shape)
    weights = lses.softmax(0)[..., None]
    expected = AttentionResult((outputs * weights).sum(0), lses.logsumexp(0))
    # Each has a storage of its own, as a kernel's result does. The compiler would tell views apart.
    parts = [AttentionResult(output.clone(), lse) for output, lse in zip(outputs[1:], lses[1:], strict=True)]
    for dtype in dict.fromkeys([heads.dtype, torch.float32]):
        total = AttentionResult(outputs[0].to(dtype, copy=True), lses[0].clone())
        fused_merge.add_results(total, parts)
        require_agreement(total, expected, dtype)

        grad = outputs[0].to(dtype, copy=True)
        fused_merge.add_gradients([grad], [[part.output] for part in parts])
        require_agreement([grad], [outputs.sum(0, dtype=torch.float32)], dtype)
