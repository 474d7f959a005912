"""Differentiable attention for one micro-batch, with results kept across activation checkpointing."""

from collections.abc import Hashable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from llamafactory_sp.attention.kernels.interface import Attended, Qkv
from llamafactory_sp.attention.kernels.selection import select_kernel
from llamafactory_sp.attention.library_ring import LibraryRing
from llamafactory_sp.attention.ring import Engine, NativeRing
from llamafactory_sp.attention.schedule import Schedule
from llamafactory_sp.attention.transport import DistributedTransport
from llamafactory_sp.sharding.plan import Plan
from llamafactory_sp.sharding.world import Group


@dataclass(frozen=True, kw_only=True)
class AttentionSettings:
    kernel_preference: str = "auto"
    engine: str = "native"
    keep_results: bool = False
    """Hold each layer's result until its recomputation, which then repeats neither the kernels nor the ring."""


class MicroBatchAttention:
    """Travels with the batch to every layer. A plain class, because FSDP2 copies dataclasses and casts their floats."""

    def __init__(self, plan: Plan, group: Group, settings: AttentionSettings) -> None:
        self._plan, self._group, self._settings = plan, group, settings
        self._engines: dict[tuple[torch.dtype, int], Engine] = {}
        self._kept: dict[Hashable, Attended | None] = {}
        self._recomputing = False

    def __call__(self, layer: Hashable, query: Tensor, key: Tensor, value: Tensor, scale: float) -> Tensor:
        """Causal attention within each sample, for this rank's rows: [T/P, H, D] and [T/P, K, D] -> [T/P, H, D]."""
        device_type = query.device.type
        # Under autocast the rotary embedding leaves queries and keys in float32, which no fast GPU kernel takes.
        dtype = torch.get_autocast_dtype(device_type) if torch.is_autocast_enabled(device_type) else value.dtype
        inputs = Qkv(query.to(dtype), key.to(dtype), value.to(dtype))
        engine = self._engine(inputs.query)
        result = self._kept.pop(layer, None) if self._recomputing else None
        if result is None:
            with torch.no_grad(), torch.autocast(device_type, enabled=False):
                result = engine.forward(inputs, scale)
        if self._settings.keep_results and not self._recomputing and torch.is_grad_enabled():
            # A layer that attends twice could not tell its results apart, so it computes them again.
            self._kept[layer] = None if layer in self._kept else result
        return _AttachBackward.apply(*inputs, result, engine, scale)

    def finish_forward(self) -> None:
        """Calls from here on are recomputation."""
        self._recomputing = True

    def _engine(self, query: Tensor) -> Engine:
        kind = query.dtype, query.shape[-1]
        if kind not in self._engines:
            plan, group, device = self._plan, self._group, query.device
            kernel = select_kernel(self._settings.kernel_preference, device, *kind)
            if self._settings.engine == "ring-flash-attn" and plan.ring_length:
                self._engines[kind] = LibraryRing(plan, group.rank, group.process_group, kernel, device)
            else:
                transport = DistributedTransport(group.process_group)
                self._engines[kind] = NativeRing(Schedule(plan, group.rank, device), transport, kernel)
        return self._engines[kind]


class _AttachBackward(torch.autograd.Function):
    """Connects a result, fresh or kept, to its inputs."""

    @staticmethod
    def forward(
        ctx: Any, query: Tensor, key: Tensor, value: Tensor, result: Attended, engine: Engine, scale: float
    ) -> Tensor:
        # An alias takes on the graph, so that the kept tensor does not hold the graph alive.
        output = result.output.detach()
        ctx.save_for_backward(query, key, value, output, result.lse)
        ctx.engine, ctx.scale = engine, scale
        return output

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor | None, ...]:
        query, key, value, output, lse = ctx.saved_tensors
        with torch.autocast(query.device.type, enabled=False):
            inputs, merged = Qkv(query, key, value), Attended(output, lse)
            grads = ctx.engine.backward(grad_output.contiguous(), inputs, merged, ctx.scale)
        return *grads, None, None, None
