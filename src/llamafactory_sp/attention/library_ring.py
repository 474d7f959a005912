"""`ring_engine: ring-flash-attn`: split samples go through that library's zigzag ring, and whole ones stay local."""

import importlib
import importlib.util
import sys
from functools import cache
from types import ModuleType
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from llamafactory_sp.attention.kernels.interface import Attended, Kernel, Qkv
from llamafactory_sp.attention.schedule import BlockBatch, Rows
from llamafactory_sp.sharding.plan import Block, Plan


@cache
def load_zigzag_module() -> ModuleType:
    """Import one module under a private package name, as the library's `__init__` fails on transformers 5."""
    spec = importlib.util.find_spec("ring_flash_attn")
    if spec is None or spec.submodule_search_locations is None:
        raise ModuleNotFoundError("No module named 'ring_flash_attn'")
    package = ModuleType("_llamafactory_sp_ring_flash_attn")
    package.__path__ = list(spec.submodule_search_locations)
    sys.modules[package.__name__] = package
    return importlib.import_module(f"{package.__name__}.zigzag_ring_flash_attn_varlen")


class LibraryRing:
    """For plans with at least one split sample, and 16-bit inputs: the library's float32 gradients are wrong."""

    def __init__(
        self, plan: Plan, rank: int, group: dist.ProcessGroup | None, kernel: Kernel, device: torch.device
    ) -> None:
        self._library = load_zigzag_module()
        self._group, self._kernel = group, kernel
        self._split = Rows(plan.split_rows, device)
        self._early = Rows([rows[: len(rows) // 2] for rows in plan.split_rows], device)
        self._late = Rows([rows[len(rows) // 2 :] for rows in plan.split_rows], device)
        whole = [Block(rows, rows, causal=True) for rows in plan.whole_rows(rank)]
        self._whole = BlockBatch(whole, device) if whole else None

    def forward(self, inputs: Qkv, scale: float) -> Attended:
        output, lse = self._library.zigzag_ring_flash_attn_varlen_forward(
            self._group, *self._split_rows(*inputs), *self._layout(), softmax_scale=scale
        )
        parts = [Attended(output, lse.T)]
        if self._whole:
            parts.append(self._kernel.forward(Qkv(*map(self._whole.queries.take, inputs)), self._whole, scale))
        return Attended(*(torch.cat(tensors) for tensors in zip(*parts, strict=True)))

    def backward(self, grad_output: Tensor, inputs: Qkv, merged: Attended, scale: float) -> Qkv:
        parts = [
            self._library.zigzag_ring_flash_attn_varlen_backward(
                self._group,
                *self._split_rows(grad_output, *inputs, merged.output),
                self._split.take(merged.lse).T.contiguous(),
                *self._layout(),
                softmax_scale=scale,
                deterministic=torch.are_deterministic_algorithms_enabled(),
            )
        ]
        if self._whole:
            take = self._whole.queries.take
            rows = take(grad_output), Qkv(*map(take, inputs)), Attended(*map(take, merged))
            parts.append(self._kernel.backward(*rows, self._whole, scale))
        return Qkv(*(torch.cat(tensors) for tensors in zip(*parts, strict=True)))

    def _split_rows(self, *tensors: Tensor) -> list[Tensor]:
        return [self._split.take(tensor).contiguous() for tensor in tensors]

    def _layout(self) -> tuple[Any, ...]:
        return self._split.offsets, self._split.longest, self._early.index, self._late.index
