"""`llamafactory-sp env`: what a bug report needs. Kernels are self-checked in Qwen3-8B's shape."""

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
    *("torch", "torchvision", "transformers", "accelerate", "datasets", "peft"),
    *("deepspeed", "bitsandbytes", "triton", "flash-attn", "flash-attn-3", "flash-attn-4", "ring-flash-attn"),
    *("liger-kernel", "fla-core", "mamba-ssm"),
)


def main(arguments: list[str]) -> int:
    if arguments:
        raise UserError(f"env takes no arguments, but got {' '.join(arguments)}.")
    problem = gpu_problem()
    usable_gpus = 0 if problem else torch.cuda.device_count()
    gpus = [torch.cuda.get_device_properties(index) for index in range(usable_gpus)]
    world = World(uses_gpu=bool(gpus))
    lines = {"llamafactory-sp": __version__, "Python": platform.python_version(), "Platform": platform.platform()}
    lines |= {package: _version(package) for package in _PACKAGES}
    lines["CPU cores"] = str(os.cpu_count())
    lines |= {f"GPU {index}": f"{gpu.name}, {gpu.total_memory / 2**30:.0f} GiB" for index, gpu in enumerate(gpus)}
    if gpus or problem:
        lines["NVIDIA driver"] = driver_version() or "unknown"
    if problem:
        lines["Backend"] = "gloo, as the GPUs cannot be used"
    else:
        lines["Backend"] = f"NCCL, CUDA {torch.version.cuda}" if gpus else "gloo, as there is no GPU"
    for dtype in (torch.bfloat16, torch.float32):
        kernels = choose_kernels("auto", HeadSpec(world.device, dtype, 32, 8, 128), world)
        lines[f"Attention in {str(dtype).removeprefix('torch.')}"] = describe(kernels)
    lines["Fused"] = "nothing on the CPU, unless fused_kernels is true"
    if gpus:
        sizes = Sizes(HeadSpec(world.device, torch.bfloat16, 32, 8, 128), hidden=4096, vocabulary=151_936)
        lines["Fused"] = ", ".join(choose_fused(Fused, sizes, world)) or "nothing"
    print(*(f"{name + ':':24}{value}" for name, value in lines.items()), sep="\n")
    if problem:
        print(f"\n{problem}")
    return 0


def _version(package: str) -> str:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return "not installed"
