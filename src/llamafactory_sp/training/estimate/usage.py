"""The memory in use on one card."""

from typing import NamedTuple


class Usage(NamedTuple):
    """Bytes on one card, by what they hold."""

    weights: float = 0
    """The weights, with their gathered and their 16-bit copies."""
    gradients: float = 0
    """The gradients, with the buffers that reduce them."""
    optimizer: float = 0
    """The optimizer's state, with any float32 master weights."""
    activations: float = 0
    head: float = 0
    ring: float = 0
    """What attention needs beside its inputs and results."""
    workspace: float = 0
    """What a GPU's attention kernel allocates for itself."""

    def plus(self, *others: "Usage") -> "Usage":
        """Add usages, field by field."""
        return Usage._make(map(sum, zip(self, *others, strict=True)))

    @property
    def total(self) -> float:
        return sum(self)
