"""Exact sequence-parallel fine-tuning. The names in `__all__` are the whole public API."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from llamafactory_sp.errors import UserError
from llamafactory_sp.sharding.zigzag import zigzag_merge, zigzag_split

if TYPE_CHECKING:
    from llamafactory_sp.library.api import log_probs, parallelize
    from llamafactory_sp.training.run import train

__version__ = "0.1.0"
__all__ = ["UserError", "log_probs", "parallelize", "train", "zigzag_merge", "zigzag_split"]

# Importing torch and transformers takes seconds, which the pure functions and the usage text need not wait for.
_MODULE_OF_LAZY_NAME = {
    "log_probs": "llamafactory_sp.library.api",
    "parallelize": "llamafactory_sp.library.api",
    "train": "llamafactory_sp.training.run",
}


def __getattr__(name: str) -> Any:
    if name not in _MODULE_OF_LAZY_NAME:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(_MODULE_OF_LAZY_NAME[name]), name)
