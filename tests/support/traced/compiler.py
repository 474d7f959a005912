"""Compiling for an H100 whatever a traced run hands to `compiled`, as the run itself would."""

import ast
import gc
import importlib
import inspect
import os
import pkgutil
import re
import tempfile
from collections import Counter
from dataclasses import dataclass, field
from typing import NamedTuple

import torch

from tests.support.traced import private, private_triton, runs
from tests.support.traced.costs import bytes_of
from tests.support.traced.server import on_the_card

_TIMEOUT = 900


class Variant(NamedTuple):
    """One compilation of a fused function."""

    function: str
    arguments: str
    step: int
    """The step that needed it, or 0 for the self-checks."""
    one_pass_bytes: int
    """The traffic of reading its inputs and writing its results once."""
    row_bytes: int
    """The size of the last dimension of its widest input."""
    most_elements: int
    outputs: int
    """The number of its results and of the inputs that it writes into."""
    compilation: private_triton.Compilation

    @property
    def most_reads(self):
        """How often a kernel loops over one of its tensors, as it must if a row is too long for the registers."""
        return max(map(_most_reads, self.compilation.kernels))

    @property
    def stored_tensors(self):
        """How many tensors its kernels write. The compiler's count of traffic leaves out a kernel's own scratch."""
        return sum(len(set(re.findall(r"tl\.store\((\w+)", kernel.source))) for kernel in self.compilation.kernels)


def fused_functions():
    """Return the names of all functions in the package that go through `compiled`."""
    return on_the_card(_find_functions)


def compile_run(options, rows, ranks):
    """Return a `Variant` for each time that the run would compile."""
    with tempfile.TemporaryDirectory() as cache:
        return on_the_card(_compile_calls, cache, options, rows, ranks, timeout=_TIMEOUT)


@dataclass(frozen=True)
class _Tensor:
    """All that the compiler may ask of an argument. Arguments with one `storage` number share their memory."""

    dtype: torch.dtype
    shape: tuple
    strides: tuple = field(repr=False)
    offset: int = field(repr=False)
    storage: int = field(repr=False)
    storage_bytes: int = field(repr=False)


class _Call(NamedTuple):
    function: object
    arguments: tuple
    step: int


def _described(arguments):
    storages = {}

    def describe(tensor):
        storage = tensor.untyped_storage()
        number = storages.setdefault(private.storage_id(storage), len(storages))
        return _Tensor(
            tensor.dtype, tuple(tensor.shape), tensor.stride(), tensor.storage_offset(), number, storage.nbytes()
        )

    return private.tree_map_only(torch.Tensor, describe, arguments)


def _rebuilt(arguments):
    storages = {}

    def rebuild(tensor):
        if tensor.storage not in storages:
            count = tensor.storage_bytes // tensor.dtype.itemsize
            storages[tensor.storage] = torch.empty(count, dtype=tensor.dtype, device="cuda")
        return storages[tensor.storage].as_strided(tensor.shape, tensor.strides, tensor.offset)

    return private.tree_map_only(_Tensor, rebuild, arguments)


def _name(function):
    return f"{function.__module__.removeprefix('llamafactory_sp.')}.{function.__qualname__}"


def _find_functions(card):
    import llamafactory_sp
    from llamafactory_sp.devices.compiling import compiled

    for module in pkgutil.walk_packages(llamafactory_sp.__path__, "llamafactory_sp."):
        if not module.name.endswith("__main__"):
            importlib.import_module(module.name)
    wrappers_code = compiled(_name).__code__
    gc.unfreeze()
    functions = [one for one in gc.get_objects() if type(one) is type(_name) and one.__code__ is wrappers_code]
    return {_name(inspect.unwrap(one)) for one in functions if one.__module__.startswith("llamafactory_sp")}


def _record_calls(card, options, rows, ranks):
    """Train on the card, and return the distinct calls of fused functions in their order."""
    from llamafactory_sp.devices import compiling

    calls = {}
    ended_steps = []
    next_step = card.next_step
    as_one_kernel = compiling._optimised

    def counting_steps():
        ended_steps.append(next_step())
        return ended_steps[-1]

    def recording(function):
        def call(*args, **settings):
            arguments = _described((args, settings))
            calls.setdefault((function, repr(arguments)), _Call(function, arguments, len(ended_steps)))
            return as_one_kernel(function)(*args, **settings)

        return call

    card.next_step = counting_steps
    compiling._optimised = recording
    with tempfile.TemporaryDirectory() as folder:
        runs._train(card, runs.DEFAULTS | options | {"output_dir": folder}, rows, ranks, False)
    return list(calls.values())


def _compile_calls(card, cache, options, rows, ranks):
    from llamafactory_sp.devices import compiling

    calls = _record_calls(card, options, rows, ranks)
    os.environ |= {"TORCHINDUCTOR_CACHE_DIR": cache, "TRITON_CACHE_DIR": cache}
    importlib.reload(compiling)  # which brings `torch.compile` back
    compilations = private_triton.compile_without_running()
    variants = []
    with private.FakeTensorMode(allow_non_fake_inputs=True):
        for call in calls:
            args, settings = _rebuilt(call.arguments)
            inputs = private.tensors_in(args, settings)
            result = compiling.compiled(call.function)(*args, **settings)
            written = [tensor for tensor in inputs if private.version_of(tensor)]
            one_pass_bytes = bytes_of(inputs + written + private.tensors_in(result))
            row_bytes = max(tensor.shape[-1] * tensor.itemsize for tensor in inputs if tensor.ndim > 1)
            most_elements = max(tensor.numel() for tensor in inputs)
            outputs = len(written + private.tensors_in(result))
            noted = (_name(call.function), repr(call.arguments), call.step, one_pass_bytes, row_bytes, most_elements)
            variants += [Variant(*noted, outputs, compilation) for compilation in compilations[len(variants) :]]
    return variants


def _most_reads(kernel):
    def pointers_loaded(statements):
        nodes = (node for statement in statements for node in ast.walk(statement))
        loads = (node for node in nodes if isinstance(node, ast.Call) and getattr(node.func, "attr", None) == "load")
        return {name.id for load in loads for name in ast.walk(load.args[0]) if "_ptr" in getattr(name, "id", "")}

    body = ast.parse(kernel.source).body[0].body
    loops = [[statement] for statement in body if isinstance(statement, ast.For)]
    return max(Counter(name for loop in loops for name in pointers_loaded(loop)).values(), default=1)
