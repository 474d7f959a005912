"""Adds up what many kernel calls give for a shard's tokens, in few passes over memory.

Adding each ring step's result at once would read and write a float32 total at every step. Here the results are held
back, and one pass adds several of them. In a ring of up to eight ranks, the total may never need float32 at all.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence

from torch import Tensor

from llamafactory_sp.attention.block_batch import Varlen, deepest_overlap
from llamafactory_sp.attention.kernels.interface import accumulator_dtype
from llamafactory_sp.attention.merge import MAX_PARTS, Tensors

MAX_HELD_BYTES = 2**30
"""Once the parts that are held back take this much memory, they are added."""
MAX_ROUNDINGS = 2
"""Rounding a total to 16 bits this often adds little to the kernels' own rounding, and spares a float32 copy of it."""


class RunningTotal:
    """Holds back the parts for the same tokens, so that one pass adds them all.

    The total becomes float32 as soon as parts must be added before the last has come.
    """

    def __init__(self, first: Tensors, add_parts: Callable[[Tensors, Sequence[Tensors]], None]) -> None:
        """Start from `first`, which covers all local tokens, is contiguous, and is written into."""
        self._total = list(first)
        self._add_parts = add_parts
        self._held: dict[Varlen, list[Tensors]] = defaultdict(list)
        self._held_bytes = 0

    def add(self, tokens: Varlen, part: Tensors) -> None:
        """Add a part for some tokens, now or later. No token may occur twice in `tokens`."""
        if len(self._held[tokens]) == MAX_PARTS:
            self._upcast()
            self._add_held(tokens)
        self._held[tokens].append(part)
        self._held_bytes += _bytes_of([part])
        if self._held_bytes >= MAX_HELD_BYTES:
            self._upcast()
            self._add_all_held()

    def finish(self) -> list[Tensor]:
        """Return the total, in float32 if it had to be upcast. This object holds nothing afterwards."""
        if deepest_overlap(self._held) > MAX_ROUNDINGS:
            self._upcast()
        self._add_all_held()
        total = self._total
        self._total = []
        return total

    def _upcast(self) -> None:
        self._total = [tensor.to(accumulator_dtype(tensor.dtype)) for tensor in self._total]

    def _add_all_held(self) -> None:
        for tokens in list(self._held):
            self._add_held(tokens)

    def _add_held(self, tokens: Varlen) -> None:
        parts = self._held.pop(tokens)
        self._held_bytes -= _bytes_of(parts)
        taken = [tokens.take(tensor) for tensor in self._total]
        self._add_parts(taken, parts)
        for tensor, values in zip(self._total, taken, strict=True):
            tokens.put(tensor, values)


def _bytes_of(parts: Iterable[Tensors]) -> int:
    return sum(tensor.nbytes for part in parts for tensor in part)
