"""NVIDIA's kernels for DeepSeek's sparse attention, from the cuDNN frontend. They are compiled on first use.

Its indexer is left out. That spreads only the queries over the card, and not the keys, and in a long sample a tile of
ours has too few queries to fill it.
"""

from importlib import import_module

import torch
from torch import Tensor
from torch.nn import functional

from llamafactory_sp.attention.indexed.interface import NO_PICK, IndexedSpec, SparseInputs, SparseKernel
from llamafactory_sp.attention.indexed.triton_kernels import TritonSparseKernel
from llamafactory_sp.attention.kernels.interface import AttentionResult, HeadSpec

LIBRARY = "cudnn.deepseek_sparse_attention"
MAX_TABLE_VALUES = 2**31 - 2**16
"""On Hopper it indexes the table's gradient in 32 bits, with the rows rounded up to a multiple of 64."""
_KEY_DIMS = (512, 576)
_VALUE_DIM = 512
_HEADS_BY_CAPABILITY = {(9, 0): (16, 32, 64, 96, 128), (10, 0): (64, 96, 128), (10, 3): (64, 96, 128)}
_PICKS_MULTIPLE = 128  # to which the library's own autograd function pads them


class CudnnSparseKernel(SparseKernel):
    name = "cuDNN"
    package = "nvidia-cudnn-frontend"
    fallback: SparseKernel = TritonSparseKernel()

    def fits(self, spec: IndexedSpec, device: torch.device, dtype: torch.dtype) -> bool:
        heads = HeadSpec.of(spec.heads.shape, device, dtype)
        has_its_shape = spec.heads.is_latent and heads.head_dim in _KEY_DIMS and heads.value_dim == _VALUE_DIM
        has_its_heads = heads.num_heads in _HEADS_BY_CAPABILITY.get(heads.capability, ())
        return has_its_shape and has_its_heads and heads.suit_tensor_cores

    def forward(self, inputs: SparseInputs) -> AttentionResult:
        result = import_module(LIBRARY).sparse_attention_forward_wrapper(
            inputs.query,
            inputs.table.squeeze(1),
            _padded_picks(inputs),
            topk_length=inputs.count_picks(),
            softmax_scale=inputs.scale,
        )
        return AttentionResult(result["out"], result["lse"])

    def backward(self, dout: Tensor, inputs: SparseInputs, merged: AttentionResult, grad_table: Tensor) -> Tensor:
        # Its own deterministic mode holds between 4 and 128 float32 copies of the table.
        if inputs.table.numel() > MAX_TABLE_VALUES or torch.are_deterministic_algorithms_enabled():
            return self.fallback.backward(dout, inputs, merged, grad_table)
        # It would add the sinks to the log-sum-exp, which has them already.
        no_sinks = merged.lse.new_full(merged.lse.shape[1:], -torch.inf)
        grads = import_module(LIBRARY).sparse_attention_backward_wrapper(
            inputs.query,
            inputs.table.squeeze(1),
            merged.output,
            dout,
            merged.lse,
            no_sinks,
            _padded_picks(inputs),
            softmax_scale=inputs.scale,
            topk_length=inputs.count_picks(),
        )
        grad_table += grads["dkv"][:, None]
        return grads["dq"]


def _padded_picks(inputs: SparseInputs) -> Tensor:
    """Return all columns of the picks, however few are in use, since it compiles again for each width."""
    missing = -inputs.picks.shape[1] % _PICKS_MULTIPLE
    return functional.pad(inputs.picks, (0, missing), value=NO_PICK) if missing else inputs.picks
