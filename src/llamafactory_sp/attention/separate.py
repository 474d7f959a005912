"""Bidirectional attention within each of many sequences that lie end to end, such as a vision tower's images.

It runs on one rank and sends nothing, but uses the same kernels as the ring.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from llamafactory_sp.attention.calls import Call, gather_calls, join_results
from llamafactory_sp.attention.kernels.interface import AttentionResult, HeadSpec, Qkv, Softmax
from llamafactory_sp.attention.micro_batch import AttachBackward, AttentionSettings, in_compute_type
from llamafactory_sp.sharding.blocks import Block, consecutive


class SeparateAttention:
    """Serves every layer of one forward pass, and is its own `Backend`.

    It is a plain class, so that FSDP2 passes it on as it is.
    """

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
            kernel = self._settings.tower_kernel_for(heads)
            self._calls = gather_calls([(kernel, block) for block in self._blocks], heads)
        with torch.no_grad(), torch.autocast(device.type, enabled=False):
            result = self.forward(inputs, softmax)
        return AttachBackward.apply(*inputs, None, result, self, softmax)

    def forward(self, inputs: Qkv, softmax: Softmax) -> AttentionResult:
        output, lse = join_results(self._calls, lambda call: call.forward(inputs, softmax), len(inputs.query))
        return AttentionResult(output, lse)

    def backward(self, dout: Tensor, inputs: Qkv, merged: AttentionResult, softmax: Softmax) -> Qkv:
        grads = join_results(self._calls, lambda call: call.backward(dout, inputs, merged, softmax), len(dout))
        return Qkv(*grads)
