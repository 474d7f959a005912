"""Counting this machine's GPUs, and explaining why torch cannot use the ones that it sees."""

import os
import subprocess
import warnings

import torch

from llamafactory_sp.errors import UserError, first_line

_NVML_CHECK = "PYTORCH_NVML_BASED_CUDA_CHECK"
_OLDEST_DRIVER = {12: 525, 13: 580}
"""The oldest driver that runs each major version of CUDA."""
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
    if _can_start_cuda():
        return ""
    driver = driver_version()
    cuda_major = _major(torch.version.cuda or "0")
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


def _can_start_cuda() -> bool:
    # DeepSpeed sets this variable, with which `is_available` would only ask NVML.
    nvml_setting = os.environ.pop(_NVML_CHECK, None)
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "CUDA initialization")  # our message has the same cause
            return torch.cuda.is_available()
    finally:
        if nvml_setting is not None:
            os.environ[_NVML_CHECK] = nvml_setting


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
