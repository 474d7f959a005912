"""Ring attention: queries stay where they are, while keys and values visit every rank of the group."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import chain
from typing import Protocol

import torch
from torch import Tensor

from llamafactory_sp.attention.block_batch import BlockBatch
from llamafactory_sp.attention.kernels.interface import Attended, Qkv, Scoring, accumulator_dtype
from llamafactory_sp.attention.merge import Merge, plain_merge
from llamafactory_sp.attention.schedule import Call, Schedule
from llamafactory_sp.attention.transport import Arrival, Transport, circulate

# Rounding a sum to 16 bits this often adds little to the kernels' own rounding, and spares a float32 copy of it.
_MOST_NARROW_SUMS = 2

KeysAndValues = Tensor | tuple[Tensor, Tensor]


class Engine(Protocol):
    """Attention for one shard. All ranks of the group call it together."""

    def forward(self, inputs: Qkv, scoring: Scoring) -> Attended: ...

    def backward(self, grad_output: Tensor, inputs: Qkv, merged: Attended, scoring: Scoring) -> Qkv: ...


@dataclass(frozen=True)
class NativeRing:
    schedule: Schedule
    transport: Transport
    merge: Merge = plain_merge

    def forward(self, inputs: Qkv, scoring: Scoring) -> Attended:
        def attend(call: Call, keys: KeysAndValues) -> Attended:
            return call.kernel.forward(_take(inputs.query, keys, call.blocks), call.blocks, scoring)

        visitors = self._circulate(inputs)  # the first is on its way while we work on our own keys
        output, lse = self._on_diagonal(partial(attend, keys=inputs[1:]), len(inputs.query))
        steps: Iterable[tuple[list[Call], KeysAndValues]] = chain([(self.schedule.local, inputs[1:])], visitors)
        for calls, keys in steps:
            for call in calls:
                rows = call.blocks.queries
                total = Attended(rows.take(output), rows.take(lse))
                self.merge(total, attend(call, keys))
                rows.put(output, total.output)
                rows.put(lse, total.lse)
        return Attended(output.to(inputs.query.dtype), lse)

    def backward(self, grad_output: Tensor, inputs: Qkv, merged: Attended, scoring: Scoring) -> Qkv:
        """The gradient of a shard's keys and values follows them round the ring, and ends at their owner."""

        def differentiate(call: Call, keys: KeysAndValues) -> Qkv:
            rows = call.blocks.queries
            taken = rows.take(grad_output), _take(inputs.query, keys, call.blocks), Attended(*map(rows.take, merged))
            return call.kernel.backward(*taken, call.blocks, scoring)

        def key_gradients(call: Call, keys: KeysAndValues) -> tuple[BlockBatch, KeysAndValues]:
            part = differentiate(call, keys)
            call.blocks.queries.add(grads.query, part.query)
            return call.blocks, part[1:]

        visitors = self._circulate(inputs)
        grads = Qkv(*self._on_diagonal(partial(differentiate, keys=inputs[1:]), len(inputs.query)))
        _add_up(grads[1:], (key_gradients(call, inputs[1:]) for call in self.schedule.local))
        earlier_share: Arrival | None = None
        for (calls, keys), hop in zip(visitors, self.schedule.hops[1:], strict=True):
            parts = [key_gradients(call, keys) for call in calls]
            share = earlier_share() if earlier_share else torch.zeros_like(keys, dtype=grads.key.dtype)
            _add_up(share, parts)
            earlier_share = self.transport.shift(share, hop)
        if earlier_share:
            for total, arrived in zip(grads[1:], earlier_share(), strict=True):
                total[: len(arrived)].add_(arrived)
        return Qkv(*(grad.to(inputs.query.dtype) for grad in grads))

    def _on_diagonal(self, compute: Callable[[Call], Sequence[Tensor]], length: int) -> list[Tensor]:
        """The results for all rows, contiguous and in the type in which the other blocks' are added to them."""
        schedule = self.schedule
        is_wide = schedule.remote or schedule.most_sums > _MOST_NARROW_SUMS
        totals: list[Tensor] = []
        for call in schedule.diagonal:
            parts = compute(call)
            dtypes = [accumulator_dtype(part.dtype) if is_wide else part.dtype for part in parts]
            if len(schedule.diagonal) == 1:
                return [part.to(dtype).contiguous() for part, dtype in zip(parts, dtypes, strict=True)]
            totals = totals or [
                part.new_empty(length, *part.shape[1:], dtype=dtype) for part, dtype in zip(parts, dtypes, strict=True)
            ]
            for total, part in zip(totals, parts, strict=True):
                call.blocks.queries.put(total, part)
        return totals

    def _circulate(self, inputs: Qkv) -> Iterator[tuple[list[Call], Tensor]]:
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
