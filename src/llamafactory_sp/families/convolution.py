"""A recurrent layer's short convolution, for the families that have one."""

from collections.abc import Sequence

from torch import Tensor, nn
from transformers.activations import ACT2FN

from llamafactory_sp.attention.recurrent.parts import Recurrence


def convolve(
    parts: Sequence[Tensor], convolution: nn.Conv1d, activation: str | None, recurrence: Recurrence
) -> list[Tensor]:
    """Convolve consecutive parts [T/P, C] of the channels. Kernels include SiLU, and other activations follow."""
    is_silu = activation in ("silu", "swish")
    outputs = recurrence.convolve(parts, convolution.weight.squeeze(1), convolution.bias, silu=is_silu)
    if is_silu or activation is None:
        return outputs
    return [ACT2FN[activation](output) for output in outputs]
