"""Names for the parts of a step, which a trace of torch's profiler shows around their operators and kernels."""

from typing import Literal

from torch.profiler import record_function

Phase = Literal[
    "loading the batch",
    "teacher",
    "vision tower",
    "forward",
    "attention",
    "attention backward",
    "ring",
    "head",
    "backward",
    "recomputation",
    "optimizer step",
]
PREFIX = "llamafactory_sp: "


def phase(name: Phase) -> record_function:
    """Name the work inside a block or a function. It costs the host microseconds, and never waits for the device."""
    return record_function(PREFIX + name)
