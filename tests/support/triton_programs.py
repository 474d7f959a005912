"""Runs our Triton programs without a card: under Triton's interpreter, or through its compiler as far as machine code.

Triton reads TRITON_INTERPRET as it is imported, so each use takes a process of its own.
"""

import json
import os
import re
import subprocess
import sys
import tempfile

import torch

from llamafactory_sp.attention.kernels.interface import HeadSpec
from tests.support.commands import ROOT

SHARED_KIB = {80: 163, 86: 99, 90: 227, 100: 227}
"""The shared memory of an A100, an A40, an H100 and a B200, by their architecture."""
_POINTERS = {torch.bfloat16: "*bf16", torch.float32: "*fp32", torch.int32: "*i32"}


def report_of(module, *arguments, interprets=False):
    """Returns the JSON that a module of tests/support prints."""
    command = [sys.executable, "-m", f"tests.support.{module}", *map(str, arguments)]
    environment = os.environ | {"TRITON_INTERPRET": str(int(interprets))}
    finished = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True, timeout=600)
    assert finished.returncode == 0, finished.stderr
    return json.loads(finished.stdout)


def compile_launches(architecture):
    """From now on, a launch only compiles. Returns a dict that gets what each program takes of the card."""
    import triton
    from triton.backends.compiler import GPUTarget
    from triton.compiler import ASTSource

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
            "spilled": _spilled_bytes(triton.knobs.nvidia.cuobjdump.path, compiled.asm["cubin"]),
            "uses_tensor_cores": "mma" in compiled.asm["ptx"],
        }

    triton.JITFunction.run = compile_launch
    return usage


def assert_within_the_card(usage, architecture, case):
    for name, program in usage.items():
        where = f"{name} for {case} on sm_{architecture}: {program}"
        assert program["uses_tensor_cores"], where
        assert program["shared"] <= SHARED_KIB[architecture] * 1024, where
        assert program["tensor_memory_columns"] <= 512, where
        assert program["spilled"] <= 256, where


def _type_of(argument):
    if torch.is_tensor(argument):
        return _POINTERS[argument.dtype]
    return "fp32" if isinstance(argument, float) else "i32"


def _spilled_bytes(cuobjdump, cubin):
    with tempfile.NamedTemporaryFile() as file:
        file.write(cubin)
        file.flush()
        command = [cuobjdump, "--dump-resource-usage", file.name]
        report = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    return int(re.search(r"STACK:(\d+)", report)[1])
