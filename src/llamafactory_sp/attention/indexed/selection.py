"""Chooses the kernels of indexed layers: the fastest that fit the device and the sizes, and pass the self-check."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import TypeVar

import torch

from llamafactory_sp.attention.indexed.cudnn import CudnnSparseKernel
from llamafactory_sp.attention.indexed.interface import NO_PICK, IndexedSpec, ScoreKernel, SparseInputs, SparseKernel
from llamafactory_sp.attention.indexed.shard import PLAIN_SCORES, PLAIN_SPARSE, IndexedKernels
from llamafactory_sp.attention.indexed.triton_kernels import TritonScoreKernel, TritonSparseKernel
from llamafactory_sp.attention.kernels.interface import AttentionResult, accumulator_dtype
from llamafactory_sp.attention.kernels.selection import is_installed
from llamafactory_sp.devices.self_check import passing, require_agreement
from llamafactory_sp.distributed.world import World

KernelT = TypeVar("KernelT", ScoreKernel, SparseKernel)

SCORE_KERNELS: tuple[ScoreKernel, ...] = (TritonScoreKernel(),)
SPARSE_KERNELS: tuple[SparseKernel, ...] = (CudnnSparseKernel(), TritonSparseKernel())
"""The fastest comes first."""


def choose_indexed_kernels(
    preference: str, layers: Sequence[IndexedSpec], dtype: torch.dtype, world: World
) -> IndexedKernels:
    """Return the kernels for these layers. `preference` is the `flash_attn` option. All ranks call this together."""

    def first_to_pass(kernels: Sequence[KernelT], check: Callable[..., None], spec: IndexedSpec) -> KernelT | None:
        if preference == "disabled":
            return None
        for kernel in kernels:
            if preference == "sdpa" and kernel.package:
                continue
            fits_every_rank = all(world.gather(is_installed(kernel.package) and kernel.fits(spec, world.device, dtype)))
            if fits_every_rank and passing({kernel.name: partial(check, kernel, spec, world.device, dtype)}, world):
                return kernel
        return None

    score = first_to_pass(SCORE_KERNELS, check_score_kernel, layers[0]) or PLAIN_SCORES  # all indexers are alike
    sparse = {}
    for spec in layers:
        if spec.heads not in sparse:
            sparse[spec.heads] = first_to_pass(SPARSE_KERNELS, check_sparse_kernel, spec) or PLAIN_SPARSE
    return IndexedKernels(score, sparse)


def check_score_kernel(kernel: ScoreKernel, spec: IndexedSpec, device: torch.device, dtype: torch.dtype) -> None:
    """Raise unless the kernel's scores agree with those of plain torch."""
    query = torch.randn(37, spec.num_index_heads, spec.index_dim, device=device, dtype=dtype)
    weights = torch.randn(37, spec.num_index_heads, device=device, dtype=accumulator_dtype(dtype))
    keys = torch.randn(301, spec.index_dim, device=device, dtype=dtype)
    # Both add up exact products in float32, so the inputs' own rounding excuses no difference.
    require_agreement([kernel.scores(query, weights, keys)], [PLAIN_SCORES.scores(query, weights, keys)], torch.float32)


def check_sparse_kernel(kernel: SparseKernel, spec: IndexedSpec, device: torch.device, dtype: torch.dtype) -> None:
    """Raise unless the kernel agrees with plain torch, for queries with one pick, with all, and with some."""
    shape = spec.heads.shape
    most_picks = spec.rule.most_picks
    num_queries = 19
    num_rows = most_picks + 50
    random = partial(torch.randn, device=device, dtype=dtype)
    picks = torch.rand(num_queries, num_rows, device=device).argsort()[:, :most_picks].int()
    counts = torch.linspace(1, most_picks, num_queries, device=device)[:, None].round()
    picks = picks.masked_fill(torch.arange(most_picks, device=device) >= counts, NO_PICK).contiguous()
    inputs = SparseInputs(
        query=random(num_queries, shape.num_heads, shape.key_dim),
        table=random(num_rows, shape.num_kv_heads, spec.heads.row_width),
        picks=picks,
        longest=most_picks,
        heads=spec.heads,
        scale=shape.key_dim**-0.5,
    )
    result = kernel.forward(inputs)
    expected = PLAIN_SPARSE.forward(inputs)
    require_agreement([result.output, result.lse.exp()], [expected.output, expected.lse.exp()], dtype)

    # As with a sink, the backward pass starts from a result in which something else has about half of the weight.
    merged = AttentionResult((0.5 * expected.output).to(dtype), expected.lse + 0.7)
    dout = random(num_queries, shape.num_heads, shape.value_dim)
    from_earlier_tiles = torch.randn_like(inputs.table, dtype=accumulator_dtype(dtype))

    def gradients(of: SparseKernel) -> list[torch.Tensor]:
        grad_table = from_earlier_tiles.clone()
        grad_query = of.backward(dout, inputs, merged, grad_table)
        return [grad_query, grad_table - from_earlier_tiles]

    require_agreement(gradients(kernel), gradients(PLAIN_SPARSE), dtype)
    if kernel.fallback:
        check_sparse_kernel(kernel.fallback, spec, device, dtype)
