"""Chooses a run's kernels: the fastest that fit the device and the heads, and that pass the self-check."""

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
    cudnn.CudnnKernel(),
    flash.FlashAttention4Kernel(),
    flash.FlashAttention2Kernel(),
    flash.TorchFlashKernel(),
    softcap.SoftcapKernel(),
    efficient.EfficientKernel(),
    cpu.CpuFlashKernel(),
)
BY_OPTION = {kernel.option: kernel for kernel in FASTEST_FIRST if kernel.option}
PLAIN = tiled.TiledKernel()
"""The kernel that fits everything. It is the last resort, and what the others are checked against."""


def choose_kernels(preference: str, heads: HeadSpec, world: World, *, only_varlen: bool = False) -> tuple[Kernel, ...]:
    """Return the kernels for these heads, from the fastest to one that takes every block.

    `preference` is the `flash_attn` option. All ranks call this together, and get the same answer.
    """
    chosen = []
    for kernel in _candidates(preference):
        if only_varlen and not kernel.is_varlen:
            continue
        has_package = is_installed(kernel.package)
        fits_every_rank = all(world.gather(has_package and kernel.fits(heads)))
        if not fits_every_rank:
            if kernel is BY_OPTION.get(preference):
                cause = "does not fit this device, type or model" if has_package else "is not installed"
                logger.warning("flash_attn=%s is ignored, as %s %s.", preference, kernel.name, cause)
            continue
        if passing({kernel.name: partial(_check, kernel, heads)}, world):
            chosen.append(kernel)
            if kernel.is_varlen:
                return tuple(chosen)
    return (*chosen, PLAIN)


def describe(kernels: Sequence[Kernel]) -> str:
    """Return the kernels' names as a phrase for the log."""
    names = [kernel.name if kernel.is_varlen else f"{kernel.name} for large blocks" for kernel in kernels]
    return ", then ".join(names)


def is_installed(package: str | None) -> bool:
    """Return whether a kernel's package is installed. An import could not tell FlashAttention 2 from 4."""
    return package is None or any(metadata.distributions(name=package))


def _candidates(preference: str) -> list[Kernel]:
    """Return the kernels to try, in order. The one that the user asked for comes first."""
    if preference == "disabled":
        return []
    if preference == "sdpa":
        return [kernel for kernel in FASTEST_FIRST if kernel.package is None]
    preferred = BY_OPTION.get(preference)
    return sorted(FASTEST_FIRST, key=lambda kernel: kernel is not preferred)


def _check(kernel: Kernel, heads: HeadSpec) -> None:
    """Raise unless the kernel agrees with plain torch under each mask that it takes."""
    kernel.check_version()
    _check_mask(kernel, heads, causal=True)
    _check_mask(kernel, heads, causal=False)
    if kernel.has_window:
        _check_mask(kernel, heads, causal=True, window=17)


def _check_mask(kernel: Kernel, heads: HeadSpec, *, causal: bool, window: int | None = None) -> None:
    query_lengths = [131, 1, 42] if kernel.is_varlen else [kernel.min_length]
    key_lengths = query_lengths if causal else [2 * length for length in query_lengths]
    runs = zip(consecutive(query_lengths), consecutive(key_lengths), strict=True)
    blocks = BlockBatch([Block(queries, keys, causal, window) for queries, keys in runs], heads.device)
    low_softcap = 2.0 if heads.has_softcap else None  # a model's own would change too little to show a fault
    softmax = Softmax(heads.head_dim**-0.5, low_softcap)

    random = partial(torch.randn, device=heads.device, dtype=heads.dtype)
    inputs = Qkv(
        query=random(sum(query_lengths), heads.num_heads, heads.head_dim),
        key=random(sum(key_lengths), heads.num_kv_heads, heads.head_dim),
        value=random(sum(key_lengths), heads.num_kv_heads, heads.value_dim),
    )
    dout = random(sum(query_lengths), heads.num_heads, heads.value_dim)

    result = kernel.forward(inputs, blocks, softmax)
    expected = PLAIN.forward(inputs, blocks, softmax)
    require_agreement([result.output, result.lse.exp()], [expected.output, expected.lse.exp()], heads.dtype)

    # As in a ring, the backward pass starts from a result in which other keys have about half of the weight.
    merged = AttentionResult((0.5 * expected.output).to(heads.dtype), expected.lse + 0.7)
    grads = kernel.backward(dout, inputs, merged, blocks, softmax)
    expected_grads = PLAIN.backward(dout, inputs, merged, blocks, softmax)
    require_agreement(grads, expected_grads, heads.dtype)
