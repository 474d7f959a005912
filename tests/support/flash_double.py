"""Stands in for the CUDA flash kernels on a machine without a GPU.

The two public functions take the parameters of flash-attn 2.8.3's functions of the same names, and insist on what its
C++ insists on or assumes. They accept float64 too, so that results can be compared tightly.
"""

import sys
from itertools import pairwise
from types import ModuleType

import torch
from torch.utils._python_dispatch import TorchDispatchMode


def _blocks(q, k, v, cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k, scale, causal, softcap):
    assert q.dtype == k.dtype == v.dtype != torch.float32
    assert cu_seqlens_q.dtype == cu_seqlens_k.dtype == torch.int32
    assert q.stride(-1) == k.stride(-1) == v.stride(-1) == 1
    assert q.shape[-1] % 8 == 0
    assert (cu_seqlens_q[-1], cu_seqlens_k[-1]) == (len(q), len(k))
    assert cu_seqlens_q.diff().max() <= max_seqlen_q
    assert cu_seqlens_k.diff().max() <= max_seqlen_k
    k, v = (tensor.double().repeat_interleave(q.shape[1] // k.shape[1], 1) for tensor in (k, v))
    for queries, keys in zip(pairwise(cu_seqlens_q.tolist()), pairwise(cu_seqlens_k.tolist()), strict=True):
        queries, keys = slice(*queries), slice(*keys)
        scores = torch.einsum("qhd,khd->hqk", q[queries].double(), k[keys]) * scale
        scores = softcap * torch.tanh(scores / softcap) if softcap else scores
        if causal:  # aligned with the bottom right corner
            rows, columns = scores.shape[1:]
            scores = scores.masked_fill(torch.ones(rows, columns).triu(columns - rows + 1).bool(), -torch.inf)
        yield queries, keys, scores, k[keys], v[keys]


def _flash_attn_varlen_forward(
    q, k, v, cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k, dropout_p, softmax_scale, causal,
    window_size_left=-1, window_size_right=-1, softcap=0.0, alibi_slopes=None, return_softmax=False,
    block_table=None, leftpad_k=None, seqused_k=None, zero_tensors=False,
):  # fmt: skip
    assert (dropout_p, window_size_left, window_size_right) == (0, -1, -1)
    blocks = list(
        _blocks(q, k, v, cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k, softmax_scale, causal, softcap)
    )
    out = torch.cat([torch.einsum("hqk,khd->qhd", scores.softmax(-1), values) for _, _, scores, _, values in blocks])
    lse = torch.cat([scores.logsumexp(-1) for _, _, scores, _, _ in blocks], 1)  # [H, T]
    return out.to(q.dtype), lse.float(), None, None


def _flash_attn_varlen_backward(
    dout, q, k, v, out, softmax_lse, dq, dk, dv, cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k, dropout_p,
    softmax_scale, causal, window_size_left, window_size_right, softcap, alibi_slopes, deterministic,
    rng_state=None, zero_tensors=False,
):  # fmt: skip
    assert (dropout_p, window_size_left, window_size_right) == (0, -1, -1)
    assert dout.dtype == out.dtype == dq.dtype == dk.dtype == dv.dtype == q.dtype
    assert softmax_lse.shape == (q.shape[1], len(q))
    assert softmax_lse.is_contiguous()
    assert softmax_lse.dtype == torch.float32
    lengths = cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k
    for queries, keys, scores, key_rows, value_rows in _blocks(q, k, v, *lengths, softmax_scale, causal, softcap):
        weights, grad = (scores - softmax_lse[:, queries, None]).exp(), dout[queries].double()
        centred = torch.einsum("qhd,khd->hqk", grad, value_rows) - (grad * out[queries]).sum(-1).T[..., None]
        grad_scores = weights * centred * softmax_scale
        grad_scores *= (1 - (scores / softcap) ** 2).clamp(min=0) if softcap else 1
        dq[queries] = torch.einsum("hqk,khd->qhd", grad_scores, key_rows)
        dk[keys] = torch.einsum("hqk,qhd->khd", grad_scores, q[queries].double()).unflatten(1, (k.shape[1], -1)).sum(2)
        dv[keys] = torch.einsum("hqk,qhd->khd", weights, grad).unflatten(1, (k.shape[1], -1)).sum(2)


def install_flash_attn(monkeypatch):
    package = ModuleType("flash_attn")
    package.flash_attn_interface = sys.modules[__name__]
    monkeypatch.setitem(sys.modules, "flash_attn", package)
    monkeypatch.setitem(sys.modules, "flash_attn.flash_attn_interface", sys.modules[__name__])


class TorchFlashOnCpu(TorchDispatchMode):
    """Answers torch's CUDA flash operators, after their real schema and meta kernel have accepted the call."""

    def __torch_dispatch__(self, operator, types, args, kwargs=None):
        kwargs = kwargs or {}
        is_forward = operator is torch.ops.aten._flash_attention_forward.default
        if not is_forward and operator is not torch.ops.aten._flash_attention_backward.default:
            return operator(*args, **kwargs)
        promised = operator(*(arg.to("meta") if torch.is_tensor(arg) else arg for arg in args), **kwargs)
        results = [torch.empty(like.shape, dtype=like.dtype) for like in promised]
        if is_forward:
            *inputs, dropout, causal, _ = args
            out, lse, *_ = _flash_attn_varlen_forward(*inputs, dropout, kwargs["scale"], causal)
            assert (out.shape, lse.shape) == (promised[0].shape, promised[1].shape)
            return out, lse, *results[2:]
        dropout, causal = args[10:12]
        settings = dropout, kwargs["scale"], causal, -1, -1, 0.0, None, False
        _flash_attn_varlen_backward(*args[:6], *results, *args[6:10], *settings)
        return tuple(results)
