"""Each step's loss over all ranks, for the log and for stopping when it is not finite."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from llamafactory_sp.data.batching.packing import Packs
from llamafactory_sp.data.reading.report import LISTED_PROBLEMS
from llamafactory_sp.data.stream.dealing import Stream
from llamafactory_sp.distributed.world import World
from llamafactory_sp.errors import UserError


class _MicroBatch(NamedTuple):
    shares: dict[str, Tensor]
    members: Sequence[int]


class LossTracker:
    def __init__(self, world: World, packs: Packs | Stream | None) -> None:
        self._world = world
        self._packs = packs
        self._micro_batches: list[_MicroBatch] = []
        self.unlogged: list[dict[str, float]] = []
        """The steps since the last log line. Checkpoints store them, so that resuming changes no logged mean."""
        self.total_loss = 0.0
        """The sum over the steps that this process has taken."""

    def add(self, shares: dict[str, Tensor], members: Sequence[int]) -> None:
        """Note a micro-batch's part of each of the step's figures on this rank. They stay on the device."""
        detached = {name: share.detach() for name, share in shares.items()}
        self._micro_batches.append(_MicroBatch(detached, members))

    def finish_step(self, step: int) -> None:
        """Add the step's figures up over all ranks, which call this together."""
        micro_batches = self._micro_batches
        self._micro_batches = []
        names = list(micro_batches[0].shares)
        rows = [torch.stack([batch.shares[name] for batch in micro_batches]).double() for name in names]
        own_sums = torch.stack(rows).sum(dim=1).tolist()  # one copy from the device serves the whole step
        figures = dict(zip(names, self._world.sum(*own_sums), strict=True))
        self.unlogged.append(figures)
        self.total_loss += figures["loss"]
        if not math.isfinite(figures["loss"]):
            raise UserError(
                f"The loss is {figures['loss']} at step {step}, on {self._describe_failed(micro_batches)}. "
                "The damaged weights were not saved. Check those rows, or lower learning_rate."
            )

    def drain(self) -> dict[str, float]:
        """Return the means of the unlogged steps, and forget those steps."""
        steps = self.unlogged
        self.unlogged = []
        return {name: sum(step[name] for step in steps) / len(steps) for name in steps[0]}

    def _describe_failed(self, micro_batches: list[_MicroBatch]) -> str:
        """Name the rows of the micro-batches whose loss is not finite, on any rank."""
        assert self._packs is not None
        own_origins: dict[int, tuple[str, int]] = {}
        for batch in micro_batches:
            if not batch.shares["loss"].isfinite():
                own_origins |= {member: self._packs.origin(member) for member in batch.members}
        origins: dict[int, tuple[str, int]] = {}
        for of_rank in self._world.gather(own_origins):
            origins |= of_rank
        places = [f"{dataset} row {row}" for _, (dataset, row) in sorted(origins.items())]
        description = ", ".join(places[:LISTED_PROBLEMS])
        if len(places) > LISTED_PROBLEMS:
            description += f" and {len(places) - LISTED_PROBLEMS} more"
        return description
