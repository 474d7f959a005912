"""The loss that balances a mixture of experts, for each sample on its own."""

from collections.abc import Sequence

import torch
from torch import Tensor

from llamafactory_sp.data.batching.shards import Shard
from llamafactory_sp.distributed.peers import Peers


def balancing_loss(router_logits: Sequence[Tensor], top_k: int, shard: Shard, peers: Peers) -> Tensor:
    """Return this rank's part of the sum of the samples' balancing losses, each weighted by its labelled tokens.

    For one sample the loss is transformers' own: experts x sum(share of picks x mean probability), over all layers.
    """
    weights = shard.labelled_counts
    num_experts = router_logits[0].shape[-1]
    # Padding goes to one more row, which is dropped. Picking the real tokens out would make the host wait.
    row_of_token = shard.sequence.where(shard.is_real, len(weights))
    probabilities = router_logits[0].new_zeros((len(weights) + 1, num_experts), dtype=torch.float32)
    picks = torch.zeros_like(probabilities)
    for logits in router_logits:
        routing = logits.reshape(-1, num_experts).softmax(-1)
        is_picked = picks.new_zeros(routing.shape).scatter_(1, routing.topk(top_k).indices, 1)
        probabilities = probabilities.index_add(0, row_of_token, routing.float())
        picks.index_add_(0, row_of_token, is_picked)
    probabilities = probabilities[:-1]  # [samples, experts]
    picks = picks[:-1]
    # The loss is linear in the probabilities, so only the picks need adding up over the group.
    peers.add_up(picks)
    tokens = picks.sum(1) / top_k
    return num_experts * (weights * (picks * probabilities).sum(1) / tokens.square()).sum()
