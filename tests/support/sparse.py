"""Problems for the kernels of indexed attention, and their answers by the textbook."""

import torch

from llamafactory_sp.attention.indexed.interface import NO_PICK, IndexedSpec, PickRule, SparseHeads, SparseInputs
from llamafactory_sp.attention.kernels.interface import HeadShape


def latent(num_heads, latent_dim, rotated_dim):
    return SparseHeads(HeadShape(num_heads, 1, latent_dim + rotated_dim, latent_dim), is_latent=True)


def grouped(num_heads, num_kv_heads, key_dim, value_dim):
    return SparseHeads(HeadShape(num_heads, num_kv_heads, key_dim, value_dim), is_latent=False)


PUBLISHED = {
    "DeepSeek-V3.2": IndexedSpec(latent(128, 512, 64), PickRule(2048), 64, 128),
    "GLM-5.3": IndexedSpec(latent(64, 512, 0), PickRule(2048, 16), 32, 128),
    "Hy4": IndexedSpec(latent(32, 512, 64), PickRule(2048), 16, 128),
    "A.X-K2": IndexedSpec(latent(32, 128, 32), PickRule(2048), 16, 128),
    "Qwen4": IndexedSpec(grouped(16, 2, 256, 256), PickRule(2048, 4), 16, 256),
}


def random_inputs(heads, counts, most_picks, num_rows, dtype, device="cpu"):
    """Returns one query for each count of real picks."""
    torch.manual_seed(0)
    shape = heads.shape
    query = torch.randn(len(counts), shape.num_heads, shape.key_dim, device=device).to(dtype)
    table = torch.randn(num_rows, shape.num_kv_heads, heads.row_width, device=device).to(dtype)
    picks = torch.full((len(counts), most_picks), NO_PICK, dtype=torch.int32)
    for own_picks, count in zip(picks, counts, strict=True):
        own_picks[:count] = torch.randperm(num_rows)[:count]
    return SparseInputs(query, table, picks.to(device), max(counts), heads, shape.key_dim**-0.5)


class AtTheEndOfALargeTable:
    """Gives a kernel the same problem after this many other values, whose pages are left untouched."""

    def __init__(self, kernel, values_before):
        self._kernel = kernel
        self._values_before = values_before

    def forward(self, inputs):
        return self._kernel.forward(self._moved(inputs))

    def backward(self, dout, inputs, merged, grad_table):
        large_grad = self._at_the_end(grad_table)
        grad_query = self._kernel.backward(dout, self._moved(inputs), merged, large_grad)
        grad_table.copy_(large_grad[-len(grad_table) :])
        return grad_query

    def _moved(self, inputs):
        table = self._at_the_end(inputs.table)
        picks = torch.where(inputs.picks == NO_PICK, NO_PICK, inputs.picks + len(table) - len(inputs.table))
        return inputs._replace(table=table, picks=picks)

    def _at_the_end(self, rows):
        large = rows.new_empty(self._values_before // rows[0].numel() + len(rows), *rows.shape[1:])
        large[-len(rows) :] = rows
        return large


def errors_of(kernel, inputs):
    """Returns the relative errors of the output, the log-sum-exp and both gradients, against autograd in float64."""
    result = kernel.forward(inputs)
    dout = torch.randn_like(result.output)
    grad_table = torch.zeros_like(inputs.table, dtype=result.lse.dtype)
    grad_query = kernel.backward(dout, inputs, result, grad_table)
    pairs = zip([*result, grad_query, grad_table], _textbook(inputs, dout), strict=True)
    return [relative_error(ours, expected) for ours, expected in pairs]


def score_error_of(kernel, num_queries, num_heads, index_dim, num_keys, dtype, device="cpu"):
    query = torch.randn(num_queries, num_heads, index_dim, device=device).to(dtype)
    weights = torch.randn(num_queries, num_heads, device=device)
    keys = torch.randn(num_keys, index_dim, device=device).to(dtype)
    weights[0] = 0
    scores = kernel.scores(query, weights, keys)
    assert (scores[0].diff() > 0).all(), "the later key must win a tie"
    by_head = torch.einsum("thd,nd->thn", query.double(), keys.double()).relu()
    return relative_error(scores, torch.einsum("th,thn->tn", weights.double(), by_head))


def relative_error(ours, expected):
    return ((ours - expected).norm() / expected.norm()).item()


def _textbook(inputs, dout):
    """Dense attention under the mask of the picks."""
    shape = inputs.heads.shape
    query, table = (tensor.double().requires_grad_() for tensor in inputs[:2])
    by_kv_head = query.unflatten(1, (shape.num_kv_heads, -1))
    scores = torch.einsum("tkgd,nkd->tkgn", by_kv_head, table[..., : shape.key_dim]) * inputs.scale
    rows = torch.arange(len(table), device=table.device)
    is_picked = torch.stack([torch.isin(rows, own_picks) for own_picks in inputs.picks])
    scores = scores.masked_fill(~is_picked[:, None, None], -torch.inf)
    values = table[..., : shape.value_dim] if inputs.heads.is_latent else table[..., shape.key_dim :]
    output = torch.einsum("tkgn,nkd->tkgd", scores.softmax(-1), values).flatten(1, 2)
    return [output, scores.logsumexp(-1).flatten(1), *torch.autograd.grad(output, [query, table], dout.double())]
