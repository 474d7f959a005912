"""Cutting tokens into a given number of chunks."""

from torch import Tensor


def split_evenly(tensor: Tensor, count: int, dim: int = 0) -> list[Tensor]:
    """Not `tensor_split`, whose backward pass fills and adds a tensor of the whole size for every chunk."""
    size, longer = divmod(tensor.shape[dim], count)
    return list(tensor.split([size + (number < longer) for number in range(count)], dim))
