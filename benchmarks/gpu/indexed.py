"""Each kernel of indexed attention on one tile of queries, whose picks are scattered over a long sample."""

from functools import partial

import torch

from benchmarks.gpu.attention import seconds
from benchmarks.gpu.setting import DEVICE, K
from llamafactory_sp.attention.indexed.interface import IndexedSpec, PickRule, SparseHeads, SparseInputs
from llamafactory_sp.attention.indexed.selection import SCORE_KERNELS, SPARSE_KERNELS
from llamafactory_sp.attention.indexed.shard import PLAIN_SCORES, PLAIN_SPARSE
from llamafactory_sp.attention.kernels.interface import HeadShape
from llamafactory_sp.attention.kernels.selection import is_installed

MODELS = {
    "DeepSeek-V3.2": IndexedSpec(SparseHeads(HeadShape(128, 1, 576, 512), is_latent=True), PickRule(2 * K), 64, 128),
    "A.X-K2": IndexedSpec(SparseHeads(HeadShape(32, 1, 160, 128), is_latent=True), PickRule(2 * K), 16, 128),
    "Qwen4": IndexedSpec(SparseHeads(HeadShape(16, 2, 256, 256), is_latent=False), PickRule(2 * K, 4), 16, 256),
}
QUERIES = 2 * K
ROWS = 128 * K
random = partial(torch.randn, device=DEVICE, dtype=torch.bfloat16)


def usable(kernels, spec):
    return [kernel for kernel in kernels if is_installed(kernel.package) and kernel.fits(spec, DEVICE, torch.bfloat16)]


def report(work, kernel, operations, function):
    taken = seconds(function)
    print(f"    {work:8} {kernel.name:12} {1e3 * taken:9.2f} ms {operations / taken / 1e12:6.0f} TFLOP/s", flush=True)


def time_attention(spec):
    shape = spec.heads.shape
    most_picks = spec.rule.most_picks
    query = random(QUERIES, shape.num_heads, shape.key_dim)
    table = random(ROWS, shape.num_kv_heads, spec.heads.row_width)
    picks = torch.rand(QUERIES, ROWS, device=DEVICE).topk(most_picks).indices.int()
    inputs = SparseInputs(query, table, picks, most_picks, spec.heads, shape.key_dim**-0.5)
    grad_table = torch.zeros_like(table, dtype=torch.float32)
    one_column = 2 * QUERIES * most_picks * shape.num_heads
    for kernel in usable([*SPARSE_KERNELS, PLAIN_SPARSE], spec):
        result = kernel.forward(inputs)
        backward = partial(kernel.backward, result.output, inputs, result, grad_table)
        report("forward", kernel, one_column * (shape.key_dim + shape.value_dim), partial(kernel.forward, inputs))
        report("backward", kernel, one_column * (3 * shape.key_dim + 2 * shape.value_dim), backward)


def time_scores(spec):
    query = random(QUERIES, spec.num_index_heads, spec.index_dim)
    weights = random(QUERIES, spec.num_index_heads).float()
    keys = random(ROWS // spec.rule.pool_size, spec.index_dim)
    for kernel in usable([*SCORE_KERNELS, PLAIN_SCORES], spec):
        report("scores", kernel, 2 * query.numel() * len(keys), partial(kernel.scores, query, weights, keys))


def indexed():
    for name, spec in MODELS.items():
        print(f"  {name}")
        time_attention(spec)
        time_scores(spec)


PARTS = {"indexed": indexed}
