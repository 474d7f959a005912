"""Every private name of Triton and of torch's compiler that the tests need. A release that moves one fails here."""

import copy
import threading
from functools import partial
from types import SimpleNamespace
from typing import NamedTuple

import torch

_H100 = {"multiprocessor_count": 132, "max_shared_mem": 232448}


class Compilation(NamedTuple):
    """What the compiler made of one graph."""

    kernels: list["CompiledKernel"]
    traffic: int
    """The bytes that its kernels read and write. A tensor counts once for each kernel."""
    library_calls: int
    """The operators that it left to torch."""


class CompiledKernel(NamedTuple):
    source: str
    ptx: str
    cubin: bytes


def pretend_to_have_a_driver():
    """Triton then says that it compiles for an H100. Libraries ask it as they are imported."""
    import triton
    from triton.backends.compiler import GPUTarget

    driver = SimpleNamespace(
        get_current_target=lambda: GPUTarget("cuda", 90, 32),
        get_current_device=lambda: 0,
        utils=SimpleNamespace(get_device_properties=lambda index: _H100),
    )
    triton.runtime.driver.set_active(driver)


def replace_launches(launch):
    """Every `kernel[grid](...)` becomes `launch(function, arguments by name)`, with no tuning and no compiling."""
    from triton.runtime import Autotuner, Heuristics, JITFunction

    def run(kernel, *args, **named):
        while not isinstance(kernel, JITFunction):
            kernel = kernel.fn
        launch(kernel.fn, dict(zip(kernel.arg_names, args, strict=False)) | named)

    JITFunction.run = Autotuner.run = Heuristics.run = run


def start_interpreter():
    """Make kernels run on the CPU, untuned. Call it in a process that was started with TRITON_INTERPRET=1."""
    from triton.runtime import Autotuner, KernelInterface
    from triton.runtime.interpreter import InterpretedFunction

    stock_run = InterpretedFunction.run
    turn = threading.RLock()

    def with_counters(kernel, *args, **settings):
        kernel.fn.__globals__["range"] = lambda *bounds: list(map(_LoopCounter, range(*bounds)))
        return stock_run(kernel, *args, **settings)

    def in_turn(kernel, grid, *args, **settings):
        """The interpreter keeps a launch's state in globals, so threads that play ranks take turns."""
        with turn:
            return kernel.run(*args, grid=grid, warmup=False, **settings)

    Autotuner._bench = lambda *_, **__: [0.0] * 3
    InterpretedFunction.run = with_counters
    KernelInterface.__getitem__ = lambda kernel, grid: partial(in_turn, kernel, grid)


class _LoopCounter(int):
    """In a compiled kernel it is a tensor, which may be cast. The interpreter would give a plain int."""

    def to(self, dtype):
        import triton.language

        return triton.language.full((), int(self), dtype)


def compile_without_running():
    """Make `torch.compile` build its GPU kernels, and then run the traced graph in their place, as fake tensors need.

    Return a list that gets a `Compilation` for each graph.
    """
    from torch._inductor import compile_fx, config, graph
    from torch._inductor.async_compile import CompiledTritonKernels
    from torch._inductor.codecache import PyCodeCache
    from torch._inductor.runtime import triton_helpers
    from torch._inductor.runtime.triton_heuristics import CachingAutotuner

    compilations = []
    stock_compile = compile_fx.compile_fx
    stock_codegen = graph.GraphLowering.codegen

    def compile_graph(module, *args, **settings):
        PyCodeCache.cache_clear()  # or a kernel that an earlier graph had would go unseen
        CompiledTritonKernels.cache_clear()
        original = copy.deepcopy(module)
        stock_compile(module, *args, **settings)
        return original.forward

    def codegen(lowering):
        code = stock_codegen(lowering)
        library_calls = sum(node.is_extern() for node in lowering.scheduler.nodes)
        compilations.append(Compilation([], lowering.count_bytes()[0], library_calls))
        return code

    def precompile(tuner, *_, **__):
        stages = tuner._precompile_config(tuner.configs[0]).kernel.asm
        compilations[-1].kernels.append(CompiledKernel(tuner.fn.src, stages["ptx"], stages["cubin"]))

    torch.cuda._get_device_properties = torch.cuda.get_device_properties
    # The compiler tells torch's functions apart by identity, and the traced card gives some of them one stand-in.
    torch.cuda._maybe_exchange_device = partial(torch.cuda._maybe_exchange_device)
    torch.accelerator.current_stream = partial(torch.accelerator.current_stream)
    triton_helpers.set_driver_to_gpu = lambda: None
    config.joint_graph_constant_folding = False  # which would compute on the device
    config.fx_graph_cache = False
    torch._functorch.config.enable_autograd_cache = False
    config.use_static_cuda_launcher = config.use_static_triton_launcher = False
    # Torch would give up silently after a few variants of a function, and run it unfused.
    torch._dynamo.config.fail_on_recompile_limit_hit = True
    compile_fx.compile_fx = compile_graph
    graph.GraphLowering.codegen = codegen
    CachingAutotuner.precompile = precompile
    return compilations
