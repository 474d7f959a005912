"""Combining attention over two sets of keys into attention over both."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from llamafactory_sp.attention.kernels.interface import AttentionResult, HeadSpec, accumulator_dtype
from llamafactory_sp.devices.compiling import compiled
from llamafactory_sp.devices.self_check import require_agreement

Merge = Callable[[AttentionResult, AttentionResult], None]
"""Adds the second result into the first, in place."""


def plain_merge(total: AttentionResult, part: AttentionResult) -> None:
    _merge(total.output, total.lse[..., None], part.output, part.lse[..., None])


def fused_merge(total: AttentionResult, part: AttentionResult) -> None:
    """`total` must be contiguous. Heads are folded into the first dimension, since Ulysses varies their number."""
    width = total.output.shape[-1]
    _fused(total.output.view(-1, width), total.lse.view(-1, 1), part.output.reshape(-1, width), part.lse.reshape(-1, 1))


def _merge(output: Tensor, lse: Tensor, part_output: Tensor, part_lse: Tensor) -> None:
    """Only differences of scores are exponentiated, so nothing overflows."""
    wide = accumulator_dtype(output.dtype)
    output.copy_(torch.lerp(output.to(wide), part_output.to(wide), torch.sigmoid(part_lse - lse).to(wide)))
    lse.copy_(torch.logaddexp(lse, part_lse))


_fused = compiled(_merge)


def check_fused_merge(heads: HeadSpec, tokens: int) -> None:
    shape, random = (tokens, heads.num_heads), partial(torch.randn, device=heads.device)
    total, part = (
        AttentionResult(random(*shape, heads.head_dim, dtype=one), random(shape))
        for one in (torch.float32, heads.dtype)
    )
    lses = torch.stack([total.lse, part.lse])
    expected = (torch.stack([total.output, part.output]) * lses.softmax(0)[..., None]).sum(0), lses.logsumexp(0)
    fused_merge(total, part)
    require_agreement(total, expected, torch.float32)
