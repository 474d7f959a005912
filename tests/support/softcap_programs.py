"""Runs our Triton attention without a card: under Triton's interpreter, or through its compiler as far as machine code.

Triton reads TRITON_INTERPRET as it is imported, so each use takes a process of its own:

    TRITON_INTERPRET=1 python -m tests.support.softcap_programs interpret
    python -m tests.support.softcap_programs compile 90 256
"""

import json
import re
import subprocess
import sys
import tempfile
from threading import Lock

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

from llamafactory_sp.attention.block_batch import BlockBatch
from llamafactory_sp.attention.kernels import selection, softcap
from llamafactory_sp.attention.kernels.interface import HeadSpec, Qkv, Softmax
from llamafactory_sp.sharding.blocks import Block
from tests.support import attention

_POINTERS = {torch.bfloat16: "*bf16", torch.float32: "*fp32", torch.int32: "*i32"}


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
    HeadSpec.capability = divmod(architecture, 10)
    usage = {}

    def compile_launch(program, *args, grid, warmup, num_warps, num_stages, **settings):
        given = dict(zip(program.arg_names, args, strict=False)) | settings
        constants = {one.name: given[one.name] for one in program.params if one.is_constexpr}
        types = {name: "constexpr" if name in constants else _type_of(given[name]) for name in program.arg_names}
        aligned = {(at,): [["tt.divisibility", 16]] for at, kind in enumerate(types.values()) if "*" in kind}
        compiled = triton.compile(
            ASTSource(program, types, constants, aligned),
            target=GPUTarget("cuda", architecture, 32),
            options={"num_warps": num_warps, "num_stages": num_stages},
        )
        usage[program.__name__] = {
            "shared": compiled.metadata.shared,
            "tensor_memory_columns": compiled.metadata.tmem_size,
            "spilled": _spilled_bytes(compiled.asm["cubin"]),
            "uses_tensor_cores": "mma" in compiled.asm["ptx"],
        }

    triton.JITFunction.run = compile_launch
    inputs = Qkv(*(torch.empty(8, heads, width, dtype=torch.bfloat16) for heads in (16, 8, 8)))
    blocks = BlockBatch([Block(range(8), range(8), causal=True)], torch.device("cpu"))
    kernel = softcap.SoftcapKernel()
    result = kernel.forward(inputs, blocks, Softmax(0.1, 50.0))
    kernel.backward(result.output, inputs, result, blocks, Softmax(0.1, 50.0))
    return usage


def _type_of(argument):
    if torch.is_tensor(argument):
        return _POINTERS[argument.dtype]
    return "fp32" if isinstance(argument, float) else "i32"


def _spilled_bytes(cubin):
    with tempfile.NamedTemporaryFile() as file:
        file.write(cubin)
        file.flush()
        command = [triton.knobs.nvidia.cuobjdump.path, "--dump-resource-usage", file.name]
        report = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    return int(re.search(r"STACK:(\d+)", report)[1])


def compile_for_each(architectures):
    return [(name, width, compile_for(int(name), width)) for name in architectures for width in (128, 256)]


if __name__ == "__main__":
    print(json.dumps(interpret() if sys.argv[1] == "interpret" else compile_for_each(sys.argv[2:])))
