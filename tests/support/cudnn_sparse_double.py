"""Stands in for the sparse attention of nvidia-cudnn-frontend 1.35.1 on a machine without a GPU.

Each function has the first parameters of the real one, and insists on what that insists on or assumes.
"""

import sys

import torch

from llamafactory_sp.attention.kernels.interface import HeadSpec
from tests.support.kernel_doubles import write_record

calls = []
"""The direction and the width of the picks, for which the real one compiles, of each call."""


def install(monkeypatch, folder):
    write_record(folder, "nvidia-cudnn-frontend")
    monkeypatch.syspath_prepend(folder)
    monkeypatch.setitem(sys.modules, "cudnn.deepseek_sparse_attention", sys.modules[__name__])
    calls.clear()


def sparse_attention_forward_wrapper(q, kv, topk_idxs, *, attn_sink=None, topk_length=None, softmax_scale=None):
    calls.append(("forward", topk_idxs.shape[1]))
    assert attn_sink is None
    assert HeadSpec.capability == (9, 0) or q.shape[1] >= 64
    rows, scores = _rows_and_scores(q, kv, topk_idxs, topk_length, softmax_scale)
    out = (scores.softmax(-1) @ rows[..., :512]).to(q.dtype)
    return {"out": out, "max_logits": scores.amax(-1).float(), "lse": scores.logsumexp(-1).float(), "lse_indexer": None}


def sparse_attention_backward_wrapper(
    q, kv, out, dout, lse, attn_sink, topk_idxs, softmax_scale=None, topk_length=None
):
    calls.append(("backward", topk_idxs.shape[1]))
    assert out.shape == dout.shape == (*q.shape[:2], 512)
    assert out.dtype == dout.dtype == q.dtype
    assert (lse.shape, attn_sink.shape) == (q.shape[:2], q.shape[1:2])
    assert lse.dtype == attn_sink.dtype == torch.float32
    assert lse.data_ptr() % 8 == 0
    assert -(-len(kv) // 64) * 64 * kv.shape[1] < 2**31
    rows, scores = _rows_and_scores(q, kv, topk_idxs, topk_length, softmax_scale)
    weights = (scores - torch.logaddexp(lse, attn_sink)[..., None]).exp()  # its lse is that of the picks alone
    dout = dout.double()
    grad_scores = weights * (dout @ rows[..., :512].mT - (dout * out).sum(-1, keepdim=True)) * softmax_scale
    grad_rows = grad_scores.mT @ q.double()
    grad_rows[..., :512] += weights.mT @ dout
    dkv = torch.zeros_like(kv, dtype=torch.float64).index_put_((topk_idxs,), grad_rows, accumulate=True)
    return {"dq": (grad_scores @ rows).to(q.dtype), "dkv": dkv.to(kv.dtype), "d_sink": torch.zeros_like(attn_sink)}


def _rows_and_scores(q, kv, topk_idxs, topk_length, softmax_scale):
    assert HeadSpec.capability in ((9, 0), (10, 0), (10, 3), (10, 7))
    assert q.dtype in (torch.float16, torch.bfloat16)
    assert q.shape[1] in (16, 32, 64, 96, 128)
    assert q.shape[2] in (512, 576)
    assert (kv.dtype, kv.shape[1:]) == (q.dtype, q.shape[2:])
    assert topk_idxs.dtype == topk_length.dtype == torch.int32
    assert (topk_idxs.ndim, len(topk_idxs), topk_length.shape) == (2, len(q), (len(q),))
    is_real = torch.arange(topk_idxs.shape[1]) < topk_length[:, None]
    assert torch.equal(is_real, (topk_idxs >= 0) & (topk_idxs < len(kv)))
    rows = kv.double()[topk_idxs]
    return rows, (q.double() @ rows.mT * softmax_scale).masked_fill(~is_real[:, None], -torch.inf)
