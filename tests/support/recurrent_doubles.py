"""Stands in for flash-linear-attention 0.6.2 and mamba-ssm 2.3.2 on a machine without a GPU.

Each function has the parameters of the real one, and insists on what that insists on or assumes. They compute a token
at a time, and take float64 too, so that results can be compared tightly.
"""

import sys
from itertools import pairwise
from types import ModuleType, SimpleNamespace

import torch

from llamafactory_sp.attention.recurrent import selection
from tests.support.recurrent import textbook_convolution, textbook_delta_rule, textbook_mamba2

calls = []
"""The function's name and its largest tensor's span in memory, for each call."""


def _note(name, *tensors):
    spans = [1 + sum((n - 1) * step for n, step in zip(one.shape, one.stride(), strict=True)) for one in tensors]
    calls.append((name, max(spans)))


def _runs(tokens, cu_seqlens, chunk_indices):
    """Return the start and the stop of each run."""
    assert (len(tokens), cu_seqlens.dtype, cu_seqlens[0], cu_seqlens[-1]) == (1, torch.long, 0, tokens.shape[1])
    runs = list(pairwise(cu_seqlens.tolist()))
    tiles = [[run, tile] for run, (start, stop) in enumerate(runs) for tile in range(len(range(start, stop, 64)))]
    assert chunk_indices is None or chunk_indices.tolist() == tiles
    return runs


def causal_conv1d(
    x, weight=None, bias=None, residual=None, initial_state=None, output_final_state=False, activation=None,
    backend="triton", cu_seqlens=None, cu_seqlens_cpu=None, chunk_indices=None, cp_context=None,
):  # fmt: skip
    _note("convolution", x)
    assert (x.ndim, weight.ndim, x.shape[2]) == (3, 2, len(weight))
    assert x.numel()
    assert activation in (None, "silu", "swish")
    assert (residual, cp_context) == (None, None)
    runs = _runs(x, cu_seqlens, chunk_indices)
    states = x.new_zeros((len(runs), *weight.shape)) if initial_state is None else initial_state
    assert states.shape == (len(runs), *weight.shape)
    filters = weight.double(), None if bias is None else bias.double()
    outputs = [
        textbook_convolution(torch.cat([state.T, x[0, start:stop]]).double(), *filters, bool(activation))[
            start - stop :
        ]
        for (start, stop), state in zip(runs, states, strict=True)
    ]
    return torch.cat(outputs)[None].to(x.dtype), None


def chunk_gated_delta_rule(
    q, k, v, g, beta, scale=None, initial_state=None, output_final_state=False, use_qk_l2norm_in_kernel=False,
    use_beta_sigmoid_in_kernel=False, allow_neg_eigval=False, state_v_first=False, cu_seqlens=None,
    cu_seqlens_cpu=None, chunk_indices=None, cp_context=None,
):  # fmt: skip
    _note("delta rule", q, k, v)
    assert g.shape == v.shape[:3]
    assert use_qk_l2norm_in_kernel
    assert not any((scale, use_beta_sigmoid_in_kernel, allow_neg_eigval, state_v_first, cp_context))
    assert torch.equal(cu_seqlens, cu_seqlens_cpu)
    return _delta_rule(q, k, v, g, beta, initial_state, output_final_state, _runs(q, cu_seqlens, chunk_indices))


def chunk_kda(
    q, k, v, g, beta, scale=None, initial_state=None, output_final_state=False, use_qk_l2norm_in_kernel=False,
    use_gate_in_kernel=False, use_beta_sigmoid_in_kernel=False, allow_neg_eigval=False, safe_gate=False,
    state_v_first=False, cu_seqlens=None, cu_seqlens_cpu=None, cp_context=None,
):  # fmt: skip
    _note("kimi delta rule", q, k, v, g)
    assert g.shape == (*v.shape[:3], k.shape[3])
    assert initial_state is None or initial_state.dtype == torch.promote_types(q.dtype, torch.float32)
    assert use_qk_l2norm_in_kernel
    assert not any((scale, use_gate_in_kernel, use_beta_sigmoid_in_kernel, allow_neg_eigval, safe_gate))
    assert not any((state_v_first, cp_context))
    assert torch.equal(cu_seqlens, cu_seqlens_cpu)
    return _delta_rule(q, k, v, g, beta, initial_state, output_final_state, _runs(q, cu_seqlens, None))


