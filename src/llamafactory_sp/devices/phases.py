"""Names for the parts of a step, which a trace of torch's profiler shows around their operators and kernels."""

from contextlib import AbstractContextManager
from typing import Literal

from torch.profiler import record_function

Phase = Literal[
    "loading the batch",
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


def phase(name: Phase) -> AbstractContextManager[object]:
    """Name the work inside this block. It takes a few microseconds of the host, and never waits for the device."""
    return record_function(PREFIX + name)
