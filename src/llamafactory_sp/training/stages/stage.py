"""What the rest of a run may ask of a stage. The defaults are those of next-token prediction."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import ClassVar

import numpy as np
import torch
from torch import Tensor
from transformers import Trainer, TrainerCallback

from llamafactory_sp.config.options import Options
from llamafactory_sp.data.batching.shards import Shard
from llamafactory_sp.data.prepare import PreparedData
from llamafactory_sp.data.reading.stage import DataStage
from llamafactory_sp.data.samples.sample import Sample
from llamafactory_sp.models.anatomy import Model
from llamafactory_sp.models.loading.description import ModelDescription
from llamafactory_sp.training.setup.layout import Layout

Forward = Callable[..., Tensor]
"""Runs the model on the shard, giving its labels' summed loss, or each target's with `per_token=True`."""


class Objective:
    """Turns a shard into this rank's sums, which add up over the ranks of a step."""

    callbacks: Sequence[TrainerCallback] = ()

    def connect(self, trainer: Trainer) -> None:
        """Once the model has loaded."""

    def save(self, checkpoint: Path) -> None:
        """What a resumed run will need."""

    def count(self, shard: Shard) -> int:
        """This rank's part of the number that the step's sums are divided by."""
        return len(shard.label_targets)

    def scored_labels(self, shard: Shard) -> np.ndarray:
        """The indices of those that count towards the accuracy and the loss by position."""
        return np.arange(len(shard.label_targets))

    def sums(self, shard: Shard, forward: Forward) -> dict[str, Tensor]:
        """`loss`, which is differentiated, and any other figures for the log."""
        return {"loss": forward()}


class Stage(DataStage):
    refused_options: tuple[str, ...] = ()
    own_sections: tuple[str, ...] = ()
    """Of `Options`. Under another stage they are pointed out as having no effect."""
    charted: ClassVar[Mapping[str, str]] = {}
    """Figures of the objective to plot, with their names in trainer_log.jsonl."""

    def problems(self, options: Options) -> Iterator[str]:
        values = options.by_name()
        return (
            f"{name} has no meaning under stage: {self.name}. Remove it."
            for name in self.refused_options
            if values[name]
        )

    def check(self, options: Options, description: ModelDescription) -> None:
        """Refuses what can be told before the data is read."""

    def objective(self, options: Options, layout: Layout, data: PreparedData, resumed: Path | None) -> Objective:
        """All ranks call this together, before the model loads."""
        return Objective()

    def stock_count(self, sample: Sample) -> int:
        return sample.labelled_count

    def stock_loss(self, options: Options, model: Model, sample: Sample, loss_of: Callable[[Sample], Tensor]) -> Tensor:
        """These two state the objective for one whole sample, for `verify`. `loss_of` sums a sequence's losses."""
        return torch.stack([loss_of(sequence) for sequence in sample.sequences()]).sum()
