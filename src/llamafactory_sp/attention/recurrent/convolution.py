"""Kernels of the short causal convolution: [T, C] with a filter [C, W] for each channel, and zeros before token 0."""

from collections.abc import Callable

from torch import Tensor
from torch.nn import functional

from llamafactory_sp.attention.kernels.interface import accumulator_dtype

ConvolutionKernel = Callable[[Tensor, Tensor, Tensor | None, bool], Tensor]
"""Takes the tokens, the filters, their bias, and whether SiLU follows."""


def plain_convolution(tokens: Tensor, filters: Tensor, bias: Tensor | None, silu: bool) -> Tensor:
    """A sum of shifted tokens needs no transposed copy, and has none of conv1d's 32-bit indices."""
    *earlier, own = filters.to(accumulator_dtype(tokens.dtype)).T.contiguous()
    padded = functional.pad(tokens, (0, 0, len(earlier), 0))
    total = padded[len(earlier) :] * own
    for shift, tap in enumerate(earlier):
        total.addcmul_(padded[shift : shift + len(tokens)], tap)
    total = (total if bias is None else total.add_(bias)).to(tokens.dtype)
    return functional.silu(total) if silu else total


def fla_convolution(tokens: Tensor, filters: Tensor, bias: Tensor | None, silu: bool) -> Tensor:
    from fla.modules.causal_conv1d import causal_conv1d

    output, _ = causal_conv1d(tokens[None], weight=filters, bias=bias, activation="silu" if silu else None)
    return output.squeeze(0)
