"""Ring attention: queries stay where they are, while keys and values visit every rank of the group."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Protocol

import torch
from torch import Tensor

from llamafactory_sp.attention.kernels.interface import Attended, Kernel, Qkv, accumulator_dtype
from llamafactory_sp.attention.merge import merge
from llamafactory_sp.attention.schedule import BlockBatch, Schedule
from llamafactory_sp.attention.transport import Arrival, Transport, circulate


class Engine(Protocol):
    """Attention for one shard. All ranks of the group call it together."""

    def forward(self, inputs: Qkv, scale: float) -> Attended: ...

    def backward(self, grad_output: Tensor, inputs: Qkv, merged: Attended, scale: float) -> Qkv: ...


@dataclass(frozen=True)
class NativeRing:
    schedule: Schedule
    transport: Transport
    kernel: Kernel

    def forward(self, inputs: Qkv, scale: float) -> Attended:
        visitors = self._circulate(inputs)  # the first is on its way while we work on our own keys
        output, lse = self.kernel.forward(inputs, self.schedule.local, scale)
        if self.schedule.remote:
            output = output.to(accumulator_dtype(output.dtype))
        for blocks, key_value in visitors:
            rows = blocks.queries
            part = self.kernel.forward(_take(inputs.query, key_value, blocks), blocks, scale)
            merged = merge(Attended(rows.take(output), rows.take(lse)), part)
            rows.put(output, merged.output)
            rows.put(lse, merged.lse)
        return Attended(output.to(inputs.query.dtype), lse)

    def backward(self, grad_output: Tensor, inputs: Qkv, merged: Attended, scale: float) -> Qkv:
        """The gradient of a shard's keys and values follows them round the ring, and ends at their owner."""
        dtype = inputs.query.dtype
        visitors = self._circulate(inputs)
        grads = self.kernel.backward(grad_output, inputs, merged, self.schedule.local, scale)
        if self.schedule.remote:
            grads = Qkv(*(grad.to(accumulator_dtype(dtype)) for grad in grads))

        earlier_share: Arrival | None = None
        for blocks, key_value in visitors:
            rows = blocks.queries
            part = self.kernel.backward(
                rows.take(grad_output),
                _take(inputs.query, key_value, blocks),
                Attended(*map(rows.take, merged)),
                blocks,
                scale,
            )
            rows.add(grads.query, part.query)
            grad_key_value = earlier_share() if earlier_share else torch.zeros_like(key_value, dtype=grads.key.dtype)
            blocks.keys.add(grad_key_value[0], part.key)
            blocks.keys.add(grad_key_value[1], part.value)
            earlier_share = self.transport.shift(grad_key_value)
        if earlier_share:
            grad_key, grad_value = earlier_share()
            grads.key[: len(grad_key)].add_(grad_key)
            grads.value[: len(grad_value)].add_(grad_value)
        return Qkv(*(grad.to(dtype) for grad in grads))

    def _circulate(self, inputs: Qkv) -> Iterator[tuple[BlockBatch, Tensor]]:
        length, steps = self.schedule.ring_length, self.schedule.remote
        key_value = torch.stack([inputs.key[:length], inputs.value[:length]])  # [2, ring_length, K, D]
        return zip(steps, circulate(self.transport, key_value.contiguous(), len(steps)), strict=True)


def _take(query: Tensor, key_value: Tensor, blocks: BlockBatch) -> Qkv:
    return Qkv(blocks.queries.take(query), blocks.keys.take(key_value[0]), blocks.keys.take(key_value[1]))
