"""Ring attention: queries stay where they are, while keys and values visit every rank of the group."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import partial
from typing import Protocol

import torch
from torch import Tensor

from llamafactory_sp.attention.block_batch import BlockBatch
from llamafactory_sp.attention.kernels.interface import AttentionResult, Qkv, Softmax, accumulator_dtype
from llamafactory_sp.attention.merge import Merge, Tensors, plain_merge
from llamafactory_sp.attention.relay import Relay, RingBuffers
from llamafactory_sp.attention.running_total import MOST_ROUNDINGS, RunningTotal
from llamafactory_sp.attention.schedule import Call, Schedule
from llamafactory_sp.attention.transport import Transport

KeysAndValues = tuple[Tensor, Tensor]


class Backend(Protocol):
    """Context-parallel attention for one shard. All ranks of the group call it together."""

    def forward(self, inputs: Qkv, softmax: Softmax) -> AttentionResult: ...

    def backward(self, dout: Tensor, inputs: Qkv, merged: AttentionResult, softmax: Softmax) -> Qkv: ...


@dataclass(frozen=True)
class NativeRing:
    schedule: Schedule
    transport: Transport
    merge: Merge = plain_merge
    buffers: RingBuffers = field(default_factory=RingBuffers)

    def forward(self, inputs: Qkv, softmax: Softmax) -> AttentionResult:
        def attend(call: Call, keys: KeysAndValues) -> AttentionResult:
            return call.kernel.forward(_take(inputs.query, keys, call.blocks), call.blocks, softmax)

        own_keys = (inputs.key, inputs.value)
        visitors = self._circulate(inputs)  # the first is on its way while we work on our own keys
        total = RunningTotal(self._on_diagonal(partial(attend, keys=own_keys), inputs), self.merge.add_results)
        for call in self.schedule.local:
            total.add(call.blocks.queries, attend(call, own_keys))
        for calls, keys in zip(self.schedule.remote, visitors, strict=True):
            for call in calls:
                total.add(call.blocks.queries, attend(call, keys))
        output, lse = total.finish()
        return AttentionResult(output.to(inputs.query.dtype), lse)

    def backward(self, dout: Tensor, inputs: Qkv, merged: AttentionResult, softmax: Softmax) -> Qkv:
        """The gradient of a shard's keys and values follows them round the ring, and ends at their owner."""

        def differentiate(call: Call, keys: KeysAndValues) -> Qkv:
            take = call.blocks.queries.take
            taken_inputs = _take(inputs.query, keys, call.blocks)
            taken_result = AttentionResult(take(merged.output), take(merged.lse))
            return call.kernel.backward(take(dout), taken_inputs, taken_result, call.blocks, softmax)

        def key_gradients(call: Call, keys: KeysAndValues) -> KeysAndValues:
            """Return the call's gradients of keys and values, after adding that of its queries to their total."""
            grads = differentiate(call, keys)
            query_total.add(call.blocks.queries, [grads.query])
            return grads.key, grads.value

        own_keys = (inputs.key, inputs.value)
        visitors = self._circulate(inputs)
        diagonal = self._on_diagonal(partial(differentiate, keys=own_keys), inputs)
        query_total = RunningTotal(diagonal[:1], self.merge.add_gradients)
        own_key_grads = diagonal[1:]
        del diagonal  # so that a total which is upcast frees its 16-bit form
        if self.schedule.most_key_sums > MOST_ROUNDINGS:
            own_key_grads = [grad.to(accumulator_dtype(grad.dtype)) for grad in own_key_grads]
        for call in self.schedule.local:
            _add_and_release(own_key_grads, [(call.blocks, key_gradients(call, own_keys))])

        if self.schedule.remote:
            relay = self._relay("gradients", inputs, accumulator_dtype(inputs.key.dtype))
            for grad in relay.receive():
                grad.zero_()
            for calls, keys, hop in zip(self.schedule.remote, visitors, self.schedule.hops[1:], strict=True):
                # The kernels run before the earlier ranks' sum is awaited, so they hide its transfer.
                parts = [(call.blocks, key_gradients(call, keys)) for call in calls]
                _add_and_release(relay.receive(), parts)
                relay.send(hop)
        (grad_query,) = query_total.finish()
        if self.schedule.remote:
            for grad, arrived in zip(own_key_grads, relay.receive(), strict=True):
                grad[: len(arrived)].add_(arrived)
        return Qkv(*(grad.to(inputs.query.dtype) for grad in (grad_query, *own_key_grads)))

    def _on_diagonal(self, compute: Callable[[Call], Tensors], inputs: Qkv) -> list[Tensor]:
        """Return what the blocks of tokens against themselves give, contiguous and for the whole shard."""
        if len(self.schedule.diagonal) == 1:
            return [part.contiguous() for part in compute(self.schedule.diagonal[0])]
        totals: list[Tensor] = []
        for call in self.schedule.diagonal:
            parts = compute(call)
            totals = totals or [part.new_empty(len(inputs.query), *part.shape[1:]) for part in parts]
            for total, part in zip(totals, parts, strict=True):
                call.blocks.queries.put(total, part)
        return totals

    def _circulate(self, inputs: Qkv) -> Iterator[KeysAndValues]:
        """Return the keys and values of earlier ranks, one pair for each remote step.

        The first transfer starts with this call, and each later one before its predecessor is handed out.
        """
        hops = self.schedule.hops[:-1]
        if not hops:
            return iter(())
        relay = self._relay("keys", inputs, inputs.key.dtype)
        for buffer, own in zip(relay.receive(), (inputs.key, inputs.value), strict=True):
            buffer.copy_(own[: len(buffer)])
        relay.send(hops[0])

        def visitors() -> Iterator[KeysAndValues]:
            for hop in hops[1:]:
                visitor = relay.receive()
                relay.send(hop)
                yield visitor
            yield relay.receive()

        return visitors()

    def _relay(self, purpose: str, inputs: Qkv, dtype: torch.dtype) -> Relay:
        key = inputs.key[: self.schedule.ring_length]
        value = inputs.value[: self.schedule.ring_length]
        buffers = self.buffers.pair(purpose, key.numel() + value.numel(), dtype, key.device)
        return Relay(self.transport, buffers, key.shape)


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


def _add_and_release(totals: Tensors, parts: list[tuple[BlockBatch, KeysAndValues]]) -> None:
    """Add the parts to the totals and empty the list, so that none of them lives through the next ring step."""
    while parts:
        blocks, part = parts.pop(0)
        for total, grad in zip(totals, part, strict=True):
            blocks.keys.add(total, grad)
