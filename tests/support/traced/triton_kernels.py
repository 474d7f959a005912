"""Triton's kernels on the traced card: ours, and those of flash-linear-attention, Liger and TRL.

The libraries' own Python runs, and allocates what it would on a GPU. Each launch counts as one kernel that reads or
writes each of its tensors once, or does both. Only the arithmetic of attention and of experts' products is counted.
"""

import ast
import inspect
import textwrap
from collections import defaultdict
from functools import cache, partial
from importlib import import_module
from importlib.util import find_spec

import torch

from tests.support.traced import mamba_ssm_double, private_triton
from tests.support.traced.card import values_of
from tests.support.traced.costs import bytes_of, picked_traffic, triton_arithmetic

_BARELY_TOUCHED = {"compute_dh0_kernel": ("dy", "y")}
"""Arguments of which a kernel reads only a few rows."""
_POINTER_MAKERS = ("make_block_ptr", "advance", "multiple_of")


def install(card):
    if not find_spec("triton"):  # as with a build of torch for CPUs
        return
    private_triton.pretend_to_have_a_driver()
    private_triton.replace_launches(partial(_launch, card))
    mamba_ssm_double.install(card)
    if find_spec("fla"):
        import_module("fla.ops")  # once, as it takes seconds


def _launch(card, function, arguments):
    ignored = _BARELY_TOUCHED.get(function.__name__, ())
    tensors = {name: value for name, value in arguments.items() if torch.is_tensor(value) and name not in ignored}
    updated = [tensor for name, tensor in tensors.items() if name in _updated_in_place(function)]
    picked = picked_traffic(function.__name__, arguments)
    whole = [tensor for name, tensor in tensors.items() if name not in picked]
    traffic = bytes_of([*whole, *updated]) + sum(picked.values())
    kind, flops = triton_arithmetic(function.__name__, arguments, values_of)
    card.launch(function.__name__, traffic, list(tensors.values()), kind=kind, flops=flops)


@cache
def _updated_in_place(function):
    """Return the parameters that the kernel's source both loads from and stores to."""
    bases = {name: {name} for name in inspect.signature(function).parameters}

    def bases_of(node):
        """The parameters that a pointer is derived from."""
        if isinstance(node, ast.BinOp):
            return bases_of(node.left) | bases_of(node.right)
        if isinstance(node, ast.Call) and getattr(node.func, "attr", None) in _POINTER_MAKERS and node.args:
            return bases_of(node.args[0])
        return bases.get(getattr(node, "id", None), set())

    nodes = ast.walk(ast.parse(textwrap.dedent(inspect.getsource(function))))
    accessed = defaultdict(set)
    for node in sorted(nodes, key=lambda node: getattr(node, "lineno", 0)):
        if isinstance(node, ast.Assign) and isinstance(node.targets[0], ast.Name):
            bases[node.targets[0].id] = bases_of(node.value)
        elif isinstance(node, ast.Call) and node.args:
            accessed[getattr(node.func, "attr", None)] |= bases_of(node.args[0])
    return accessed["load"] & accessed["store"]
