"""`llamafactory-sp env`: what a bug report needs."""

import os
import platform
from importlib import metadata

import torch

from llamafactory_sp import __version__
from llamafactory_sp.attention.kernels.selection import select_kernel
from llamafactory_sp.errors import UserError

_PACKAGES = (
    *("torch", "torchvision", "transformers", "accelerate", "datasets", "peft"),
    *("deepspeed", "bitsandbytes", "flash-attn", "ring-flash-attn", "liger-kernel", "flash-linear-attention"),
)


def main(arguments: list[str]) -> int:
    if arguments:
        raise UserError(f"env takes no arguments, but got {' '.join(arguments)}.")
    gpus = [torch.cuda.get_device_properties(index) for index in range(torch.cuda.device_count())]
    device = torch.device("cuda", 0) if gpus else torch.device("cpu")
    lines = {"llamafactory-sp": __version__, "Python": platform.python_version(), "Platform": platform.platform()}
    lines |= {package: _version(package) for package in _PACKAGES}
    lines["CPU cores"] = str(os.cpu_count())
    lines |= {f"GPU {index}": f"{gpu.name}, {gpu.total_memory / 2**30:.0f} GiB" for index, gpu in enumerate(gpus)}
    lines["Backend"] = f"NCCL, CUDA {torch.version.cuda}" if gpus else "gloo, as there is no GPU"
    for dtype in (torch.bfloat16, torch.float32):
        lines[f"Attention in {str(dtype).removeprefix('torch.')}"] = select_kernel("auto", device, dtype, 128).name
    print(*(f"{name + ':':24}{value}" for name, value in lines.items()), sep="\n")
    return 0


def _version(package: str) -> str:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return "not installed"
