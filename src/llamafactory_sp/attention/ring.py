"""Ring attention: queries stay where they are, while keys and values visit every rank of the group."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import chain
from typing import Protocol

import torch
from torch import Tensor

from llamafactory_sp.attention.kernels.interface import Attended, Kernel, Qkv, Scoring, accumulator_dtype
from llamafactory_sp.attention.merge import merge
from llamafactory_sp.attention.schedule import BlockBatch, Schedule
from llamafactory_sp.attention.transport import Arrival, Transport, circulate

KeysAndValues = Tensor | tuple[Tensor, Tensor]


class Engine(Protocol):
    """Attention for one shard. All ranks of the group call it together."""

    def forward(self, inputs: Qkv, scoring: Scoring) -> Attended: ...

    def backward(self, grad_output: Tensor, inputs: Qkv, merged: Attended, scoring: Scoring) -> Qkv: ...


@dataclass(frozen=True)
class NativeRing:
    schedule: Schedule
    transport: Transport
    kernel: Kernel

    def forward(self, inputs: Qkv, scoring: Scoring) -> Attended:
        visitors = self._circulate(inputs)  # the first is on its way while we work on our own keys
        diagonal, *others = self.schedule.local
        output, lse = self.kernel.forward(inputs, diagonal, scoring)
        if others or self.schedule.remote:
            output = output.to(accumulator_dtype(output.dtype))
        steps: Iterable[tuple[list[BlockBatch], KeysAndValues]] = chain([(others, inputs[1:])], visitors)
        for batches, keys in steps:
            for blocks in batches:
                rows = blocks.queries
                part = self.kernel.forward(_take(inputs.query, keys, blocks), blocks, scoring)
                merged = merge(Attended(rows.take(output), rows.take(lse)), part)
                rows.put(output, merged.output)
                rows.put(lse, merged.lse)
        return Attended(output.to(inputs.query.dtype), lse)

    def backward(self, grad_output: Tensor, inputs: Qkv, merged: Attended, scoring: Scoring) -> Qkv:
        """The gradient of a shard's keys and values follows them round the ring, and ends at their owner."""
        dtype = inputs.query.dtype
        visitors = self._circulate(inputs)
        diagonal, *others = self.schedule.local
        grads = self.kernel.backward(grad_output, inputs, merged, diagonal, scoring)
        if others or self.schedule.remote:
            grads = Qkv(*(grad.to(accumulator_dtype(dtype)) for grad in grads))

        def key_gradients(blocks: BlockBatch, keys: KeysAndValues) -> tuple[BlockBatch, KeysAndValues]:
            rows = blocks.queries
            taken = rows.take(grad_output), _take(inputs.query, keys, blocks), Attended(*map(rows.take, merged))
            part = self.kernel.backward(*taken, blocks, scoring)
            rows.add(grads.query, part.query)
            return blocks, part[1:]

        _add_up(grads[1:], (key_gradients(blocks, inputs[1:]) for blocks in others))
        earlier_share: Arrival | None = None
        for (batches, keys), hop in zip(visitors, self.schedule.hops[1:], strict=True):
            parts = [key_gradients(blocks, keys) for blocks in batches]
            share = earlier_share() if earlier_share else torch.zeros_like(keys, dtype=grads.key.dtype)
            _add_up(share, parts)
            earlier_share = self.transport.shift(share, hop)
        if earlier_share:
            for total, arrived in zip(grads[1:], earlier_share(), strict=True):
                total[: len(arrived)].add_(arrived)
        return Qkv(*(grad.to(dtype) for grad in grads))

    def _circulate(self, inputs: Qkv) -> Iterator[tuple[list[BlockBatch], Tensor]]:
        length = self.schedule.ring_length
        keys = torch.stack([inputs.key[:length], inputs.value[:length]]).contiguous()  # [2, ring_length, K, D]
        return zip(self.schedule.remote, circulate(self.transport, keys, self.schedule.hops[:-1]), strict=True)


@dataclass(frozen=True)
class SplitAndWhole:
    """One engine for the split samples' rows, and another for the whole samples that follow them."""

    split: Engine
    whole: Engine
    ring_length: int

    def forward(self, inputs: Qkv, scoring: Scoring) -> Attended:
        parts = [engine.forward(Qkv(*(tensor[rows] for tensor in inputs)), scoring) for engine, rows in self._parts()]
        return Attended(*map(torch.cat, zip(*parts, strict=True)))

    def backward(self, grad_output: Tensor, inputs: Qkv, merged: Attended, scoring: Scoring) -> Qkv:
        parts = []
        for engine, rows in self._parts():
            taken = Qkv(*(tensor[rows] for tensor in inputs)), Attended(*(tensor[rows] for tensor in merged))
            parts.append(engine.backward(grad_output[rows], *taken, scoring))
        return Qkv(*map(torch.cat, zip(*parts, strict=True)))

    def _parts(self) -> list[tuple[Engine, slice]]:
        return [(self.split, slice(self.ring_length)), (self.whole, slice(self.ring_length, None))]


def _take(query: Tensor, keys: KeysAndValues, blocks: BlockBatch) -> Qkv:
    return Qkv(blocks.queries.take(query), *map(blocks.keys.take, keys))


def _add_up(totals: KeysAndValues, parts: Iterable[tuple[BlockBatch, KeysAndValues]]) -> None:
    for blocks, part in parts:
        blocks.keys.add(totals[0], part[0])
        blocks.keys.add(totals[1], part[1])
