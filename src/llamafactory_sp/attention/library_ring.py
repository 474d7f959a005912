"""The backend of `ring_engine: ring-flash-attn`, which sends the split samples through that library's zigzag ring."""

import importlib
import importlib.util
import sys
from functools import cache
from types import ModuleType

import torch
import torch.distributed as dist
from torch import Tensor

from llamafactory_sp.attention.block_batch import Varlen
from llamafactory_sp.attention.kernels.interface import AttentionResult, Qkv, Softmax
from llamafactory_sp.sharding.plan import ShardingPlan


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
    """A `Backend` for plain causal attention over split samples, in 16 bits. Its float32 gradients are wrong."""

    def __init__(self, plan: ShardingPlan, group: dist.ProcessGroup | None, device: torch.device) -> None:
        self._library = load_zigzag_module()
        self._group = group
        split = Varlen(plan.split_ranges, device)
        early = Varlen([tokens[: len(tokens) // 2] for tokens in plan.split_ranges], device)
        late = Varlen([tokens[len(tokens) // 2 :] for tokens in plan.split_ranges], device)
        self._layout = (split.cu_seqlens, split.max_seqlen, early.index, late.index)
        """The arguments that tell the library where each sample, and each of its two chunks, lies in the shard."""

    def forward(self, inputs: Qkv, softmax: Softmax) -> AttentionResult:
        tensors = [tensor.contiguous() for tensor in inputs]
        output, lse = self._library.zigzag_ring_flash_attn_varlen_forward(
            self._group, *tensors, *self._layout, softmax_scale=softmax.scale
        )
        return AttentionResult(output, lse.T)  # the library's lse is [H, T/P]

    def backward(self, dout: Tensor, inputs: Qkv, merged: AttentionResult, softmax: Softmax) -> Qkv:
        tensors = [tensor.contiguous() for tensor in (dout, *inputs, merged.output, merged.lse.T)]
        grads = self._library.zigzag_ring_flash_attn_varlen_backward(
            self._group,
            *tensors,
            *self._layout,
            softmax_scale=softmax.scale,
            deterministic=torch.are_deterministic_algorithms_enabled(),
        )
        return Qkv(*grads)
