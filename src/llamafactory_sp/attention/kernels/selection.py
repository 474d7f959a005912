"""Picking the fastest kernel that is exact for a device, a type and a head width."""

from contextlib import suppress
from functools import cache

import torch

from llamafactory_sp.attention.kernels.cpu import CpuFlashKernel
from llamafactory_sp.attention.kernels.cuda import FlashAttnKernel, TorchFlashKernel
from llamafactory_sp.attention.kernels.interface import Kernel
from llamafactory_sp.attention.kernels.tiled import TiledKernel


@cache
def select_kernel(
    preference: str, device: torch.device, dtype: torch.dtype, head_width: int, has_softcap: bool = False
) -> Kernel:
    """`preference` is the `flash_attn` option. It chooses among kernels, and never bypasses the ring."""
    if preference == "disabled" or not (device.type == "cpu" or _fits_cuda_flash(device, dtype, head_width)):
        return TiledKernel()
    if device.type != "cpu" and preference != "sdpa":
        with suppress(ImportError):
            return FlashAttnKernel()
    if has_softcap:
        return TiledKernel()
    return CpuFlashKernel() if device.type == "cpu" else TorchFlashKernel()


def _fits_cuda_flash(device: torch.device, dtype: torch.dtype, head_width: int) -> bool:
    return (
        dtype in (torch.float16, torch.bfloat16)
        and head_width % 8 == 0
        and head_width <= 256
        and torch.cuda.get_device_capability(device) >= (8, 0)
    )
