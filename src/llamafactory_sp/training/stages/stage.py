"""What the rest of a run may ask of a stage. The defaults are those of next-token prediction."""

from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import ClassVar, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from llamafactory_sp.config.options import Options
from llamafactory_sp.data.batching.shards import Shard
from llamafactory_sp.data.prepare import PreparedData
from llamafactory_sp.data.reading.stage import DataStage
from llamafactory_sp.data.samples.sample import Sample
from llamafactory_sp.models.anatomy import Model
from llamafactory_sp.models.loading.description import ModelDescription
from llamafactory_sp.training.setup.layout import Layout

Forward = Callable[..., Tensor]
"""Runs the model on the shard, giving its labels' summed loss, or each target's with `per_token=True`.

With `soft_targets`, the loss is that of distillation.
"""


class StoredReference(NamedTuple):
    """What a resumed run knows of its reference model."""

    log_probs: dict[str, Tensor]
    """Each split's values, under a key that identifies its samples."""
    includes_adapter: bool


class Objective:
    """Turns a shard into this rank's sums, which add up over the ranks of a step."""

    charted: ClassVar[Mapping[str, str]] = {}
    """Those of its figures that are shown and plotted, with their names in trainer_log.jsonl."""

    def connect(self, model: Model) -> None:
        """Take note of the model. Called once it has loaded, and before a checkpoint replaces its weights."""

    def prepare(self, wrapped: nn.Module) -> None:
        """Compute what the steps will need. All ranks call this together, before the first step."""

    def save(self, checkpoint: Path) -> None:
        """Write what a resumed run will need."""

    def count(self, shard: Shard) -> int:
        """Return this rank's part of the number that the step's sums are divided by."""
        return len(shard.label_targets)

    def scored_labels(self, shard: Shard) -> np.ndarray:
        """Return the indices of the labels that count towards the accuracy and the loss by position."""
        return np.arange(len(shard.label_targets))

    def sums(self, shard: Shard, forward: Forward) -> dict[str, Tensor]:
        """Return `loss`, which is differentiated, and any other figures for the log."""
        return {"loss": forward()}


class Stage(DataStage):
    refused_options: tuple[str, ...] = ()
    own_sections: tuple[str, ...] = ()
    """The sections of `Options` that only this stage reads. Under another, a warning names what they set."""

    def problems(self, options: Options) -> Iterator[str]:
        values = options.by_name()
        for name in self.refused_options:
            if values[name]:
                yield f"{name} has no meaning under stage: {self.name}. Remove it."

    def check(self, options: Options, description: ModelDescription) -> None:
        """Refuse what can be told before the data is read."""

    def objective(
        self, options: Options, layout: Layout, data: PreparedData, stored: StoredReference | None
    ) -> Objective:
        """Return what is minimised. All ranks call this together, before the model loads. A new run has no `stored`."""
        return Objective()

    def stock_count(self, sample: Sample) -> int:
        """Return what one whole sample adds to the objective's count, for `verify`."""
        return sample.labelled_count

    def stock_loss(self, options: Options, model: Model, sample: Sample, loss_of: Callable[[Sample], Tensor]) -> Tensor:
        """Return what one whole sample adds to the summed loss, for `verify`. `loss_of` sums a sequence's losses."""
        return torch.stack([loss_of(sequence) for sequence in sample.sequences()]).sum()
