"""Two-way attention within each of many sequences that lie end to end, such as a vision tower's images or windows."""

from collections.abc import Sequence

import torch
from torch import Tensor

from llamafactory_sp.attention.kernels.interface import AttentionResult, HeadSpec, Qkv, Softmax
from llamafactory_sp.attention.micro_batch import AttachBackward, AttentionSettings, in_compute_type
from llamafactory_sp.attention.schedule import Call, join_results, varlen_calls
from llamafactory_sp.sharding.blocks import Block, consecutive


class SeparateAttention:
    """Serves every layer of one forward pass. A plain class, so that FSDP2 hands it on as it is."""

    def __init__(self, lengths: Sequence[int], settings: AttentionSettings) -> None:
        self._blocks = [Block(tokens, tokens, causal=False) for tokens in consecutive(lengths) if tokens]
        self._settings = settings
        self._calls: list[Call] = []

    def __call__(self, inputs: Qkv, softmax: Softmax) -> Tensor:
        """Attend differentiably: [T, H, D] and [T, K, D] -> [T, H, D]."""
        assert len(inputs.query) == self._blocks[-1].queries.stop, "the lengths do not add up to the tokens"
        inputs = in_compute_type(inputs)
        device = inputs.query.device
        if not self._calls:
            heads = HeadSpec.of(inputs.head_shape, device, inputs.query.dtype)
            self._calls = varlen_calls(self._blocks, heads, self._settings.tower_kernel_for(heads))
        with torch.no_grad(), torch.autocast(device.type, enabled=False):
            result = self.forward(inputs, softmax)
        return AttachBackward.apply(*inputs, None, result, self, softmax)

    def forward(self, inputs: Qkv, softmax: Softmax) -> AttentionResult:
        return AttentionResult(
            *join_results(self._calls, lambda call: call.forward(inputs, softmax), len(inputs.query))
        )

    def backward(self, dout: Tensor, inputs: Qkv, merged: AttentionResult, softmax: Softmax) -> Qkv:
        return Qkv(*join_results(self._calls, lambda call: call.backward(dout, inputs, merged, softmax), len(dout)))
