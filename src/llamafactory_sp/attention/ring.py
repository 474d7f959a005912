"""Ring attention: queries stay where they are, while keys and values visit every rank of the group."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import chain
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from llamafactory_sp.attention.block_batch import Varlen
from llamafactory_sp.attention.kernels.interface import AttentionResult, Qkv, Softmax, accumulator_dtype
from llamafactory_sp.attention.merge import Merge, Tensors, plain_merge
from llamafactory_sp.attention.relay import Relay, RingBuffers
from llamafactory_sp.attention.running_total import MAX_ROUNDINGS, RunningTotal
from llamafactory_sp.attention.schedule import Call, Schedule, join_results
from llamafactory_sp.attention.transport import Transport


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
        schedule = self.schedule
        visitors = self._circulate(inputs)  # the first is on its way while we work on our own keys
        total = RunningTotal(
            join_results(schedule.diagonal, lambda call: call.forward(inputs, softmax), len(inputs.query)),
            self.merge.add_results,
        )
        for calls, shard in chain([(schedule.local, inputs)], zip(schedule.remote, visitors, strict=True)):
            for call in calls:
                total.add(call.blocks.queries, call.forward(shard, softmax))
        output, lse = total.finish()
        return AttentionResult(output.to(inputs.query.dtype), lse)

    def backward(self, dout: Tensor, inputs: Qkv, merged: AttentionResult, softmax: Softmax) -> Qkv:
        """The gradient of a shard's keys and values follows them round the ring, and ends at their owner."""

        def key_gradients(call: Call, shard: Qkv) -> _KeyGradients:
            """Return the call's gradients of keys and values, after adding that of its queries to their total."""
            grads = call.backward(dout, shard, merged, softmax)
            query_total.add(call.blocks.queries, [grads.query])
            return _KeyGradients(call.blocks.keys, (grads.key, grads.value))

        schedule = self.schedule
        visitors = self._circulate(inputs)
        own_grads = join_results(
            schedule.diagonal, lambda call: call.backward(dout, inputs, merged, softmax), len(dout)
        )
        query_total = RunningTotal([own_grads.pop(0)], self.merge.add_gradients)
        if schedule.most_key_sums > MAX_ROUNDINGS:
            own_grads = [grad.to(accumulator_dtype(grad.dtype)) for grad in own_grads]
        for call in schedule.local:
            _add_and_release(own_grads, [key_gradients(call, inputs)])

        if schedule.remote:
            relay = self._relay("gradients", inputs, accumulator_dtype(inputs.key.dtype))
            for grad in relay.receive():
                grad.zero_()
            for calls, shard, hop in zip(schedule.remote, visitors, schedule.hops[1:], strict=True):
                # The kernels run before the earlier ranks' sum is awaited, so they hide its transfer.
                parts = [key_gradients(call, shard) for call in calls]
                _add_and_release(relay.receive(), parts)
                relay.send(hop)
        (grad_query,) = query_total.finish()  # while the last hop is under way
        if schedule.remote:
            for grad, arrived in zip(own_grads, relay.receive(), strict=True):
                grad[: len(arrived)].add_(arrived)
        return Qkv(*(grad.to(inputs.query.dtype) for grad in (grad_query, *own_grads)))

    def _circulate(self, inputs: Qkv) -> Iterator[Qkv]:
        """Return our queries with the keys and values of an earlier rank, once for each remote step.

        The first transfer starts with this call, and each later one before its predecessor is handed out.
        """
        hops = self.schedule.hops[:-1]
        if not hops:
            return iter(())
        relay = self._relay("keys", inputs, inputs.key.dtype)
        for buffer, own in zip(relay.receive(), (inputs.key, inputs.value), strict=True):
            buffer.copy_(own[: len(buffer)])
        relay.send(hops[0])

        def visitors() -> Iterator[Qkv]:
            for hop in hops[1:]:
                visitor = relay.receive()
                relay.send(hop)
                yield Qkv(inputs.query, *visitor)
            yield Qkv(inputs.query, *relay.receive())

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


class _KeyGradients(NamedTuple):
    tokens: Varlen
    grads: Tensors


def _add_and_release(totals: Tensors, parts: list[_KeyGradients]) -> None:
    """Add the parts to the totals and empty the list, so that none of them lives through the next ring step."""
    while parts:
        tokens, grads = parts.pop(0)
        for total, grad in zip(totals, grads, strict=True):
            tokens.add(total, grad)
