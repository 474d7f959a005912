"""`llamafactory-sp env` prints what a bug report needs. Kernels are self-checked in Qwen3-8B's shape."""

import os
import platform
from importlib import metadata

import torch

from llamafactory_sp import __version__
from llamafactory_sp.attention.kernels.interface import HeadSpec
from llamafactory_sp.attention.kernels.selection import choose_kernels, describe
from llamafactory_sp.distributed.gpus import driver_version, gpu_problem
from llamafactory_sp.distributed.world import World
from llamafactory_sp.errors import UserError
from llamafactory_sp.models.fused.choice import Fused, Sizes, choose_fused

_PACKAGES = (
    "torch",
    "torchvision",
    "transformers",
    "accelerate",
    "datasets",
    "peft",
    "deepspeed",
    "bitsandbytes",
    "triton",
    "flash-attn",
    "flash-attn-3",
    "flash-attn-4",
    "ring-flash-attn",
    "liger-kernel",
    "fla-core",
    "mamba-ssm",
)


def main(arguments: list[str]) -> int:
    if arguments:
        raise UserError(f"env takes no arguments, but got {' '.join(arguments)}.")
    problem = gpu_problem()
    world = World(uses_gpu=not problem and torch.cuda.device_count() > 0)
    for name, value in (_versions() | _devices(world, problem) | _kernels(world)).items():
        print(f"{name + ':':24}{value}")
    if problem:
        print(f"\n{problem}")
    return 0


def _versions() -> dict[str, str]:
    lines = {"llamafactory-sp": __version__, "Python": platform.python_version(), "Platform": platform.platform()}
    return lines | {package: _version(package) for package in _PACKAGES}


def _devices(world: World, problem: str | None) -> dict[str, str]:
    lines = {"CPU cores": str(os.cpu_count())}
    if world.uses_gpu:
        for index in range(torch.cuda.device_count()):
            gpu = torch.cuda.get_device_properties(index)
            lines[f"GPU {index}"] = f"{gpu.name}, {gpu.total_memory / 2**30:.0f} GiB"
    if world.uses_gpu or problem:
        lines["NVIDIA driver"] = driver_version() or "unknown"
    if problem:
        lines["Backend"] = "gloo, as the GPUs cannot be used"
    elif world.uses_gpu:
        lines["Backend"] = f"NCCL, CUDA {torch.version.cuda}"
    else:
        lines["Backend"] = "gloo, as there is no GPU"
    return lines


def _kernels(world: World) -> dict[str, str]:
    lines = {}
    for dtype in (torch.bfloat16, torch.float32):
        kernels = choose_kernels("auto", HeadSpec(world.device, dtype, 32, 8, 128), world)
        lines[f"Attention in {str(dtype).removeprefix('torch.')}"] = describe(kernels)
    if world.uses_gpu:
        sizes = Sizes(HeadSpec(world.device, torch.bfloat16, 32, 8, 128), hidden=4096, vocabulary=151_936)
        lines["Fused"] = ", ".join(choose_fused(Fused, sizes, world)) or "nothing"
    else:
        lines["Fused"] = "nothing on the CPU, unless fused_kernels is true"
    return lines


def _version(package: str) -> str:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return "not installed"
