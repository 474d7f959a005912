"""Runs the recurrent operations on each part of a shard in turn, since every part has a ring of its own."""

from collections.abc import Sequence

from torch import Tensor

from llamafactory_sp.attention.recurrent.arrangement import cat_tokens, split_tokens
from llamafactory_sp.attention.recurrent.delta_rule import DeltaInputs
from llamafactory_sp.attention.recurrent.mamba2 import MambaInputs
from llamafactory_sp.attention.recurrent.shard import ShardRecurrence


class Recurrence:
    """What a recurrent layer calls. `ShardRecurrence` describes the methods.

    The forward pass goes from the widest part to the narrowest, and autograd goes from the narrowest to the widest.
    Either way, all ranks meet their exchanges in the same order.
    """

    def __init__(self, parts: Sequence[ShardRecurrence], lengths: list[int]) -> None:
        """`lengths` has the number of this rank's tokens in each part."""
        self._parts = parts
        self._lengths = lengths

    def convolve(self, parts: Sequence[Tensor], filters: Tensor, bias: Tensor | None, *, silu: bool) -> list[Tensor]:
        outputs = [part.convolve(channels, filters, bias, silu=silu) for part, channels in self._by_part(parts)]
        return [cat_tokens(list(pieces)) for pieces in zip(*outputs, strict=True)]

    def shifted(self, tokens: Tensor, shifts: Sequence[int]) -> list[Tensor]:
        outputs = [part.shifted(own, shifts) for part, (own,) in self._by_part([tokens])]
        return [cat_tokens(list(pieces)) for pieces in zip(*outputs, strict=True)]

    def mamba2(self, inputs: MambaInputs) -> Tensor:
        outputs = []
        for part, (query, key, value, step) in self._by_part([inputs.query, inputs.key, inputs.value, inputs.step]):
            outputs.append(part.mamba2(inputs._replace(query=query, key=key, value=value, step=step)))
        return cat_tokens(outputs)

    def delta_rule(self, inputs: DeltaInputs) -> Tensor:
        return cat_tokens([part.delta_rule(DeltaInputs(*tensors)) for part, tensors in self._by_part(inputs)])

    def _by_part(self, tensors: Sequence[Tensor]) -> list[tuple[ShardRecurrence, Sequence[Tensor]]]:
        """Return each part with its tokens of all the tensors."""
        pieces_by_part = zip(*(split_tokens(tensor, self._lengths) for tensor in tensors), strict=True)
        return list(zip(self._parts, pieces_by_part, strict=True))
