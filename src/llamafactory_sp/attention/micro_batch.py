"""Differentiable attention for one micro-batch. This is what a model's attention layers call.

A backend computes the result outside autograd, and `AttachBackward` then connects it to the inputs. Because those are
two steps, activation checkpointing can keep a result from the forward pass and attach it again in the recomputation,
which then repeats neither the kernels nor the ring.
"""

from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor

from llamafactory_sp.attention.backend import Backend, SideBySide
from llamafactory_sp.attention.exchange import HeadExchange
from llamafactory_sp.attention.indexed.shard import IndexedKernels, ShardIndexing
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
from llamafactory_sp.attention.recurrent.parts import Recurrence
from llamafactory_sp.attention.recurrent.shard import RecurrentKernels, ShardRecurrence
from llamafactory_sp.attention.relay import RingBuffers
from llamafactory_sp.attention.ring import NativeRing
from llamafactory_sp.attention.schedule import Schedule
from llamafactory_sp.attention.sinks import sinks_gradient, with_sinks
from llamafactory_sp.attention.transport import all_to_all
from llamafactory_sp.attention.ulysses import Ulysses
from llamafactory_sp.devices.offload import Handle
from llamafactory_sp.distributed.mesh import CpGroup
from llamafactory_sp.distributed.peers import Peers
from llamafactory_sp.sharding.key_table import KeyTable
from llamafactory_sp.sharding.mask import CAUSAL, Mask
from llamafactory_sp.sharding.nesting import GroupPlan, Part
from llamafactory_sp.sharding.plan import ShardingPlan


