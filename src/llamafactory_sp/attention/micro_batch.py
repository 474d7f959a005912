"""Differentiable attention for one micro-batch, with results kept across activation checkpointing."""

from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor

from llamafactory_sp.attention.exchange import HeadExchange
from llamafactory_sp.attention.kernels.cpu import CpuFlashKernel
from llamafactory_sp.attention.kernels.interface import (
    AttentionResult,
    HeadShape,
    HeadSpec,
    Kernel,
    Qkv,
    Softmax,
    matmul_dtype,
)
from llamafactory_sp.attention.kernels.selection import PLAIN
from llamafactory_sp.attention.library_ring import LibraryRing
from llamafactory_sp.attention.merge import Merge, plain_merge
from llamafactory_sp.attention.recurrent.shard import RecurrentKernels, ShardRecurrence
from llamafactory_sp.attention.relay import RingBuffers
from llamafactory_sp.attention.ring import Backend, NativeRing, SplitAndWhole
from llamafactory_sp.attention.schedule import Schedule
from llamafactory_sp.attention.transport import DistributedTransport, all_to_all
from llamafactory_sp.attention.ulysses import Ulysses
from llamafactory_sp.devices.offload import Handle
from llamafactory_sp.distributed.mesh import CpGroup
from llamafactory_sp.sharding.mask import CAUSAL, Mask
from llamafactory_sp.sharding.plan import ShardingPlan


@dataclass(frozen=True, kw_only=True)
class AttentionSettings:
    kernels: tuple[Kernel, ...] = (CpuFlashKernel(),)
    """For a layer whose heads the config did not foretell."""
    kernels_by_shape: Mapping[HeadShape, tuple[Kernel, ...]] = field(default_factory=dict)
    """Those that passed the self-check with each shape of heads."""
    tower_kernel: Kernel | None = None
    """For a vision tower that takes our attention."""
    merge: Merge = plain_merge
    uses_library_ring: bool = False
    recurrent: RecurrentKernels = field(default_factory=RecurrentKernels)

    def kernels_for(self, heads: HeadSpec) -> list[Kernel]:
        """Return the kernels for a layer, from the fastest to one that takes every block."""
        chosen = self.kernels_by_shape.get(heads.shape, self.kernels)
        kernels = [kernel for kernel in chosen if kernel.fits(heads)]
        if not kernels or not kernels[-1].is_varlen:
            kernels.append(PLAIN)
        return kernels

    def tower_kernel_for(self, heads: HeadSpec) -> Kernel:
        """Return the one kernel that takes all of a tower's images."""
        if self.tower_kernel and self.tower_kernel.fits(heads):
            return self.tower_kernel
        return self.kernels_for(heads)[-1]


class MicroBatchAttention:
    """Travels with the batch to every layer. A plain class, because FSDP2 copies dataclasses and casts their floats."""

    def __init__(self, plan: ShardingPlan, group: CpGroup, settings: AttentionSettings) -> None:
        self.plan, self.group, self.settings = plan, group, settings
        self.stash: Callable[[Tensor], Handle] | None = None
        """While set, it holds each result until the layer's recomputation, which then repeats no kernel and no ring."""
        self.result_bytes = 0
        self.callers: set[Hashable] = set()
        self._backends: dict[Hashable, Backend] = {}
        self._ring_buffers = RingBuffers()
        self._recurrence: ShardRecurrence | None = None
        self._kept: dict[Hashable, list[Handle] | None] = {}
        self._recomputing = False

    def __call__(
        self, layer: Hashable, inputs: Qkv, softmax: Softmax, mask: Mask = CAUSAL, sinks: Tensor | None = None
    ) -> Tensor:
        """Attention within each sample, for this rank's tokens: [T/P, H, D] and [T/P, K, D] -> [T/P, H, D]."""
        self.callers.add(layer)
        inputs = in_compute_type(inputs)
        device = inputs.query.device
        heads = HeadSpec.of(inputs.head_shape, device, inputs.query.dtype, has_softcap=bool(softmax.softcap))
        backend = self._backend(heads, self.plan.simplest(mask))
        result = self._recall(layer)
        if result is None:
            with torch.no_grad(), torch.autocast(device.type, enabled=False):
                result = backend.forward(inputs, softmax)
                result = result if sinks is None else _with_sinks(result, sinks)
            if any(tensor.requires_grad for tensor in inputs):
                self._keep(layer, result)
        return AttachBackward.apply(*inputs, sinks, result, backend, softmax)

    def finish_forward(self) -> None:
        """Calls from here on are recomputation."""
        self._recomputing, self.stash = True, None

    def recurrence(self, device: torch.device) -> ShardRecurrence:
        """For layers that mix tokens through a state or a convolution."""
        if self._recurrence is None:
            exchange = partial(all_to_all, group=self.group.process_group)
            self._recurrence = ShardRecurrence(self.plan, self.group.rank, exchange, self.settings.recurrent, device)
        return self._recurrence

    def _keep(self, layer: Hashable, result: AttentionResult) -> None:
        self.result_bytes += sum(tensor.nbytes for tensor in result)
        if self.stash:
            # A layer that attends twice could not tell its results apart, so it computes them again.
            self._kept[layer] = None if layer in self._kept else list(map(self.stash, result))

    def _recall(self, layer: Hashable) -> AttentionResult | None:
        if not self._recomputing or not (handles := self._kept.pop(layer, None)):
            return None
        return AttentionResult(*(handle() for handle in handles))

    def _backend(self, heads: HeadSpec, mask: Mask) -> Backend:
        if (heads, mask) not in self._backends:
            self._backends[heads, mask] = _build_backend(
                self.plan, self.group, self.settings, heads, mask, self._ring_buffers
            )
        return self._backends[heads, mask]


