"""Exact sequence-parallel fine-tuning. The names in `__all__` are the whole public API."""

from typing import TYPE_CHECKING, Any

from llamafactory_sp.errors import UserError
from llamafactory_sp.sharding.zigzag import zigzag_merge, zigzag_split

if TYPE_CHECKING:
    from llamafactory_sp.training.run import train

__version__ = "0.1.0"
__all__ = ["UserError", "train", "zigzag_merge", "zigzag_split"]


def __getattr__(name: str) -> Any:
    # Importing torch and transformers takes seconds, which the pure functions and the usage text need not wait for.
    if name == "train":
        from llamafactory_sp.training.run import train

        return train
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