@dataclass(frozen=True, kw_only=True)
class AttentionSettings:
    """The kernels and the ring that a run has chosen. They are the same for all its micro-batches."""

    kernels: tuple[Kernel, ...] = (CpuFlashKernel(),)
    """The kernels for a layer whose shape of heads is not in `kernels_by_shape`."""
    kernels_by_shape: Mapping[HeadShape, tuple[Kernel, ...]] = field(default_factory=dict)
    """The kernels that passed the self-check, for each shape of heads that the model's config names."""
    tower_kernel: Kernel | None = None
    """The kernel for a vision tower that takes our attention."""
    merge: Merge = plain_merge
    uses_library_ring: bool = False
    """Whether ring-flash-attn runs the ring wherever it can."""
    recurrent: RecurrentKernels = field(default_factory=RecurrentKernels)
    indexed: IndexedKernels | None = None
    """The kernels for indexed layers, if the model has any."""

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
    """The attention of one rank for one micro-batch. It travels with the batch to every layer.

    It is a plain class, because FSDP2 copies the dataclasses among a layer's arguments and casts their floats.
    """

    def __init__(
        self, plan: GroupPlan, group: CpGroup, settings: AttentionSettings, ranks: range | None = None
    ) -> None:
        """`ranks` are the job's ranks that the plan covers, unless those are the fixed `group`."""
        self.plan = plan
        self.peers = group.peers(ranks or group.ranks)
        """The ranks that share this micro-batch."""
        self.settings = settings
        self._group = group
        self._parts = plan.parts_of(self.peers.rank)
        self._part_lengths = [part.shard_length(self.peers.rank) for part in self._parts]
        self.stash: Callable[[Tensor], Handle] | None = None
        """While this is set, what a layer's recomputation should not repeat is handed to it."""
        self.keeps_results = True
        """Whether that includes attention's results. An indexer's picks are always kept."""
        self.kept_bytes = 0
        """The size of all so far that would be handed to a stash."""
        self.callers: set[Hashable] = set()
        """The layers that have called, which shows whether any has bypassed us."""
        self._backends: dict[Hashable, Backend] = {}
        self._ring_buffers = RingBuffers()
        self._recurrence: Recurrence | None = None
        self._indexing: ShardIndexing | None = None
        self._kept: dict[Hashable, list[Handle] | None] = {}
        self._is_recomputing = False

    def __call__(
        self, layer: Hashable, inputs: Qkv, softmax: Softmax, mask: Mask = CAUSAL, sinks: Tensor | None = None
    ) -> Tensor:
        """Attend within each sample, for this rank's tokens: [T/P, H, D] and [T/P, K, D] -> [T/P, H, D].

        `layer` identifies the caller. `sinks` [H] holds the learned scores of attention sinks, if it has any.
        """
        self.callers.add(layer)
        inputs = in_compute_type(inputs)
        device = inputs.query.device
        heads = HeadSpec.of(inputs.head_shape, device, inputs.query.dtype, has_softcap=bool(softmax.softcap))
        backend = self._backend(heads, mask)

        kept = self._take_kept(layer)
        if kept:
            result = AttentionResult(*kept)
        else:
            with torch.no_grad(), torch.autocast(device.type, enabled=False):
                result = backend.forward(inputs, softmax)
                if sinks is not None:
                    result = with_sinks(result, sinks)
            if self.keeps_results and any(tensor.requires_grad for tensor in inputs):
                self._keep(layer, result)
        return AttachBackward.apply(*inputs, sinks, result, backend, softmax)

    def finish_forward(self) -> None:
        """Mark the end of the forward pass. Every later call is a recomputation."""
        self._is_recomputing = True
        self.stash = None

    def recurrence(self, device: torch.device) -> Recurrence:
        """Return what takes the place of attention in layers that mix tokens through a state or a convolution."""
        if self._recurrence is None:
            by_part = []
            for part in self._parts:
                peers = self._peers_of(part)
                exchange = partial(all_to_all, peers=peers)
                by_part.append(ShardRecurrence(part.plan, peers.rank, exchange, self.settings.recurrent, device))
            self._recurrence = Recurrence(by_part, self._part_lengths)
        return self._recurrence

    def indexing(self, device: torch.device) -> ShardIndexing:
        """Return what takes the place of the ring in layers whose queries pick their keys."""
        if self._indexing is None:
            layout = KeyTable(self._parts, self.peers.rank)
            peers_by_part = [self._peers_of(part) for part in self._parts]
            kernels = self.settings.indexed or IndexedKernels()
            self._indexing = ShardIndexing(layout, peers_by_part, kernels, device)
        return self._indexing

    def picks(self, layer: Hashable, compute: Callable[[], Tensor], *, has_backward: bool) -> Tensor:
        """Return a layer's picks, and in its recomputation the same ones.

        Finding them is the one part of such a layer that is quadratic, and a near tie could fall the other way.
        """
        kept = self._take_kept(layer)
        if kept:
            return kept[0]
        picks = compute()
        if has_backward:
            self._keep(layer, [picks])
        return picks

    def _keep(self, layer: Hashable, tensors: Sequence[Tensor]) -> None:
        self.kept_bytes += sum(tensor.nbytes for tensor in tensors)
        if not self.stash:
            return
        if layer in self._kept:
            # A layer that attends twice could not tell its results apart, so it computes them again.
            self._kept[layer] = None
        else:
            self._kept[layer] = [self.stash(tensor) for tensor in tensors]

    def _take_kept(self, layer: Hashable) -> list[Tensor]:
        """Return what the layer's forward pass kept, which may be nothing."""
        if not self._is_recomputing:
            return []
        return [fetch() for fetch in self._kept.pop(layer, None) or ()]

    def _backend(self, heads: HeadSpec, mask: Mask) -> Backend:
        """Return the backend for these heads and this mask. The first layer that has them builds it."""
        masks = tuple(part.plan.simplify_mask(mask) for part in self._parts)
        if (heads, masks) not in self._backends:
            backends = [self._part_backend(part, heads, own) for part, own in zip(self._parts, masks, strict=True)]
            is_single = len(backends) == 1
            self._backends[heads, masks] = backends[0] if is_single else SideBySide(backends, self._part_lengths)
        return self._backends[heads, masks]

    def _peers_of(self, part: Part) -> Peers:
        return self._group.peers(self.peers.ranks[part.ranks.start : part.ranks.stop])

    def _part_backend(self, part: Part, heads: HeadSpec, mask: Mask) -> Backend:
        """Put together the backend of one part, from our ring, the library's ring and Ulysses."""
        group = self._group
        plan = part.plan
        peers = self._peers_of(part)
        kernels = self.settings.kernels_for(heads)

        def native_ring(ring_plan: ShardingPlan, ring_rank: int, transport: Peers) -> Backend:
            schedule = Schedule(ring_plan, ring_rank, heads, kernels, mask)
            return NativeRing(schedule, transport, self.settings.merge, self._ring_buffers)

        # Consecutive ranks trade heads, and the ring joins those that get the same heads.
        ulysses_size = part.ulysses_size or group.ulysses_size
        ring_rank, ulysses_rank = divmod(peers.rank, ulysses_size)
        traders = group.peers(peers.ranks[ring_rank * ulysses_size : (ring_rank + 1) * ulysses_size])
        ring = group.peers(peers.ranks[ulysses_rank::ulysses_size])
        # The library takes a process group, not some of its ranks.
        may_use_library = self.settings.uses_library_ring and ring.size > 1 and ring.fill_their_process_group()
        uses_library = may_use_library and _library_can_compute(plan, heads, mask, kernels)
        if not plan.ring_length or not (ulysses_size > 1 or uses_library):
            return native_ring(plan, peers.rank, peers)

        # Ulysses and the library take only the split samples, so the whole ones get a backend of their own.
        split_plan = plan.split_part(ulysses_size)
        split: Backend
        if uses_library:
            split = LibraryRing(split_plan, ring.process_group, heads.device)
        else:
            split = native_ring(split_plan, ring_rank, ring)
        if ulysses_size > 1:
            split = Ulysses(HeadExchange(plan, traders, heads.device), split)

        whole_plan = plan.whole_part(peers.rank)
        if not whole_plan.strands:
            return split
        lengths = [plan.ring_length, whole_plan.shard_length(0)]
        return SideBySide([split, native_ring(whole_plan, 0, peers)], lengths)


