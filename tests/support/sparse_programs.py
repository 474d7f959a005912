"""The Triton programs of indexed attention, without a card:

TRITON_INTERPRET=1 python -m tests.support.sparse_programs interpret
python -m tests.support.sparse_programs compile 90:Qwen4 80:DeepSeek-V3.2
"""

import json
import sys

import torch

from llamafactory_sp.attention.indexed.interface import IndexedSpec, PickRule
from llamafactory_sp.attention.indexed.selection import check_score_kernel, check_sparse_kernel
from llamafactory_sp.attention.indexed.triton_kernels import TritonScoreKernel, TritonSparseKernel
from llamafactory_sp.attention.kernels.interface import HeadSpec
from tests.support import sparse
from tests.support.triton_programs import compile_launches

SPARSE = TritonSparseKernel()
SCORES = TritonScoreKernel()


def interpret():
    """Returns the errors against the textbook, by case. The interpreter has float16, but no bfloat16."""
    HeadSpec.capability = (9, 0)
    small = IndexedSpec(sparse.latent(4, 24, 8), PickRule(9, 3), 3, 24)
    check_sparse_kernel(SPARSE, small, torch.device("cpu"), torch.float16)
    check_score_kernel(SCORES, small, torch.device("cpu"), torch.float16)

    # No tile divides the heads and the widths of the last two.
    cases = {name: spec.heads for name, spec in sparse.PUBLISHED.items()}
    cases |= {"odd latent": sparse.latent(70, 40, 8), "odd grouped": sparse.grouped(105, 3, 24, 40)}
    errors = {}
    for name, heads in cases.items():
        errors[name] = sparse.errors_of(SPARSE, sparse.random_inputs(heads, [1, 67], 70, 90, torch.float16))
    narrow = sparse.random_inputs(sparse.grouped(4, 2, 16, 16), [5, 9], 9, 12, torch.float16)
    errors["far rows"] = sparse.errors_of(sparse.AtTheEndOfALargeTable(SPARSE, 2**31), narrow)
    errors["low scores"] = sparse.errors_of(SPARSE, _with_low_scores())
    errors["scores"] = [sparse.score_error_of(SCORES, 70, 5, dim, 300, torch.float16) for dim in (40, 128, 256)]
    return errors


def _with_low_scores():
    """The score of zero that a missing pick has would overflow `exp` beside these."""
    inputs = sparse.random_inputs(sparse.grouped(2, 1, 16, 16), [3, 7], 9, 12, torch.float16)
    inputs.query[..., 0] = -400
    inputs.table[..., 0] = 1
    return inputs


def compile_for(architecture, model):
    """Returns what each program takes of the card, when launched as for a published model."""
    usage = compile_launches(architecture)
    spec = sparse.PUBLISHED[model]
    inputs = sparse.random_inputs(spec.heads, [1], spec.rule.most_picks, 1, torch.bfloat16)
    assert all(kernel.fits(spec, inputs.query.device, torch.bfloat16) for kernel in (SPARSE, SCORES))
    result = SPARSE.forward(inputs)
    SPARSE.backward(result.output, inputs, result, inputs.table.float())
    query = inputs.query.new_empty(1, spec.num_index_heads, spec.index_dim)
    SCORES.scores(query, torch.empty(query.shape[:2]), query[0])
    return usage


def compile_for_each(cases):
    pairs = [case.split(":") for case in cases]
    return [(int(architecture), model, compile_for(int(architecture), model)) for architecture, model in pairs]


if __name__ == "__main__":
    print(json.dumps(interpret() if sys.argv[1] == "interpret" else compile_for_each(sys.argv[2:])))
