"""Cutting tokens into a given number of chunks."""

from torch import Tensor


def split_evenly(tensor: Tensor, count: int, dim: int = 0) -> list[Tensor]:
    """Split a tensor into `count` chunks whose sizes differ by at most one.

    `tensor_split` does the same, but its backward pass fills and adds a tensor of the whole size for every chunk.
    """
    size, num_longer = divmod(tensor.shape[dim], count)
    sizes = [size + 1] * num_longer + [size] * (count - num_longer)
    return list(tensor.split(sizes, dim))
