"""Ulysses attention: trade heads for tokens, attend, and trade back. In hybrid mode the attending is a ring."""

from dataclasses import dataclass

import torch
from torch import Tensor

from llamafactory_sp.attention.exchange import HeadExchange, HeadShares, pick_heads
from llamafactory_sp.attention.kernels.interface import AttentionResult, Qkv, Softmax, accumulator_dtype
from llamafactory_sp.attention.ring import Backend


@dataclass(frozen=True)
class Ulysses:
    exchange: HeadExchange
    inner: Backend

    def forward(self, inputs: Qkv, softmax: Softmax) -> AttentionResult:
        shares = HeadShares(inputs.query.shape[1], self.exchange.size)
        mine = self._scatter(inputs, shares)  # [T/P, H, D] -> [U x T/P, H/U, D]
        if mine.query.shape[1]:
            result = self.inner.forward(mine, softmax)
        else:  # fewer heads than ranks
            result = AttentionResult(mine.value, mine.query[..., 0].to(accumulator_dtype(mine.query.dtype)))
        return AttentionResult(*(self.exchange.gather(tensor, shares, shares.heads) for tensor in result))

    def backward(self, dout: Tensor, inputs: Qkv, merged: AttentionResult, softmax: Softmax) -> Qkv:
        shares = HeadShares(inputs.query.shape[1], self.exchange.size)
        mine = self._scatter(inputs, shares)
        dout, output, lse = (self.exchange.scatter(tensor, shares) for tensor in (dout, *merged))
        grads = self.inner.backward(dout, mine, AttentionResult(output, lse), softmax) if mine.query.shape[1] else mine
        if keys := shares.kv_head_of_each_head(self.exchange.rank, inputs.key.shape[1]):
            runs = [keys.count(key) for key in range(keys[-1] + 1)]
            summed = (torch.stack([run.sum(1) for run in grad.split(runs, 1)], 1) for grad in grads[1:])
            grads = Qkv(grads.query, *summed)
        return Qkv(*(self.exchange.gather(one, shares, like.shape[1]) for one, like in zip(grads, inputs, strict=True)))

    def _scatter(self, inputs: Qkv, shares: HeadShares) -> Qkv:
        query, key, value = (self.exchange.scatter(tensor, shares) for tensor in inputs)
        if keys := shares.kv_head_of_each_head(self.exchange.rank, inputs.key.shape[1]):
            key, value = pick_heads(key, keys), pick_heads(value, keys)
        return Qkv(query, key, value)
