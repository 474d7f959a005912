"""What a run minimises. An objective turns a shard into this rank's sums, which add up over the ranks of a step."""

from collections.abc import Callable
from typing import Protocol

from torch import Tensor

from llamafactory_sp.data.shards import Shard

Forward = Callable[..., Tensor]
"""Runs the model on the shard, giving its labelled tokens' summed loss, or each one's with `per_token=True`."""


class Objective(Protocol):
    def count(self, shard: Shard) -> int:
        """This rank's part of the number that the step's sums are divided by."""
        ...

    def sums(self, shard: Shard, forward: Forward) -> dict[str, Tensor]:
        """`loss`, which is differentiated, and any other figures for the log."""
        ...


class NextToken:
    """Supervised fine-tuning and pre-training."""

    def count(self, shard: Shard) -> int:
        return len(shard["targets"])

    def sums(self, shard: Shard, forward: Forward) -> dict[str, Tensor]:
        return {"loss": forward()}
