"""Choosing a run's kernels: the fastest that fit the device and the heads, and that pass the self-check."""

import logging
from collections.abc import Sequence
from functools import partial
from importlib import metadata

import torch

from llamafactory_sp.attention.block_batch import BlockBatch
from llamafactory_sp.attention.kernels import cpu, cudnn, efficient, flash, softcap, tiled
from llamafactory_sp.attention.kernels.interface import AttentionResult, HeadSpec, Kernel, Qkv, Softmax
from llamafactory_sp.devices.self_check import passing, require_agreement
from llamafactory_sp.distributed.world import World
from llamafactory_sp.sharding.blocks import Block, consecutive

logger = logging.getLogger(__name__)

FASTEST_FIRST = (
    flash.FlashAttention3Kernel(),  # reported at 1.13 times cuDNN on an H100, and it builds no plans
    *(cudnn.CudnnKernel(), flash.FlashAttention4Kernel(), flash.FlashAttention2Kernel(), flash.TorchFlashKernel()),
    softcap.SoftcapKernel(),
    efficient.EfficientKernel(),
    cpu.CpuFlashKernel(),
)
BY_OPTION = {kernel.option: kernel for kernel in FASTEST_FIRST if kernel.option}
PLAIN = tiled.TiledKernel()


def choose_kernels(preference: str, heads: HeadSpec, world: World, *, only_varlen: bool = False) -> tuple[Kernel, ...]:
    """`preference` is the `flash_attn` option. The last kernel takes every block. All ranks call this together."""
    chosen = []
    for kernel in _candidates(preference):
        if only_varlen and not kernel.is_varlen:
            continue
        if not all(world.gather(is_installed(kernel) and kernel.fits(heads))):
            if kernel is BY_OPTION.get(preference):
                cause = "does not fit this device, type or model" if is_installed(kernel) else "is not installed"
                logger.warning("flash_attn=%s is passed over, as %s %s.", preference, kernel.name, cause)
        elif passing({kernel.name: partial(_check, kernel, heads)}, world):
            chosen.append(kernel)
            if kernel.is_varlen:
                return tuple(chosen)
    return (*chosen, PLAIN)


def describe(kernels: Sequence[Kernel]) -> str:
    return ", then ".join(kernel.name + ("" if kernel.is_varlen else " for large blocks") for kernel in kernels)


def is_installed(kernel: Kernel) -> bool:
    """By the package's name, as FlashAttention 2 and 4 share a module."""
    return kernel.package is None or any(metadata.distributions(name=kernel.package))


def _candidates(preference: str) -> list[Kernel]:
    if preference == "disabled":
        return []
    kernels = [kernel for kernel in FASTEST_FIRST if preference != "sdpa" or kernel.package is None]
    return sorted(kernels, key=lambda kernel: kernel is not BY_OPTION.get(preference))


def _check(kernel: Kernel, heads: HeadSpec) -> None:
    """Each mask that the kernel takes, with a backward pass from a result that other keys have a share in."""
    kernel.check_version()
    lengths = [131, 1, 42] if kernel.is_varlen else [kernel.min_length]
    random = partial(torch.randn, device=heads.device, dtype=heads.dtype)
    # A softcap that is low enough to matter.
    softmax = Softmax(heads.head_dim**-0.5, 2.0 if heads.has_softcap else None)
    for causal, window in [(True, None), (False, None), *[(True, 17)] * kernel.has_window]:
        key_lengths = [length * (1 if causal else 2) for length in lengths]
        runs = zip(consecutive(lengths), consecutive(key_lengths), strict=True)
        blocks = BlockBatch([Block(queries, keys, causal, window) for queries, keys in runs], heads.device)
        inputs = Qkv(
            query=random(sum(lengths), heads.num_heads, heads.head_dim),
            key=random(sum(key_lengths), heads.num_kv_heads, heads.head_dim),
            value=random(sum(key_lengths), heads.num_kv_heads, heads.value_dim),
        )
        dout = random(sum(lengths), heads.num_heads, heads.value_dim)
        ours, plain = (one.forward(inputs, blocks, softmax) for one in (kernel, PLAIN))
        require_agreement([ours.output, ours.lse.exp()], [plain.output, plain.lse.exp()], heads.dtype)
        merged = AttentionResult((0.5 * plain.output).to(heads.dtype), plain.lse + 0.7)
        grads, plain_grads = (one.backward(dout, inputs, merged, blocks, softmax) for one in (kernel, PLAIN))
        require_agreement(grads, plain_grads, heads.dtype)
