"""Every private name of Triton and of torch's compiler that the tests need. A release that moves one fails here."""

import os
from types import SimpleNamespace

_H100 = {"multiprocessor_count": 132, "max_shared_mem": 232448}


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
    """Kernels that are defined from now on run on the CPU, with the first configuration that their tuner offers."""
    os.environ["TRITON_INTERPRET"] = "1"
    import triton

    triton.runtime.Autotuner._bench = lambda *_, **__: [0.0] * 3