def in_compute_type(inputs: Qkv) -> Qkv:
    """Return contiguous inputs, all in the dtype of the model's matrix products.

    Under autocast the rotary embedding leaves queries and keys in float32, which no fast GPU kernel takes.
    """
    dtype = matmul_dtype(inputs.query.device, inputs.value.dtype)
    return Qkv(*(tensor.to(dtype).contiguous() for tensor in inputs))


def _library_can_compute(plan: ShardingPlan, heads: HeadSpec, mask: Mask, kernels: list[Kernel]) -> bool:
    """Return whether ring-flash-attn can serve a layer. It does only plain causal attention, on its own kernel."""
    is_plain_causal = mask == CAUSAL and not heads.has_softcap and not plan.has_split_trees
    has_its_kernel = any(kernel.serves_library_ring for kernel in kernels)
    return is_plain_causal and has_its_kernel and heads.head_dim == heads.value_dim


class AttachBackward(torch.autograd.Function):
    """Connects a finished result, fresh or kept, to its inputs, so that their gradients come from the backend."""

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
        saved_sinks = None if sinks is None else sinks.clone()
        ctx.save_for_backward(query, key, value, output, result.lse, saved_sinks)
        ctx.backend = backend
        ctx.softmax = softmax
        return output

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, dout: Tensor) -> tuple[Tensor | None, ...]:
        query, key, value, output, lse, sinks = ctx.saved_tensors
        merged = AttentionResult(output, lse)
        with torch.autocast(query.device.type, enabled=False):
            grads = ctx.backend.backward(dout.contiguous(), Qkv(query, key, value), merged, ctx.softmax)
            grad_sinks = None if sinks is None else sinks_gradient(sinks, dout, merged)
        return grads.query, grads.key, grads.value, grad_sinks, None, None, None
