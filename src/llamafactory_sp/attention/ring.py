"""Ring attention: queries stay where they are, while keys and values visit every rank of the group.

In the forward pass, a rank first attends to its own keys. At each later step it attends to the keys that have just
arrived from the rank behind it, while it already passes them on to the rank ahead. Each step gives an output over
some of the keys, and its log-sum-exp, from which merge.py forms the exact output over all of them.

    step               0     1     2     3
    rank 1 has keys    1     0     3     2

In the backward pass the keys go round once more. The queries' gradient adds up where it is. The keys' gradient follows
the keys one step behind, each rank adds its share, and one more hop takes it home.

The schedule (see schedule.py) lists this rank's *calls*, each of which runs an attention kernel once. The *diagonal*
calls take tokens against themselves. The *local* calls take other keys of this rank, such as a shared prefix. The
*remote* calls take the visiting keys. A *hop* is one transfer, and its value is how many ranks ahead it goes. That is
1, unless a sliding window lets the ring skip ranks.

Every tensor here is this rank's shard of T tokens on P ranks. Queries are [T/P, H, D] and keys [T/P, K, D], for H query
heads and K key-value heads of size D. Only the first `ring_length` keys travel: the rest belong to unsplit samples.

Large results are passed straight to a total, because a variable would keep their memory alive for longer.
"""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch import Tensor

from llamafactory_sp.attention.block_batch import Varlen
from llamafactory_sp.attention.calls import Call, join_results
from llamafactory_sp.attention.kernels.interface import AttentionResult, Qkv, Softmax, accumulator_dtype
from llamafactory_sp.attention.merge import Merge, Tensors, plain_merge
from llamafactory_sp.attention.relay import Relay, RingBuffers
from llamafactory_sp.attention.running_total import MAX_ROUNDINGS, RunningTotal
from llamafactory_sp.attention.schedule import Schedule
from llamafactory_sp.attention.transport import Transport


class _KvGradients(NamedTuple):
    """What one call adds to the gradients of some keys and their values."""

    tokens: Varlen
    """Where those keys lie in their shard."""
    grads: Tensors


