"""Stands in for the CUDA attention kernels on a machine without a GPU.

Each function has the parameters of the real one (flash-attn 2.8.3, FlashAttention 3's operators, flash-attn-4
4.0.0b43), and insists on what that insists on or assumes. Torch's own operators keep their real schema, and their meta
kernels must accept the call. All take float64 too, so that results can be compared tightly.
"""

import sys
from contextlib import contextmanager
from itertools import pairwise
from types import ModuleType, SimpleNamespace

import torch

from llamafactory_sp.attention.kernels import softcap as softcap_kernel
from llamafactory_sp.attention.kernels.interface import HeadSpec

H100, B200, A100 = (9, 0), (10, 0), (8, 0)
calls = []
"""The kernel's name and the window, for each forward call."""
widths = set()
"""The kernel's name and the widths of keys and values, of all forward calls."""
cudnn_plans = {}


def _blocks(q, k, v, lengths, scale, causal, window=(-1, -1), softcap=0.0):
    cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k = lengths
    assert q.dtype == k.dtype == v.dtype
    assert cu_seqlens_q.dtype == cu_seqlens_k.dtype == torch.int32
    assert q.stride(-1) == k.stride(-1) == v.stride(-1) == 1
    assert q.shape[-1] % 8 == 0
    assert (cu_seqlens_q[-1], cu_seqlens_k[-1]) == (len(q), len(k))
    assert cu_seqlens_q.diff().max() <= max_seqlen_q > 1
    assert cu_seqlens_k.diff().max() <= max_seqlen_k
    left, right = window[0], 0 if causal else window[1]
    k, v = (tensor.double().repeat_interleave(q.shape[1] // k.shape[1], 1) for tensor in (k, v))
    for queries, keys in zip(pairwise(cu_seqlens_q.tolist()), pairwise(cu_seqlens_k.tolist()), strict=True):
        queries, keys = slice(*queries), slice(*keys)
        scores = torch.einsum("qhd,khd->hqk", q[queries].double(), k[keys]) * scale
        scores = softcap * torch.tanh(scores / softcap) if softcap else scores
        rows, columns = scores.shape[1:]
        ahead = torch.arange(columns) - torch.arange(columns - rows, columns)[:, None]  # from the bottom right corner
        is_hidden = ((ahead > right) & (right >= 0)) | ((ahead < -left) & (left >= 0))
        yield queries, keys, scores.masked_fill(is_hidden, -torch.inf), k[keys], v[keys]


def _check_widths(name, key_dim, value_dim):
    widths.add((name, key_dim, value_dim))
    if name != "efficient":
        assert key_dim <= 256
        assert key_dim == value_dim or (name in ("fa3", "fa4", "cudnn") and (key_dim, value_dim) == (192, 128))


def _forward(name, q, k, v, lengths, scale, causal, window=(-1, -1), softcap=0.0):
    calls.append((name, window[0]))
    _check_widths(name, q.shape[-1], v.shape[-1])
    assert q.dtype != torch.float32 or name == "efficient"
    blocks = list(_blocks(q, k, v, lengths, scale, causal, window, softcap))
    out = torch.cat([torch.einsum("hqk,khd->qhd", scores.softmax(-1), values) for _, _, scores, _, values in blocks])
    lse = torch.cat([scores.logsumexp(-1) for _, _, scores, _, _ in blocks], 1)  # [H, T]
    return out.to(q.dtype), lse.float()


def _backward(dout, q, k, v, out, lse, grads, lengths, scale, causal, window=(-1, -1), softcap=0.0, expected_grad=None):
    expected_grad = (dout.double() * out).sum(-1) if expected_grad is None else expected_grad
    dq, dk, dv = grads = grads or [torch.empty_like(tensor) for tensor in (q, k, v)]
    assert dout.dtype == out.dtype == dq.dtype == dk.dtype == dv.dtype == q.dtype
    assert (lse.shape, lse.dtype, lse.is_contiguous()) == ((q.shape[1], len(q)), torch.float32, True)
    for queries, keys, scores, key_rows, value_rows in _blocks(q, k, v, lengths, scale, causal, window, softcap):
        weights, grad = (scores - lse[:, queries, None]).exp(), dout[queries].double()
        centred = torch.einsum("qhd,khd->hqk", grad, value_rows) - expected_grad[queries].T[..., None]
        grad_scores = weights * centred * scale
        grad_scores *= (1 - (scores / softcap) ** 2).clamp(min=0) if softcap else 1
        dq[queries] = torch.einsum("hqk,khd->qhd", grad_scores, key_rows)
        dk[keys] = torch.einsum("hqk,qhd->khd", grad_scores, q[queries].double()).unflatten(1, (k.shape[1], -1)).sum(2)
        dv[keys] = torch.einsum("hqk,qhd->khd", weights, grad).unflatten(1, (k.shape[1], -1)).sum(2)
    return tuple(grads)


def _optional(*window):
    assert all(side is None or side >= 0 for side in window)
    return [-1 if side is None else side for side in window]


def _flash_attn_varlen_forward(
    q, k, v, cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k, dropout_p, softmax_scale, causal,
    window_size_left=-1, window_size_right=-1, softcap=0.0, alibi_slopes=None, return_softmax=False,
    block_table=None, leftpad_k=None, seqused_k=None, zero_tensors=False,
):  # fmt: skip
    assert dropout_p == 0
    lengths, window = (cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k), (window_size_left, window_size_right)
    return *_forward("fa2", q, k, v, lengths, softmax_scale, causal, window, float(softcap)), None, None


def _flash_attn_varlen_backward(
    dout, q, k, v, out, softmax_lse, dq, dk, dv, cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k, dropout_p,
    softmax_scale, causal, window_size_left, window_size_right, softcap, alibi_slopes, deterministic,
    rng_state=None, zero_tensors=False,
):  # fmt: skip
    assert dropout_p == 0
    lengths, window = (cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k), (window_size_left, window_size_right)
    _backward(dout, q, k, v, out, softmax_lse, (dq, dk, dv), lengths, softmax_scale, causal, window, float(softcap))


def _flash_attn_fwd(
    q, k, v, qv=None, cu_seqlens_q=None, cu_seqlens_k=None, seqused_q=None, seqused_k=None, max_seqlen_q=None,
    max_seqlen_k=None, *, softmax_scale=None, causal=False, softcap=None, window_size_left=None,
    window_size_right=None, return_lse=False,
):  # fmt: skip
    lengths = cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k
    window = _optional(window_size_left, window_size_right)
    out, lse = _forward("fa4", q, k, v, lengths, softmax_scale, causal, window, softcap)
    return out, lse if return_lse else None, None, None, None


def _flash_attn_bwd(
    q, k, v, out, dout, lse, softmax_scale=None, causal=False, softcap=0.0, window_size_left=None,
    window_size_right=None, *, cu_seqlens_q=None, cu_seqlens_k=None, max_seqlen_q=None, max_seqlen_k=None,
    deterministic=False,
):  # fmt: skip
    lengths = cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k
    window = _optional(window_size_left, window_size_right)
    return _backward(dout, q, k, v, out, lse, None, lengths, softmax_scale, causal, window, float(softcap))


def _optional_tensors(names):
    return ", ".join(f"Tensor? {name}=None" for name in names.split())


_MAXIMA = "int? max_seqlen_q=None, int? max_seqlen_k=None"
_MASK = "float? softmax_scale=None, bool is_causal=False, int window_size_left=-1, int window_size_right=-1"
_FA3_SCHEMAS = {
    "fwd": "(Tensor q, Tensor k, Tensor v, "
    f"{_optional_tensors('k_new v_new q_v out cu_seqlens_q cu_seqlens_k cu_seqlens_k_new seqused_q seqused_k')}, "
    f"{_MAXIMA}, {_optional_tensors('page_table kv_batch_idx leftpad_k rotary_cos rotary_sin seqlens_rotary')}, "
    f"{_optional_tensors('q_descale k_descale v_descale')}, {_MASK}, int attention_chunk=0, float softcap=0.0, "
    "bool is_rotary_interleaved=False, Tensor? scheduler_metadata=None, int num_splits=0, bool? pack_gqa=None, "
    "int sm_margin=0) -> (Tensor, Tensor, Tensor, Tensor)",
    "bwd": "(Tensor dout, Tensor q, Tensor k, Tensor v, Tensor out, Tensor softmax_lse, "
    f"{_optional_tensors('dq dk dv cu_seqlens_q cu_seqlens_k seqused_q seqused_k')}, {_MAXIMA}, {_MASK}, "
    "float softcap=0.0, bool deterministic=False, int sm_margin=0) -> ()",
}


def _fa3(name, *values):
    schema = getattr(torch.ops.flash_attn_3, name).default._schema.arguments
    given = {argument.name: argument.default_value for argument in schema}
    given |= zip(given, values, strict=False)

    def take(names):
        return [given[name] for name in names.split()]

    lengths = take("cu_seqlens_q cu_seqlens_k max_seqlen_q max_seqlen_k")
    settings = lengths, *take("softmax_scale is_causal"), take("window_size_left window_size_right"), given["softcap"]
    if name == "fwd":
        return *_forward("fa3", *take("q k v"), *settings), torch.empty(0), torch.empty(0)
    _backward(*take("dout q k v out softmax_lse"), take("dq dk dv"), *settings)
    return None


def _promised(operator, *args, **settings):
    """What the operator's real meta kernel makes of the call."""
    results = operator(*(arg.to("meta") if torch.is_tensor(arg) else arg for arg in args), **settings)
    return [torch.empty_like(result, device="cpu") if torch.is_tensor(result) else result for result in results]


def _filled(promised, results):
    for buffer, result in zip(promised, results, strict=False):
        assert buffer.shape == result.shape
        buffer.copy_(result)
    return tuple(promised)


def _torch_forward(*args, scale, window_size_left=None, window_size_right=None):
    q, k, v, *lengths, dropout, causal, _ = args
    assert dropout == 0
    results = _forward("torch", q, k, v, lengths, scale, causal, _optional(window_size_left, window_size_right))
    return _filled(_promised(torch.ops.aten._flash_attention_forward, *args), results)


def _torch_backward(*args, scale, window_size_left=None, window_size_right=None):
    window = _optional(window_size_left, window_size_right)
    results = _backward(*args[:6], None, args[6:10], scale, args[11], window)
    return _filled(_promised(torch.ops.aten._flash_attention_backward, *args), results)


def _dense(causal, q, k, v, *laid_out_like_q):
    """From cuDNN's [1, H, T, D]. It builds a plan for the shapes and strides of q, k and v alone."""
    assert q.shape[2] == k.shape[2] or not causal  # its mask starts at the top left corner
    assert k.shape[2] > 1
    assert all(tensor.transpose(1, 2).is_contiguous() for tensor in (q, *laid_out_like_q))
    layout = [tensor.stride() for tensor in (q, k, v)]
    assert cudnn_plans.setdefault((q.shape, k.shape, v.shape, causal), layout) == layout
    rows = [tensor[0].transpose(0, 1) for tensor in (q, k, v, *laid_out_like_q)]
    offsets = (torch.tensor([0, tensor.shape[2]], dtype=torch.int32) for tensor in (q, k))
    return rows, (*offsets, q.shape[2], k.shape[2])


def _cudnn_forward(q, k, v, bias, wants_lse, dropout=0.0, causal=False, *, scale):
    assert (bias, wants_lse, dropout) == (None, True, 0)
    rows, lengths = _dense(causal, q, k, v)
    out, lse = _forward("cudnn", *rows, lengths, scale, causal)
    promised = _promised(torch.ops.aten._scaled_dot_product_cudnn_attention, q, k, v, bias, wants_lse, dropout, causal)
    return _filled(promised, [out.transpose(0, 1)[None], lse[None, ..., None]])


def _cudnn_backward(*args, scale):
    dout, q, k, v, out, lse, seed, offset, bias, cum_q, cum_k, max_q, max_k, dropout, causal = args
    assert (seed.dtype, offset.dtype, bias, cum_q, cum_k) == (torch.int64, torch.int64, None, None, None)
    assert (max_q, max_k, dropout, lse.shape) == (q.shape[2], k.shape[2], 0, (*q.shape[:3], 1))
    (*inputs, dout, out), lengths = _dense(causal, q, k, v, dout, out)
    grads = _backward(dout, *inputs, out, lse[0, ..., 0], None, lengths, scale, causal)
    return tuple(grad.transpose(0, 1)[None] for grad in grads)


def _efficient_rows(q, k, v, bias, lengths, dropout, mask_type):
    """From [1, T, H, D]. Also where each block's queries lie."""
    assert (bias, dropout) == (None, 0)
    assert len(q) == len(k) == len(v) == 1
    assert q.shape[2] == k.shape[2] == v.shape[2]  # torch 2.11 has no GQA here
    assert all(stride % 8 == 0 for tensor in (q, k, v) for stride in tensor.stride()[1:3])
    cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k = lengths
    assert max_seqlen_q <= q.shape[1]
    assert max_seqlen_k <= k.shape[1]
    assert mask_type == 0 or (mask_type == 1 and torch.equal(cu_seqlens_q, cu_seqlens_k))  # from the top left corner
    lengths = cu_seqlens_q, cu_seqlens_k, max(max_seqlen_q, 2), max_seqlen_k
    return (q[0], k[0], v[0]), lengths, list(pairwise(cu_seqlens_q.tolist()))


def _efficient_forward(*args, scale):
    q, k, v, bias, *lengths, dropout, mask_type, wants_lse = args
    assert wants_lse
    rows, lengths, blocks = _efficient_rows(q, k, v, bias, lengths, dropout, mask_type)
    out, lse = _forward("efficient", *rows, lengths, scale, mask_type == 1)
    promised = _promised(torch.ops.aten._efficient_attention_forward, *args)
    padded_lse = torch.full_like(promised[1], torch.nan)
    for number, (start, stop) in enumerate(blocks):
        padded_lse[number, :, : stop - start] = lse[:, start:stop]
    return _filled(promised, [out[None], padded_lse])


def _efficient_backward(*args, scale):
    dout, q, k, v, bias, out, *lengths, padded_lse, dropout, seed, offset, mask_type, bias_requires_grad = args
    assert (seed.dtype, offset.dtype, bias_requires_grad) == (torch.int64, torch.int64, False)
    assert out.is_contiguous()  # the kernel works out its strides from its shape
    assert padded_lse.is_contiguous()
    assert padded_lse.shape == (len(lengths[0]) - 1, q.shape[2], -(-lengths[2] // 32) * 32)
    rows, lengths, blocks = _efficient_rows(q, k, v, bias, lengths, dropout, mask_type)
    lse = torch.cat([padded_lse[number, :, : stop - start] for number, (start, stop) in enumerate(blocks)], 1)
    grads = _backward(dout[0], *rows, out[0], lse.contiguous(), None, lengths, scale, mask_type == 1)
    return *(grad[None] for grad in grads), torch.empty(())


class _Program:
    """One of our Triton programs, which test_softcap.py runs for real. Its grid must cover every block."""

    def __init__(self, compute, side):
        self._compute = compute
        self._side = side

    def __getitem__(self, grid):
        def launch(*tensors, cu_seqlens_q, cu_seqlens_k, behind, ahead, scale, softcap, **sizes):
            assert all(tensor.is_contiguous() for tensor in tensors)
            longest = [max(int(bounds.diff().max()), 2) for bounds in (cu_seqlens_q, cu_seqlens_k)]
            assert grid[0] * sizes[("tile_queries", "tile_keys")[self._side]] >= longest[self._side]
            assert grid[1:] == (tensors[self._side].shape[1], len(cu_seqlens_q) - 1)
            window = [-1 if reach >= 2**30 else reach for reach in (behind, ahead)]
            self._compute(*tensors, ((cu_seqlens_q, cu_seqlens_k, *longest), scale, False, window, softcap))

        return launch


def _triton_forward(q, k, v, out, lse, settings):
    result, heads_first_lse = _forward("triton", q, k, v, *settings)
    _filled([out, lse], [result, heads_first_lse.T])


def _triton_query_gradient(q, k, v, out, lse, dout, expected_grad, dq, settings):
    expected_grad.copy_((dout.double() * out).sum(-1))
    dq.copy_(_backward(dout, q, k, v, out, lse.T.contiguous(), None, *settings)[0])


def _triton_key_gradients(q, k, v, lse, dout, expected_grad, dk, dv, settings):
    grads = _backward(dout, q, k, v, dout, lse.T.contiguous(), None, *settings, expected_grad=expected_grad)
    _filled([dk, dv], grads[1:])


_SOFTCAP_PROGRAMS = SimpleNamespace(
    softcap_attention_forward=_Program(_triton_forward, side=0),
    softcap_attention_query_gradient=_Program(_triton_query_gradient, side=0),
    softcap_attention_key_gradients=_Program(_triton_key_gradients, side=1),
)


_MODULES = {
    "flash-attn": ["flash_attn", "flash_attn.flash_attn_interface"],
    "flash-attn-3": ["flash_attn_3", "flash_attn_3._C"],
    "flash-attn-4": ["flash_attn", "flash_attn.cute", "flash_attn.cute.interface"],
}
PACKAGES = tuple(_MODULES)


def write_record(folder, package):
    """The package counts as installed once the folder is on the path."""
    record = folder / f"{package.replace('-', '_')}-1.dist-info"
    record.mkdir()
    (record / "METADATA").write_text(f"Name: {package}\nVersion: 1\n")


def install(monkeypatch, folder, *packages):
    for package in packages:
        write_record(folder, package)
        top, *below = _MODULES[package]
        monkeypatch.setitem(sys.modules, top, ModuleType(top))
        for name in below:
            monkeypatch.setitem(sys.modules, name, sys.modules[__name__])
    monkeypatch.syspath_prepend(folder)


@contextmanager
def cpu_as_card(monkeypatch, capability):
    monkeypatch.setattr(HeadSpec, "capability", capability)
    monkeypatch.setattr(torch.backends.cuda, "can_use_cudnn_attention", lambda call: call.enable_gqa)
    monkeypatch.setattr(torch.backends.cudnn, "version", lambda: 91501)
    monkeypatch.setattr(softcap_kernel, "find_spec", lambda name: name)
    monkeypatch.setitem(sys.modules, softcap_kernel.PROGRAMS, _SOFTCAP_PROGRAMS)
    calls.clear()
    widths.clear()
    cudnn_plans.clear()
    with (
        torch.library._scoped_library("aten", "IMPL") as aten,
        torch.library._scoped_library("flash_attn_3", "DEF") as fa3,
    ):
        aten.impl("_flash_attention_forward", _torch_forward, "CPU")
        aten.impl("_flash_attention_backward", _torch_backward, "CPU")
        aten.impl("_scaled_dot_product_cudnn_attention", _cudnn_forward, "CPU")
        aten.impl("_scaled_dot_product_cudnn_attention_backward", _cudnn_backward, "CPU")
        aten.impl("_efficient_attention_forward", _efficient_forward, "CPU")
        aten.impl("_efficient_attention_backward", _efficient_backward, "CPU")
        for name, schema in _FA3_SCHEMAS.items():
            fa3.define(name + schema)
            fa3.impl(name, lambda *values, name=name: _fa3(name, *values), "CPU")
        yield
