"""Sending indices to a device from inside a layer."""

import torch
from torch import Tensor


def upload(tensor: Tensor, device: torch.device) -> Tensor:
    """Through pinned memory, since a plain copy makes the host wait for all that the GPU has queued."""
    return (tensor.pin_memory() if device.type == "cuda" else tensor).to(device, non_blocking=True)
