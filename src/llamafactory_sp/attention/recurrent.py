"""Layers that mix tokens through a state. Each rank runs the whole of every split sample for a share of the heads."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from llamafactory_sp.attention.exchange import GatherHeads, HeadShares, ScatterHeads
from llamafactory_sp.attention.micro_batch import MicroBatchAttention

Recurrence = Callable[..., Tensor]
"""Takes the head shares, which of them this is, and one sample's tensors [T, heads, ...]."""


def along_samples(step: Recurrence, inputs: Sequence[Tensor], heads: int, attention: MicroBatchAttention) -> Tensor:
    plan, group = attention.plan, attention.group
    assert not any(strand.chains[-1].depth for strand in plan.strands)
    whole_lengths = [len(tokens) for tokens in plan.whole_ranges(group.rank)]
    split, *whole = zip(*(tensor.split([plan.ring_length, *whole_lengths]) for tensor in inputs), strict=True)
    outputs = [step(HeadShares(heads, 1), 0, *sample) for sample in whole]
    if plan.ring_length:
        exchange, shares = attention.exchange_over_group(inputs[0].device), HeadShares(heads, group.size)
        mine = ScatterHeads.apply(exchange, shares, *split)  # [T/P, H, ...] -> [T, H/P, ...]
        lengths = [len(tokens) * group.size for tokens in plan.split_ranges]
        samples = zip(*(tensor.split(lengths) for tensor in mine), strict=True)
        output = torch.cat([step(shares, group.rank, *sample) for sample in samples])
        outputs.insert(0, GatherHeads.apply(exchange, shares, output))
    return torch.cat(outputs)
