"""Ulysses attention: trade heads for tokens, attend, and trade back. In hybrid mode the attending is a ring."""

from dataclasses import dataclass

import torch
from torch import Tensor

from llamafactory_sp.attention.exchange import HeadExchange, HeadShares, pick_heads
from llamafactory_sp.attention.kernels.interface import Attended, Qkv, Scoring, accumulator_dtype
from llamafactory_sp.attention.ring import Engine


@dataclass(frozen=True)
class Ulysses:
    exchange: HeadExchange
    inner: Engine

    def forward(self, inputs: Qkv, scoring: Scoring) -> Attended:
        shares = HeadShares(inputs.query.shape[1], self.exchange.size)
        mine = self._scatter(inputs, shares)  # [T/P, H, D] -> [U x T/P, H/U, D]
        if mine.query.shape[1]:
            result = self.inner.forward(mine, scoring)
        else:  # fewer heads than ranks
            result = Attended(
                mine.query, mine.query.new_empty(mine.query.shape[:2], dtype=accumulator_dtype(mine.query.dtype))
            )
        return Attended(*(self.exchange.gather(tensor, shares, shares.heads) for tensor in result))

    def backward(self, grad_output: Tensor, inputs: Qkv, merged: Attended, scoring: Scoring) -> Qkv:
        shares = HeadShares(inputs.query.shape[1], self.exchange.size)
        mine = self._scatter(inputs, shares)
        grad_output, output, lse = (self.exchange.scatter(tensor, shares) for tensor in (grad_output, *merged))
        grads = self.inner.backward(grad_output, mine, Attended(output, lse), scoring) if mine.query.shape[1] else mine
        if keys := shares.key_of_each_head(self.exchange.rank, inputs.key.shape[1]):
            runs = [keys.count(key) for key in range(keys[-1] + 1)]
            grads = Qkv(
                grads.query, *(torch.stack([run.sum(1) for run in grad.split(runs, 1)], 1) for grad in grads[1:])
            )
        return Qkv(
            *(self.exchange.gather(grad, shares, like.shape[1]) for grad, like in zip(grads, inputs, strict=True))
        )

    def _scatter(self, inputs: Qkv, shares: HeadShares) -> Qkv:
        query, key, value = (self.exchange.scatter(tensor, shares) for tensor in inputs)
        if keys := shares.key_of_each_head(self.exchange.rank, inputs.key.shape[1]):
            key, value = pick_heads(key, keys), pick_heads(value, keys)
        return Qkv(query, key, value)
