"""Each step's loss over all ranks, for the log and for stopping when it is not finite."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor
from transformers import TrainerCallback, TrainerControl, TrainerState, TrainingArguments

from llamafactory_sp.data.batching.packing import Packs
from llamafactory_sp.data.reading.report import LISTED_PROBLEMS
from llamafactory_sp.data.stream.dealing import Stream
from llamafactory_sp.distributed.world import World
from llamafactory_sp.errors import UserError


class LossTracker(TrainerCallback):
    def __init__(self, world: World, packs: Packs | Stream) -> None:
        self._world, self._packs = world, packs
        self._micro_batches: list[tuple[dict[str, Tensor], Sequence[int]]] = []
        self.unlogged: list[dict[str, float]] = []
        """The steps since the last log line. Checkpoints store them, so that resuming changes no logged mean."""

    def add(self, shares: dict[str, Tensor], members: Sequence[int]) -> None:
        """`shares` holds this rank's part of each of the step's figures."""
        self._micro_batches.append(({name: share.detach() for name, share in shares.items()}, members))

    def on_step_end(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: object) -> None:
        micro_batches, self._micro_batches = self._micro_batches, []
        names = list(micro_batches[0][0])
        # One copy from the device serves the whole step.
        by_name = [torch.stack([shares[name] for shares, _ in micro_batches]).double() for name in names]
        totals = self._world.sum(*torch.stack(by_name).sum(dim=1).tolist())
        self.unlogged.append(dict(zip(names, totals, strict=True)))
        if not math.isfinite(loss := self.unlogged[-1]["loss"]):
            mine = [i for shares, members in micro_batches if not shares["loss"].isfinite() for i in members]
            raise UserError(
                f"The loss is {loss} at step {state.global_step}, on {self._describe(mine)}. "
                "The damaged weights were not saved. Check those rows, or lower learning_rate."
            )

    def _describe(self, members: Sequence[int]) -> str:
        """Where these samples come from, and those that the other ranks name."""
        by_rank = self._world.gather({member: self._packs.origin(member) for member in members})
        origins = {member: origin for of_rank in by_rank for member, origin in of_rank.items()}
        places = [f"{name} row {row}" for _, (name, row) in sorted(origins.items())]
        more = len(places) - LISTED_PROBLEMS
        return ", ".join(places[:LISTED_PROBLEMS]) + (f" and {more} more" if more > 0 else "")

    def drain(self) -> dict[str, float]:
        steps, self.unlogged = self.unlogged, []
        return {name: sum(step[name] for step in steps) / len(steps) for name in steps[0]}
