"""Sends indices to a device from inside a layer, without making the host wait."""

import torch
from torch import Tensor


def upload(tensor: Tensor, device: torch.device) -> Tensor:
    """Copy a tensor through pinned memory, since a plain copy makes the host wait for all that the GPU has queued."""
    if device.type == "cuda":
        tensor = tensor.pin_memory()
    return tensor.to(device, non_blocking=True)
