"""Kernels of the short causal convolution, which has one filter of W taps for each channel."""

from collections.abc import Callable
from typing import NamedTuple

from torch import Tensor
from torch.nn import functional

from llamafactory_sp.attention.kernels.interface import accumulator_dtype
from llamafactory_sp.attention.recurrent.runs import Runs


class ConvolutionInputs(NamedTuple):
    tokens: Tensor  # [T, C]
    filters: Tensor  # [C, W]
    bias: Tensor | None  # [C]
    halo: Tensor | None  # [runs, W - 1, C]: the tokens before each run. None stands for zeros.


ConvolutionKernel = Callable[[ConvolutionInputs, Runs, bool], Tensor]
"""Returns a new, contiguous [T, C]. The last argument says whether SiLU follows."""


def plain_convolution(inputs: ConvolutionInputs, runs: Runs, silu: bool) -> Tensor:
    """Convolve as a sum of shifted tokens, which needs no transposed copy, and none of conv1d's 32-bit indices."""
    tokens, filters, bias, halo = inputs
    *earlier_taps, own_tap = filters.to(accumulator_dtype(tokens.dtype)).T.contiguous()
    reach = len(earlier_taps)

    spaced = with_halos(tokens, halo, runs, reach)
    total = spaced[reach:] * own_tap
    for shift, tap in enumerate(earlier_taps):
        total.addcmul_(spaced[shift : shift + len(total)], tap)
    if bias is not None:
        total.add_(bias)
    output = total.to(tokens.dtype).index_select(0, runs.spaced(reach).tokens)
    return functional.silu(output) if silu else output


def with_halos(tokens: Tensor, halo: Tensor | None, runs: Runs, reach: int) -> Tensor:
    """Return the tokens with each run's halo in a gap before it, so that no shift reaches into the run before."""
    spacing = runs.spaced(reach)
    spaced = tokens.new_zeros((len(tokens) + reach * len(runs.lengths), tokens.shape[1]))
    spaced[reach:].index_put_((spacing.tokens,), tokens)
    if halo is not None:
        spaced.index_put_((spacing.gaps,), halo)
    return spaced


def fla_convolution(inputs: ConvolutionInputs, runs: Runs, silu: bool) -> Tensor:
    """Convolve with the kernel of flash-linear-attention."""
    from fla.modules.causal_conv1d import causal_conv1d

    # Its state holds W tokens for each channel, of which the oldest is never read.
    state = None if inputs.halo is None else functional.pad(inputs.halo.mT, (1, 0))
    output, _ = causal_conv1d(
        inputs.tokens[None],
        weight=inputs.filters,
        bias=inputs.bias,
        initial_state=state,
        activation="silu" if silu else None,
        cu_seqlens=runs.offsets,
        chunk_indices=runs.fla_tiles,
    )
    return output.squeeze(0)