@dataclass(frozen=True)
class NativeRing:
    """The attention `Backend` that runs the ring itself, rather than through the ring-flash-attn library.

    If no sample is split, it has no remote steps and sends nothing.
    """

    schedule: Schedule
    transport: Transport
    merge: Merge = plain_merge
    buffers: RingBuffers = field(default_factory=RingBuffers)

    def forward(self, inputs: Qkv, softmax: Softmax) -> AttentionResult:
        """Return the output and the log-sum-exp of this rank's queries, over the keys of all ranks."""
        schedule = self.schedule
        remote_shards = self._circulate_keys(inputs)  # the first is on its way while we work on our own keys

        # The diagonal gives every query a first result. All other calls merge into it.
        total = RunningTotal(
            join_results(schedule.diagonal, lambda call: call.forward(inputs, softmax), len(inputs.query)),
            self.merge.add_results,
        )
        for call in schedule.local:
            total.add(call.blocks.queries, call.forward(inputs, softmax))

        for calls, shard in zip(schedule.remote, remote_shards, strict=True):
            for call in calls:
                total.add(call.blocks.queries, call.forward(shard, softmax))

        output, lse = total.finish()
        return AttentionResult(output.to(inputs.query.dtype), lse)

    def backward(self, dout: Tensor, inputs: Qkv, merged: AttentionResult, softmax: Softmax) -> Qkv:
        """Return the gradients of `inputs`. `merged` is what `forward` returned, and `dout` its output's gradient."""
        schedule = self.schedule
        remote_shards = self._circulate_keys(inputs)

        # The diagonal gives every query, key and value a first gradient.
        own_kv_grads = join_results(
            schedule.diagonal, lambda call: call.backward(dout, inputs, merged, softmax), len(dout)
        )
        # The list begins with the queries' gradient. Popping that leaves those of the keys and values.
        query_total = RunningTotal([own_kv_grads.pop(0)], self.merge.add_gradients)

        def run_backward(call: Call, shard: Qkv) -> _KvGradients:
            """Add the gradient of the call's queries to their total, and return those of its keys and values."""
            grads = call.backward(dout, shard, merged, softmax)
            query_total.add(call.blocks.queries, [grads.query])
            return _KvGradients(call.blocks.keys, (grads.key, grads.value))

        # Each addition in 16 bits rounds the sum. If one key gets many, add in float32.
        if schedule.max_key_additions > MAX_ROUNDINGS:
            own_kv_grads = [grad.to(accumulator_dtype(grad.dtype)) for grad in own_kv_grads]
        for call in schedule.local:
            _add_and_release(own_kv_grads, [run_backward(call, inputs)])

        if schedule.remote:
            # This relay carries the gradient of the visiting keys, summed over the ranks that they have been to.
            grad_relay = self._relay("gradients", inputs, accumulator_dtype(inputs.key.dtype))
            for buffer in grad_relay.receive():  # nothing has been sent yet, so this only returns the buffers
                buffer.zero_()
            # The gradient starts at the first rank that its keys visit, so it leaves out their first hop.
            for calls, shard, next_hop in zip(schedule.remote, remote_shards, schedule.hops[1:], strict=True):
                # The kernels run before the earlier ranks' sum is awaited, so they hide its transfer.
                parts = [run_backward(call, shard) for call in calls]
                _add_and_release(grad_relay.receive(), parts)
                grad_relay.send(next_hop)

        (grad_query,) = query_total.finish()  # while the last hop is under way
        if schedule.remote:
            # The last hop brings what all other ranks have added to the gradients of our own keys and values.
            for own_grad, others_grad in zip(own_kv_grads, grad_relay.receive(), strict=True):
                own_grad[: schedule.ring_length].add_(others_grad)

        grad_key, grad_value = own_kv_grads
        dtype = inputs.query.dtype
        return Qkv(grad_query.to(dtype), grad_key.to(dtype), grad_value.to(dtype))

    def _circulate_keys(self, inputs: Qkv) -> Iterator[Qkv]:
        """Return an iterator that gives, for each remote step, our queries with another rank's keys and values.

        The first transfer starts with this call. In a generator function it would wait for the first `next`.
        """
        hops = self.schedule.hops[:-1]  # the keys need not come home
        if not hops:
            return iter(())
        relay = self._relay("keys", inputs, inputs.key.dtype)
        key_buffer, value_buffer = relay.receive()  # nothing has been sent yet, so this only returns the buffers
        key_buffer.copy_(inputs.key[: self.schedule.ring_length])
        value_buffer.copy_(inputs.value[: self.schedule.ring_length])
        relay.send(hops[0])

        def arrivals() -> Iterator[Qkv]:
            for next_hop in hops[1:]:
                key, value = relay.receive()
                relay.send(next_hop)  # so the next transfer runs while the caller computes on these
                yield Qkv(inputs.query, key, value)
            key, value = relay.receive()
            yield Qkv(inputs.query, key, value)

        return arrivals()

    def _relay(self, purpose: str, inputs: Qkv, dtype: torch.dtype) -> Relay:
        """Return a relay with room for the keys and values that travel, in `dtype`."""
        key = inputs.key[: self.schedule.ring_length]
        value = inputs.value[: self.schedule.ring_length]
        buffers = self.buffers.pair(purpose, key.numel() + value.numel(), dtype, key.device)
        return Relay(self.transport, buffers, key.shape)


def _add_and_release(totals: Tensors, parts: list[_KvGradients]) -> None:
    """Add the parts to the totals and empty the list, so that none of them lives through the next ring step."""
    while parts:
        tokens, grads = parts.pop(0)
        for total, grad in zip(totals, grads, strict=True):
            tokens.add(total, grad)
