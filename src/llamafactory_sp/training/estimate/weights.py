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
    trained_in_experts: int = 0
    frozen_in_experts: int = 0
    """How many of the trained and of the frozen values belong to routed experts. Their adapters do not."""

    @classmethod
    def of(cls, parameters: Iterable[nn.Parameter], *, of_experts: Iterable[nn.Parameter] = ()) -> Self:
        """Count the parameters, among which are those `of_experts`."""
        distinct = set(parameters)
        routed = set(of_experts)
        trained = [weight.numel() for weight in distinct if weight.requires_grad]
        every = [weight.numel() for weight in distinct]
        return cls(
            trained=sum(trained),
            frozen=sum(every) - sum(trained),
            largest_trained=max(trained, default=0),
            largest=max(every, default=0),
            trained_in_experts=sum(weight.numel() for weight in routed if weight.requires_grad),
            frozen_in_experts=sum(weight.numel() for weight in routed if not weight.requires_grad),
        )

    @property
    def total(self) -> int:
        return self.trained + self.frozen

    def after(self, earlier: "Weights") -> "Weights":
        """Return these weights together with earlier ones. The largest tensors stay those of these."""
        return self._replace(
            trained=earlier.trained + self.trained,
            frozen=earlier.frozen + self.frozen,
            trained_in_experts=earlier.trained_in_experts + self.trained_in_experts,
            frozen_in_experts=earlier.frozen_in_experts + self.frozen_in_experts,
        )

    def on_one_rank(self, expert_parallel_size: int) -> "Weights":
        """Return the values that one rank computes with."""
        common, own = self.split(expert_parallel_size)
        return common.after(own)

    def split(self, expert_parallel_size: int) -> tuple["Weights", "Weights"]:
        """Return the values that every rank computes with, and those of the experts that are one rank's own."""
        if expert_parallel_size == 1:
            return self, Weights()
        common = Weights(self.trained - self.trained_in_experts, self.frozen - self.frozen_in_experts)
        own = Weights(self.trained_in_experts // expert_parallel_size, self.frozen_in_experts // expert_parallel_size)
        return common, own
