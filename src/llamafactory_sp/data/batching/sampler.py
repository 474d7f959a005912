"""Which packs each group trains on. An optimizer step's packs depend only on the seed and on how many it takes."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise

import numpy as np
from transformers import TrainingArguments


@dataclass(frozen=True, kw_only=True)
class StepSampler:
    lengths: np.ndarray
    """The token count of every pack."""
    batch_size: int
    accumulation: int = 1
    groups: int = 1
    seed: int | None = None
    """None keeps the packs in their order."""
    drop_last: bool = False
    restarts: Sequence[int] = ()
    """Places in the order at which a new step begins, however short the one before it."""

    @property
    def packs_per_step(self) -> int:
        return self.batch_size * self.accumulation * self.groups

    @property
    def steps_per_epoch(self) -> int:
        return sum(len(starts) for starts, _ in self._runs())

    def _runs(self) -> Iterator[tuple[range, int]]:
        """Yield, for each stretch between two restarts, where its steps start and where the last one stops."""
        min_packs = self.packs_per_step if self.drop_last else 1
        for start, stop in pairwise([0, *self.restarts, len(self.lengths)]):
            yield range(start, stop - min_packs + 1, self.packs_per_step), stop

    def total_steps(self, trainer: TrainingArguments) -> int:
        if trainer.max_steps > 0:
            return trainer.max_steps
        return math.ceil(trainer.num_train_epochs * self.steps_per_epoch)

    def steps(self, epoch: int) -> Iterator[np.ndarray]:
        """Yield the packs of each optimizer step of that epoch, for all groups together."""
        count = len(self.lengths)
        order = np.arange(count) if self.seed is None else np.random.default_rng([self.seed, epoch]).permutation(count)
        for starts, stop in self._runs():
            yield from (order[start : min(start + self.packs_per_step, stop)] for start in starts)

    def lots(self, packs: np.ndarray) -> list[list[list[int]]]:
        """Return the packs of a step that each fixed group gets in each micro-batch: [accumulation][groups].

        A short last step may leave some of them empty.
        """
        num_lots = self.accumulation * self.groups
        lots: list[list[int]] = [[] for _ in range(num_lots)]
        # Longest first, dealt back and forth, so that groups working at the same time have similar loads.
        longest_first = packs[np.argsort(-self.lengths[packs], kind="stable")]
        for number, pack in enumerate(longest_first.tolist()):
            lap, lot = divmod(number, num_lots)
            lots[num_lots - 1 - lot if lap % 2 else lot].append(pack)
        return [lots[start : start + self.groups] for start in range(0, num_lots, self.groups)]


def order_seed(trainer: TrainingArguments) -> int:
    return trainer.seed if trainer.data_seed is None else trainer.data_seed


def training_sampler(lengths: np.ndarray, trainer: TrainingArguments, groups: int, *, shuffles: bool) -> StepSampler:
    return StepSampler(
        lengths=lengths,
        batch_size=trainer.per_device_train_batch_size,
        accumulation=trainer.gradient_accumulation_steps,
        groups=groups,
        seed=order_seed(trainer) if shuffles else None,
        drop_last=trainer.dataloader_drop_last,
    )