def _delta_rule(q, k, v, g, beta, initial_state, output_final_state, runs):
    assert q.dtype == k.dtype == v.dtype != torch.float32
    assert (q.shape, beta.shape, len(q)) == (k.shape, v.shape[:3], 1)
    assert v.shape[2] % k.shape[2] == 0
    assert k.shape[3] <= 256
    assert initial_state is None or initial_state.shape == (len(runs), v.shape[2], k.shape[3], v.shape[3])
    states = [None] * len(runs) if initial_state is None else initial_state.double()
    results = [
        textbook_delta_rule(*(tensor[0, start:stop].double() for tensor in (q, k, v, beta, g)), state)
        for (start, stop), state in zip(runs, states, strict=True)
    ]
    outputs, finals = zip(*results, strict=True)
    final = torch.stack(finals).to(torch.promote_types(q.dtype, torch.float32))
    return torch.cat(outputs)[None].to(q.dtype), final if output_final_state else None


def chunk_simple_gla(
    q, k, v, g=None, g_gamma=None, scale=None, initial_state=None, output_final_state=False, state_v_first=False,
    cu_seqlens=None, cu_seqlens_cpu=None,
):  # fmt: skip
    _note("mamba2", q, k, v)
    assert q.dtype == k.dtype == v.dtype != torch.float32
    assert (q.shape, q.shape[:3], g.shape) == (k.shape, v.shape[:3], v.shape[:3])
    assert not any((g_gamma, initial_state, output_final_state, state_v_first))
    assert torch.equal(cu_seqlens, cu_seqlens_cpu)
    outputs = []
    for start, stop in _runs(q, cu_seqlens, None):
        state = 0
        for query, key, value, log_decay in zip(*(one[0, start:stop].double() for one in (q, k, v, g)), strict=True):
            state = log_decay.exp()[:, None, None] * state + key[..., None] * value[:, None]
            outputs.append((query[:, None] @ state)[:, 0] * (scale or k.shape[3] ** -0.5))
    return torch.stack(outputs)[None].to(q.dtype), None


def mamba_chunk_scan_combined(
    x, dt, A, B, C, chunk_size, D=None, z=None, dt_bias=None, initial_states=None, seq_idx=None, cu_seqlens=None,
    dt_softplus=False, dt_limit=(0.0, float("inf")), return_final_states=False, return_varlen_states=False,
):  # fmt: skip
    _note("mamba2", x, B, C)
    batch, length, heads, _ = x.shape
    assert x.dtype == B.dtype == C.dtype != torch.float32
    assert (batch, B.shape[:2], C.shape, heads % B.shape[2]) == (1, (1, length), B.shape, 0)
    assert (dt.shape, A.shape, D.shape) == ((1, length, heads), (heads,), (heads,))
    assert (seq_idx.shape, seq_idx.dtype) == ((1, length), torch.int32)
    assert (seq_idx.diff() >= 0).all()
    assert chunk_size.bit_count() == 1
    assert (z, dt_bias, initial_states, cu_seqlens) == (None,) * 4
    assert not any((dt_softplus, return_final_states, return_varlen_states))
    lengths = seq_idx[0].unique_consecutive(return_counts=True)[1].tolist()
    runs = zip(*(tensor[0].double().split(lengths) for tensor in (C, B, x, dt.clamp(*dt_limit))), strict=True)
    return torch.cat([textbook_mamba2(*run, A[None].double(), D[None].double()) for run in runs])[None].to(x.dtype)


_MODULES = {
    "fla-core": ["fla.modules.causal_conv1d", "fla.ops.gated_delta_rule", "fla.ops.kda", "fla.ops.simple_gla"],
    "mamba-ssm": ["mamba_ssm.ops.triton.ssd_combined"],
}
PACKAGES = tuple(_MODULES)


def install(monkeypatch, *packages):
    """Afterwards only these packages seem to be installed. The self-check is cut short, as the doubles are slow."""
    calls.clear()
    monkeypatch.setattr(selection, "metadata", SimpleNamespace(distributions=lambda name: [name in packages]))
    monkeypatch.setattr(selection, "_CHECKED_LENGTHS", (20, 1, 7))
    for package in packages:
        for name in _MODULES[package]:
            top = name.partition(".")[0]
            monkeypatch.setitem(sys.modules, top, ModuleType(top))
            monkeypatch.setitem(sys.modules, name, sys.modules[__name__])
