"""Counting this machine's GPUs, and explaining why torch cannot use the ones that it sees."""

import os
import subprocess
import warnings
from unittest.mock import patch

import torch

from llamafactory_sp.errors import UserError, first_line

_OLDEST_DRIVER = {12: 525, 13: 580}
"""By CUDA's major version."""
_CUDA_12_BUILD = "cu126"
"""The only build for CUDA 12 that current releases of torch still have. It has no kernels for Blackwell."""


def count_gpus(*, use_cpu: bool) -> int:
    """Return the number of GPUs that a run takes on this machine. GPUs that cannot be used are refused."""
    if use_cpu:
        return 0
    if problem := gpu_problem():
        raise UserError(problem)
    return torch.cuda.device_count()


def gpu_problem() -> str:
    """Return why torch cannot use this machine's GPUs. It is empty if torch can, or if there are none."""
    # The count comes from NVML, which also sees the cards of a driver that is too old for this torch.
    if not torch.cuda.device_count():
        return ""
    # DeepSpeed sets this variable, with which `is_available` would ask NVML too.
    with warnings.catch_warnings(), patch.dict(os.environ, PYTORCH_NVML_BASED_CUDA_CHECK="0"):
        warnings.filterwarnings("ignore", "CUDA initialization")  # our message has the same cause
        if torch.cuda.is_available():
            return ""
    driver = driver_version()
    cuda_major = int((torch.version.cuda or "0").partition(".")[0])
    needed = _OLDEST_DRIVER.get(cuda_major, 0)
    if driver and _major(driver) < needed:
        return (
            f"The NVIDIA driver is {driver}, but torch {torch.__version__} is built for CUDA {torch.version.cuda}, "
            f"which needs driver {needed} or later. {_remedy_for_old_driver(driver)}"
        )
    return (
        f"This machine has GPUs, but torch {torch.__version__} cannot start CUDA on driver {driver or 'unknown'}: "
        f"{_startup_error()}\nCheck the driver with nvidia-smi, or set use_cpu: true to run on the CPU."
    )


def driver_version() -> str:
    """Return the version of the NVIDIA driver, such as 570.124.06. It is empty if nvidia-smi does not tell."""
    command = ["nvidia-smi", "--query-gpu=driver_version", "--format=csv,noheader"]
    try:
        output = subprocess.run(command, capture_output=True, text=True, timeout=30, check=True).stdout
    except (OSError, subprocess.SubprocessError):
        return ""
    version = output.partition("\n")[0].strip()
    return version if version.partition(".")[0].isdigit() else ""


def _major(version: str) -> int:
    return int(version.partition(".")[0])


def _remedy_for_old_driver(driver: str) -> str:
    if _major(driver) < _OLDEST_DRIVER[12]:
        return "Upgrade the driver."
    release = torch.__version__.partition("+")[0]
    return (
        "Upgrade the driver, or on cards older than Blackwell install torch's build for CUDA 12:\n"
        f"  pip install --force-reinstall torch=={release} torchvision "
        f"--index-url https://download.pytorch.org/whl/{_CUDA_12_BUILD}"
    )


def _startup_error() -> str:
    try:
        torch.cuda.init()
    except (RuntimeError, AssertionError) as error:  # a build without CUDA asserts
        return first_line(error)
    return "it gives no reason."