def in_compute_type(inputs: Qkv) -> Qkv:
    """Under autocast the rotary embedding leaves queries and keys in float32, which no fast GPU kernel takes."""
    dtype = matmul_dtype(inputs.query.device, inputs.value.dtype)
    return Qkv(*(tensor.to(dtype).contiguous() for tensor in inputs))


def _build_backend(
    plan: ShardingPlan, group: CpGroup, settings: AttentionSettings, heads: HeadSpec, mask: Mask, buffers: RingBuffers
) -> Backend:
    kernels = settings.kernels_for(heads)

    def native(plan: ShardingPlan, rank: int) -> Backend:
        schedule = Schedule(plan, rank, heads, kernels, mask)
        return NativeRing(schedule, DistributedTransport(group.ring_group), settings.merge, buffers)

    pooled = group.ulysses_size
    is_plain = mask == CAUSAL and not heads.has_softcap and not plan.has_split_trees
    suits_library = heads.head_dim == heads.value_dim and any(kernel.serves_library_ring for kernel in kernels)
    use_library = settings.uses_library_ring and is_plain and suits_library
    if not plan.ring_length or (pooled == 1 and not use_library):
        return native(plan, group.rank)
    ring = plan.joined(pooled)
    is_ours = not use_library or ring.size == 1
    split = native(ring, group.rank // pooled) if is_ours else LibraryRing(ring, group.ring_group, heads.device)
    if pooled > 1:
        split = Ulysses(HeadExchange(plan, pooled, group.ulysses_group, heads.device), split)
    whole = plan.alone(group.rank)
    return SplitAndWhole(split, native(whole, 0), plan.ring_length) if whole.lengths else split


def _with_sinks(result: AttentionResult, sinks: Tensor) -> AttentionResult:
    """A sink is one more key for every token, with a learned score and a value of zero."""
    lse = torch.logaddexp(result.lse, sinks.to(result.lse.dtype))
    return AttentionResult(result.output.mul_((result.lse - lse).exp()[..., None]), lse)


class AttachBackward(torch.autograd.Function):
    """Connects a result, fresh or kept, to its inputs."""

    @staticmethod
    def forward(
        ctx: Any,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        sinks: Tensor | None,
        result: AttentionResult,
        backend: Backend,
        softmax: Softmax,
    ) -> Tensor:
        # An alias takes on the graph, so that the kept tensor does not hold the graph alive.
        output = result.output.detach()
        ctx.save_for_backward(query, key, value, output, result.lse, None if sinks is None else sinks.clone())
        ctx.backend, ctx.softmax = backend, softmax
        return output

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, dout: Tensor) -> tuple[Tensor | None, ...]:
        query, key, value, output, lse, sinks = ctx.saved_tensors
        with torch.autocast(query.device.type, enabled=False):
            inputs, merged = Qkv(query, key, value), AttentionResult(output, lse)
            grads = ctx.backend.backward(dout.contiguous(), inputs, merged, ctx.softmax)
            grad_sinks = None
            if sinks is not None:
                grad_sinks = -((sinks - lse).exp() * (dout * output).sum(-1, dtype=lse.dtype)).sum(0)
        return *grads, grad_sinks, None, None, None
