"""Our Triton attention with a softcap, without a card:

TRITON_INTERPRET=1 python -m tests.support.softcap_programs interpret
python -m tests.support.softcap_programs compile 90
"""

import json
import sys
from threading import Lock

import torch

from llamafactory_sp.attention.block_batch import BlockBatch
from llamafactory_sp.attention.kernels import selection, softcap
from llamafactory_sp.attention.kernels.interface import HeadSpec, Qkv, Softmax
from llamafactory_sp.sharding.blocks import Block
from tests.support import attention
from tests.support.triton_programs import compile_launches


class _OneAtATime(softcap.SoftcapKernel):
    """The interpreter keeps its place in the grid in a global, and the ranks of a ring are threads."""

    lock = Lock()

    def forward(self, *args):
        with self.lock:
            return super().forward(*args)

    def backward(self, *args):
        with self.lock:
            return super().backward(*args)


def interpret():
    """Returns the largest error against the textbook, by case. The interpreter has float16, but no bfloat16."""
    HeadSpec.capability = (9, 0)
    kernel = _OneAtATime()
    selection._check(kernel, HeadSpec(torch.device("cpu"), torch.float16, 2, 1, 16, has_softcap=True))
    lengths = [290, 50, 33, 1, 140]
    parents = [None, 0, 0, None, None]
    errors = {}
    for size, window, width, cap in [(1, None, 24, 0.7), (1, 40, 136, 50.0), (2, None, 16, 50.0), (3, 70, 16, 2.0)]:
        problem = attention.random_problem(lengths, 4, 2, width).to(torch.float16)
        plan = attention.make_plan(lengths, size, parents=parents)
        results = attention.ring_in_process(problem, plan, kernel, window=window, softcap=cap)
        expected = attention.textbook(problem, lengths, window, parents, cap)
        errors[f"P={size} window={window} width={width} softcap={cap}"] = attention.relative_errors(results, expected)
    return errors


def compile_for(architecture, width):
    """Returns what each program takes of the card, when launched as for Gemma 2."""
    usage = compile_launches(architecture)
    inputs = Qkv(*(torch.empty(8, heads, width, dtype=torch.bfloat16) for heads in (16, 8, 8)))
    blocks = BlockBatch([Block(range(8), range(8), causal=True)], torch.device("cpu"))
    kernel = softcap.SoftcapKernel()
    result = kernel.forward(inputs, blocks, Softmax(0.1, 50.0))
    kernel.backward(result.output, inputs, result, blocks, Softmax(0.1, 50.0))
    return usage


def compile_for_each(architectures):
    return [(int(name), width, compile_for(int(name), width)) for name in architectures for width in (128, 256)]


if __name__ == "__main__":
    print(json.dumps(interpret() if sys.argv[1] == "interpret" else compile_for_each(sys.argv[2:])))
