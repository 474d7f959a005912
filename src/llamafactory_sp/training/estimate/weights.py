"""Counts of a model's weights, or of a part of them."""

from collections.abc import Iterable
from typing import NamedTuple, Self

from torch import nn


class Weights(NamedTuple):
    """The numbers of trained and frozen values."""

    trained: int = 0
    frozen: int = 0
    largest_trained: int = 0
    """The size of the largest trained tensor."""
    largest: int = 0
    """The size of the largest tensor."""

    @classmethod
    def of(cls, parameters: Iterable[nn.Parameter]) -> Self:
        distinct = set(parameters)
        trained = [weight.numel() for weight in distinct if weight.requires_grad]
        every = [weight.numel() for weight in distinct]
        return cls(
            trained=sum(trained),
            frozen=sum(every) - sum(trained),
            largest_trained=max(trained, default=0),
            largest=max(every, default=0),
        )

    @property
    def total(self) -> int:
        return self.trained + self.frozen
