"""The loss that balances a mixture of experts, for each sample on its own."""

from collections.abc import Sequence

import torch
import torch.distributed as dist
from torch import Tensor

from llamafactory_sp.data.shards import Shard
from llamafactory_sp.distributed.world import CpGroup


def balancing_loss(router_logits: Sequence[Tensor], top_k: int, shard: Shard, group: CpGroup) -> Tensor:
    """This rank's part of the sum over samples, each weighted by its labelled tokens.

    For one sample it is transformers' own: experts x sum(share of picks x mean probability), over all layers.
    """
    is_real, weights = shard.is_real, shard.labelled_counts
    sample, experts = shard.sequence[is_real], router_logits[0].shape[-1]
    probabilities, picks = (router_logits[0].new_zeros((len(weights), experts), dtype=torch.float32) for _ in range(2))
    for logits in router_logits:
        routing = logits.reshape(-1, experts)[is_real].softmax(-1)
        probabilities = probabilities.index_add(0, sample, routing.float())
        picks.index_add_(0, sample, picks.new_zeros(routing.shape).scatter_(1, routing.topk(top_k).indices, 1))
    # The loss is linear in the probabilities, so only the picks need adding up over the group.
    if group.size > 1 and len(weights):
        dist.all_reduce(picks, group=group.process_group)
    tokens = picks.sum(1) / top_k
    return experts * (weights * (picks * probabilities).sum(1) / tokens.square()).sum()
