"""Ulysses attention: trade heads for tokens, attend, and trade back.

U ranks pool their tokens, and each computes a share of the heads for all of them. If U is the whole group, every rank
then has complete samples. In hybrid mode U is smaller, and the pools form a ring of P/U among themselves.
"""

from collections import Counter
from dataclasses import dataclass

import torch
from torch import Tensor

from llamafactory_sp.attention.backend import Backend
from llamafactory_sp.attention.exchange import HeadExchange, HeadShares
from llamafactory_sp.attention.kernels.interface import AttentionResult, Qkv, Softmax, accumulator_dtype


@dataclass(frozen=True)
class Ulysses:
    """A `Backend` that runs another, `inner`, on the pooled tokens."""

    exchange: HeadExchange
    inner: Backend

    def forward(self, inputs: Qkv, softmax: Softmax) -> AttentionResult:
        exchange = self.exchange
        shares = HeadShares(inputs.query.shape[1], exchange.size)
        pooled = self._scatter_inputs(inputs, shares)  # [T/P, H, D] -> [U x T/P, H/U, D]
        if _has_heads(pooled):
            result = self.inner.forward(pooled, softmax)
        else:
            empty_lse = pooled.query[..., 0].to(accumulator_dtype(pooled.query.dtype))
            result = AttentionResult(pooled.value, empty_lse)
        output = exchange.gather(result.output, shares, shares.num_heads)  # [U x T/P, H/U, D] -> [T/P, H, D]
        lse = exchange.gather(result.lse, shares, shares.num_heads)
        return AttentionResult(output, lse)

    def backward(self, dout: Tensor, inputs: Qkv, merged: AttentionResult, softmax: Softmax) -> Qkv:
        exchange = self.exchange
        num_kv_heads = inputs.key.shape[1]
        shares = HeadShares(inputs.query.shape[1], exchange.size)
        pooled = self._scatter_inputs(inputs, shares)
        dout = exchange.scatter(dout, shares)
        merged = AttentionResult(exchange.scatter(merged.output, shares), exchange.scatter(merged.lse, shares))

        # Without heads the inputs are empty, and serve as their own gradients.
        grads = self.inner.backward(dout, pooled, merged, softmax) if _has_heads(pooled) else pooled
        kv_heads = shares.kv_heads_if_uneven(exchange.rank, num_kv_heads)
        if kv_heads:
            grads = Qkv(grads.query, _sum_copies(grads.key, kv_heads), _sum_copies(grads.value, kv_heads))
        return Qkv(
            query=exchange.gather(grads.query, shares, shares.num_heads),
            key=exchange.gather(grads.key, shares, num_kv_heads),
            value=exchange.gather(grads.value, shares, num_kv_heads),
        )

    def _scatter_inputs(self, inputs: Qkv, shares: HeadShares) -> Qkv:
        query = self.exchange.scatter(inputs.query, shares)
        key = self.exchange.scatter(inputs.key, shares)
        value = self.exchange.scatter(inputs.value, shares)
        kv_heads = shares.kv_heads_if_uneven(self.exchange.rank, inputs.key.shape[1])
        if kv_heads:
            # Kernels need every KV head to serve equally many query heads, so each query head gets its own copy.
            return Qkv(query, _copy_heads(key, kv_heads), _copy_heads(value, kv_heads))
        return Qkv(query, key, value)


def _has_heads(inputs: Qkv) -> bool:
    """Return whether this rank got any head. With fewer heads than ranks, some get none."""
    return inputs.query.shape[1] > 0


def _copy_heads(tensor: Tensor, heads: list[int]) -> Tensor:
    """Return `tensor[:, heads]`. Indexing by the list would upload it, and so make the host wait."""
    return torch.stack([tensor[:, head] for head in heads], 1)


def _sum_copies(grad: Tensor, heads: list[int]) -> Tensor:
    """Return the gradient before `_copy_heads`, by adding up the copies of each head. `heads` ascends."""
    copies_per_head = list(Counter(heads).values())
    return torch.stack([copies.sum(1) for copies in grad.split(copies_per_head, 1)], 1)
