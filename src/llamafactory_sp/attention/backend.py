"""What the ring, Ulysses and the library's ring have in common, so that they can stand in for and wrap each other."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Protocol

import torch
from torch import Tensor

from llamafactory_sp.attention.kernels.interface import AttentionResult, Qkv, Softmax
from llamafactory_sp.sharding.blocks import consecutive


class Backend(Protocol):
    """Context-parallel attention for one shard, outside autograd. All ranks of the group call it together."""

    def forward(self, inputs: Qkv, softmax: Softmax) -> AttentionResult:
        """Return the result of the shard's queries over the keys of all ranks. Every tensor is local: [T/P, ...]."""
        ...

    def backward(self, dout: Tensor, inputs: Qkv, merged: AttentionResult, softmax: Softmax) -> Qkv:
        """Return the gradients of `inputs`. `merged` is what `forward` gave, and `dout` the gradient of its output."""
        ...


@dataclass(frozen=True)
class SideBySide:
    """Gives each of some consecutive runs of a shard's tokens to a backend of its own, one after the other."""

    backends: Sequence[Backend]
    lengths: Sequence[int]

    def forward(self, inputs: Qkv, softmax: Softmax) -> AttentionResult:
        results = []
        for backend, tokens in self._runs():
            results.append(backend.forward(_slice_inputs(inputs, tokens), softmax))
        outputs, lses = zip(*results, strict=True)
        return AttentionResult(torch.cat(outputs), torch.cat(lses))

    def backward(self, dout: Tensor, inputs: Qkv, merged: AttentionResult, softmax: Softmax) -> Qkv:
        grads = []
        for backend, tokens in self._runs():
            result = AttentionResult(merged.output[tokens], merged.lse[tokens])
            grads.append(backend.backward(dout[tokens], _slice_inputs(inputs, tokens), result, softmax))
        query_grads, key_grads, value_grads = zip(*grads, strict=True)
        return Qkv(torch.cat(query_grads), torch.cat(key_grads), torch.cat(value_grads))

    def _runs(self) -> Iterator[tuple[Backend, slice]]:
        for backend, tokens in zip(self.backends, consecutive(self.lengths), strict=True):
            yield backend, slice(tokens.start, tokens.stop)


def _slice_inputs(inputs: Qkv, tokens: slice) -> Qkv:
    return Qkv(inputs.query[tokens], inputs.key[tokens], inputs.value[tokens])
