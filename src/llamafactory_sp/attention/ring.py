"""Ring attention: queries stay where they are, while keys and values visit every rank of the group."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import chain
from typing import Protocol

import torch
from torch import Tensor

from llamafactory_sp.attention.block_batch import BlockBatch
from llamafactory_sp.attention.kernels.interface import AttentionResult, Qkv, Softmax, accumulator_dtype
from llamafactory_sp.attention.merge import Merge, plain_merge
from llamafactory_sp.attention.schedule import Call, Schedule
from llamafactory_sp.attention.transport import Arrival, Transport, circulate

# Rounding a sum to 16 bits this often adds little to the kernels' own rounding, and spares a float32 copy of it.
_MOST_NARROW_SUMS = 2

KeysAndValues = Tensor | tuple[Tensor, Tensor]


class Backend(Protocol):
    """Context-parallel attention for one shard. All ranks of the group call it together."""

    def forward(self, inputs: Qkv, softmax: Softmax) -> AttentionResult: ...

    def backward(self, dout: Tensor, inputs: Qkv, merged: AttentionResult, softmax: Softmax) -> Qkv: ...


@dataclass(frozen=True)
class NativeRing:
    schedule: Schedule
    transport: Transport
    merge: Merge = plain_merge

    def forward(self, inputs: Qkv, softmax: Softmax) -> AttentionResult:
        def attend(call: Call, keys: KeysAndValues) -> AttentionResult:
            return call.kernel.forward(_take(inputs.query, keys, call.blocks), call.blocks, softmax)

        visitors = self._circulate(inputs)  # the first is on its way while we work on our own keys
        output, lse = self._on_diagonal(partial(attend, keys=inputs[1:]), len(inputs.query))
        steps: Iterable[tuple[list[Call], KeysAndValues]] = chain([(self.schedule.local, inputs[1:])], visitors)
        for calls, keys in steps:
            for call in calls:
                tokens = call.blocks.queries
                total = AttentionResult(tokens.take(output), tokens.take(lse))
                self.merge(total, attend(call, keys))
                tokens.put(output, total.output)
                tokens.put(lse, total.lse)
        return AttentionResult(output.to(inputs.query.dtype), lse)

    def backward(self, dout: Tensor, inputs: Qkv, merged: AttentionResult, softmax: Softmax) -> Qkv:
        """The gradient of a shard's keys and values follows them round the ring, and ends at their owner."""

        def differentiate(call: Call, keys: KeysAndValues) -> Qkv:
            tokens = call.blocks.queries
            taken = (
                tokens.take(dout),
                _take(inputs.query, keys, call.blocks),
                AttentionResult(*map(tokens.take, merged)),
            )
            return call.kernel.backward(*taken, call.blocks, softmax)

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
        """The results for all tokens, contiguous and in the type in which the other blocks' are added to them."""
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
    """One backend for the split samples' tokens, and another for the whole samples that follow them."""

    split: Backend
    whole: Backend
    ring_length: int

    def forward(self, inputs: Qkv, softmax: Softmax) -> AttentionResult:
        parts = [
            backend.forward(Qkv(*(tensor[tokens] for tensor in inputs)), softmax) for backend, tokens in self._parts()
        ]
        return AttentionResult(*map(torch.cat, zip(*parts, strict=True)))

    def backward(self, dout: Tensor, inputs: Qkv, merged: AttentionResult, softmax: Softmax) -> Qkv:
        parts = []
        for backend, tokens in self._parts():
            taken = Qkv(*(tensor[tokens] for tensor in inputs)), AttentionResult(*(tensor[tokens] for tensor in merged))
            parts.append(backend.backward(dout[tokens], *taken, softmax))
        return Qkv(*map(torch.cat, zip(*parts, strict=True)))

    def _parts(self) -> list[tuple[Backend, slice]]:
        return [(self.split, slice(self.ring_length)), (self.whole, slice(self.ring_length, None))]


def _take(query: Tensor, keys: KeysAndValues, blocks: BlockBatch) -> Qkv:
    return Qkv(blocks.queries.take(query), *map(blocks.keys.take, keys))


def _add_up(totals: KeysAndValues, parts: Iterable[tuple[BlockBatch, KeysAndValues]]) -> None:
    for blocks, part in parts:
        blocks.keys.add(totals[0], part[0])
        blocks.keys.add(totals[1], part[1])
