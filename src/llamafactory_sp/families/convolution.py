"""A recurrent layer's short convolution, for the families that have one."""

from torch import Tensor, nn
from transformers.activations import ACT2FN

from llamafactory_sp.attention.recurrent.shard import ShardRecurrence


def convolved(tokens: Tensor, convolution: nn.Conv1d, activation: str | None, recurrence: ShardRecurrence) -> Tensor:
    """[T/P, C]. Kernels take SiLU along, and any other activation follows them."""
    is_silu = activation in ("silu", "swish")
    output = recurrence.convolve(tokens, convolution.weight.squeeze(1), convolution.bias, silu=is_silu)
    return output if is_silu or activation is None else ACT2FN[activation](output)
