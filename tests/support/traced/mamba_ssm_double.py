"""Stands in for mamba-ssm 2.3.2 on the traced card, as installing it needs CUDA's compiler.

It has the real signature, saves the same tensors, and launches the same kernels on buffers of the same sizes, but for
those with one value for each token and head, and the partial sums of the keys' gradients.
"""

import sys
from importlib import metadata
from importlib.machinery import ModuleSpec
from importlib.util import module_from_spec

import torch

from tests.support.traced.costs import bytes_of

_MODULE = "mamba_ssm.ops.triton.ssd_combined"


class _Installation(metadata.Distribution):
    """The package's record, and the finder that gives it to `importlib.metadata`."""

    def read_text(self, filename):
        return "Name: mamba-ssm\nVersion: 2.3.2\n" if filename == "METADATA" else None

    def locate_file(self, path):
        raise FileNotFoundError(path)

    def find_spec(self, *_):
        return None

    def find_distributions(self, context):
        return [self] if context.name in ("mamba-ssm", "mamba_ssm") else []


_INSTALLATION = _Installation()


def install(card):
    _Scan.card = card
    sys.meta_path.append(_INSTALLATION)
    sys.modules["mamba_ssm"] = module_from_spec(ModuleSpec("mamba_ssm", None, is_package=True))
    sys.modules[_MODULE] = sys.modules[__name__]


def uninstall():
    """Leaves a job with the default installation, which has flash-linear-attention only."""
    sys.meta_path.remove(_INSTALLATION)
    del sys.modules["mamba_ssm"], sys.modules[_MODULE]


def mamba_chunk_scan_combined(
    x, dt, A, B, C, chunk_size, D=None, z=None, dt_bias=None, initial_states=None, seq_idx=None, cu_seqlens=None,
    dt_softplus=False, dt_limit=(0.0, float("inf")), return_final_states=False, return_varlen_states=False,
):  # fmt: skip
    assert x.dtype == B.dtype == C.dtype
    assert (dt.shape, A.shape, C.shape) == (x.shape[:3], x.shape[2:3], B.shape)
    assert all(tensor is None for tensor in (z, initial_states, cu_seqlens))
    assert not any((return_final_states, return_varlen_states))
    return _Scan.apply(x, dt, A, B, C, D, dt_bias, chunk_size)


class _Scan(torch.autograd.Function):
    card = None

    @staticmethod
    def forward(ctx, x, dt, A, B, C, D, dt_bias, chunk_size):
        sums, scores, states = _up_to_the_states(x, dt, B, C, chunk_size, x.dtype)
        output = _kernel("chunk_scan_fwd", torch.empty_like(x), scores, x, sums, C, states)
        ctx.save_for_backward(output, sums, x, dt, A, B, C, D, dt_bias)
        ctx.chunk_size = chunk_size
        return output

    @staticmethod
    def backward(ctx, grad):
        _, _, x, dt, A, B, C, D, dt_bias = ctx.saved_tensors
        sums, scores, states = _up_to_the_states(x, dt, B, C, ctx.chunk_size, torch.float32)
        grad_states = _kernel("chunk_scan_bwd_dstates", torch.empty_like(states), C, sums, grad)
        both = states.new_empty((2, *states.shape), dtype=x.dtype)
        states, grad_states = _kernel("state_passing_bwd", both, states, grad_states)
        grad_x = _kernel("chunk_state_bwd_dx", torch.empty_like(x), x, sums, B, scores, grad, grad_states)
        grad_b = _kernel("chunk_state_bwd_db", torch.empty_like(B), x, sums, grad_states, B)
        grad_c = _kernel("chunk_scan_bwd_dc", torch.empty_like(C), states, sums, grad, C)
        grad_scores = _kernel("chunk_scan_bwd_dcb", torch.empty_like(scores), x, sums, grad)
        _kernel("bmm_chunk_bwd", grad_b, C, grad_scores)
        _kernel("bmm_chunk_bwd", grad_c, B, grad_scores)
        grad_sums = _kernel("chunk_scan_bwd_ddacs", torch.empty_like(sums), x, sums, grad, scores)
        grad_dt = _kernel("chunk_cumsum_bwd", torch.empty_like(dt), grad_sums, dt)
        grad_a, grad_d, grad_bias = (None if weight is None else torch.empty_like(weight) for weight in (A, D, dt_bias))
        return grad_x, grad_dt, grad_a, grad_b, grad_c, grad_d, grad_bias, None


def _up_to_the_states(x, dt, B, C, chunk_size, dtype):
    """Both passes start with the decays' sums, the scores inside each chunk, and the state before each chunk."""
    batch, tokens, heads, value_width = x.shape
    _, _, groups, key_width = B.shape
    chunks = -(-tokens // chunk_size)

    def buffer(*shape, dtype=torch.float32):
        return x.new_empty((batch, chunks, *shape), dtype=dtype)

    sums = _kernel("chunk_cumsum_fwd", buffer(heads, chunk_size), dt)
    scores = _kernel("bmm_chunk_fwd", buffer(groups, chunk_size, chunk_size), C, B)
    written = _kernel("chunk_state_fwd", buffer(heads, value_width, key_width), B, x, sums)
    states = _kernel("state_passing_fwd", buffer(heads, value_width, key_width, dtype=dtype), written)
    return sums, scores, states


def _kernel(name, result, *inputs):
    _Scan.card.launch(name, bytes_of([result, *inputs]), [result, *inputs])
    return result
