"""Adding one evaluation up: means over the whole data, over each dataset, and by position. No logits are kept."""

import time
from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from transformers.trainer_utils import speed_metrics

from llamafactory_sp.data.batching.packing import Packs
from llamafactory_sp.data.batching.shards import Shard
from llamafactory_sp.errors import UserError
from llamafactory_sp.models.head import SoftTargets, TokenScores
from llamafactory_sp.training.engines.prepared import PreparedModel
from llamafactory_sp.training.feeding import Feeder
from llamafactory_sp.training.reporting.callbacks import Callbacks
from llamafactory_sp.training.reporting.positions import BUCKET_EDGES, Bucket, by_step, write_positions
from llamafactory_sp.training.reporting.progress import progress_bar
from llamafactory_sp.training.setup.layout import Layout
from llamafactory_sp.training.stages.stage import Objective


class LabelScores(NamedTuple):
    """An entry for each label that this rank has scored in a micro-batch. The rows' weights play no part in them."""

    sequences: np.ndarray
    positions: np.ndarray
    token_ids: np.ndarray
    hits: np.ndarray
    """Whether the model found the token the most likely."""
    figures: dict[str, np.ndarray]
    """The cross-entropy as `loss`, and under distillation the `divergence` from the teacher."""


class ScoredShard(NamedTuple):
    """The results of a pass without gradients. They are still on the device, which may not have finished them."""

    shard: Shard
    sums: dict[str, Tensor]
    scores: TokenScores

    def labels(self) -> LabelScores:
        """Wait for the device, and return the scores of each label."""
        shard = self.shard
        targets = shard.label_targets.numpy()

        def of_labels(chunks: list[Tensor]) -> np.ndarray:
            return torch.cat(chunks).cpu().numpy()[targets] if chunks else np.zeros(0)

        figures = {"loss": of_labels(self.scores.losses)}
        if self.scores.divergences:
            figures["divergence"] = of_labels(self.scores.divergences)
        return LabelScores(
            sequences=shard.label_sequences.numpy(),
            positions=shard.label_positions,
            token_ids=shard.targets.numpy()[targets],
            hits=of_labels(self.scores.hits),
            figures=figures,
        )


@torch.no_grad()
def score_shard(shard: Shard, prepared: PreparedModel, objective: Objective, layout: Layout) -> ScoredShard:
    """Run the objective on a shard that is on the host. All ranks call this together."""
    on_device = shard.to(layout.arguments.device)
    passes: list[TokenScores] = []

    def forward(*, per_token: bool = False, soft_targets: SoftTargets | None = None) -> Tensor:
        passes.append(TokenScores())
        return layout.run_model(
            prepared.evaluated, on_device, per_token=per_token, scores=passes[-1], soft_targets=soft_targets
        )

    sums = objective.sums(on_device, forward)
    return ScoredShard(shard, sums, passes[-1])  # a reference model's pass comes before the trained model's


class Totals:
    """Sums over some of the evaluation's samples."""

    def __init__(self) -> None:
        self.sums: dict[str, float] = defaultdict(float)
        """The objective's sums, by name."""
        self.count = 0
        """What the objective's sums are divided by."""
        self.hits = 0
        """The labelled tokens that the model found the most likely."""
        self.tokens = np.zeros(len(BUCKET_EDGES), int)
        """The labelled tokens in each bucket of positions."""
        self.losses = np.zeros(len(BUCKET_EDGES))
        """Their summed loss in each bucket."""

    @classmethod
    def of(cls, parts: Iterable["Totals"]) -> "Totals":
        whole = cls()
        for part in parts:
            whole.count += part.count
            whole.hits += part.hits
            whole.tokens += part.tokens
            whole.losses += part.losses
            for name, total in part.sums.items():
                whole.sums[name] += total
        return whole

    def means(self, prefix: str, *, with_accuracy: bool) -> dict[str, float]:
        means = {f"{prefix}_{name}": total / max(self.count, 1) for name, total in self.sums.items()}
        if with_accuracy:
            means[f"{prefix}_accuracy"] = self.hits / max(int(self.tokens.sum()), 1)
        return means

    def by_position(self) -> list[Bucket]:
        """Return the buckets that hold a labelled token."""
        buckets = []
        for index in np.flatnonzero(self.tokens):
            tokens = int(self.tokens[index])
            loss = float(self.losses[index]) / tokens
            buckets.append(Bucket(start=BUCKET_EDGES[index], stop=BUCKET_EDGES[index + 1], tokens=tokens, loss=loss))
        return buckets


class Evaluator:
    """Runs the model over the evaluation's packs. All ranks call each method together."""

    def __init__(
        self,
        packs: Packs | None,
        *,
        prepared: PreparedModel,
        objective: Objective,
        layout: Layout,
        feeder: Feeder,
        callbacks: Callbacks,
        with_accuracy: bool,
    ) -> None:
        self._packs = packs
        self._prepared = prepared
        self._objective = objective
        self._layout = layout
        self._feeder = feeder
        self._callbacks = callbacks
        self._with_accuracy = with_accuracy

    @property
    def packs(self) -> Packs:
        if self._packs is None:
            raise UserError("A callback asked for an evaluation, but there is no data. Set val_size or eval_dataset.")
        return self._packs

    def evaluate(self) -> dict[str, float]:
        """Return the means over the whole data and over each dataset, and record the loss by position."""
        start_time = time.time()
        by_dataset = self._totals_by_dataset()
        whole = Totals.of(by_dataset.values())
        metrics = whole.means("eval", with_accuracy=self._with_accuracy)
        for name in self.packs.datasets:
            metrics |= by_dataset[name].means(f"eval_{name}", with_accuracy=self._with_accuracy)
        steps = self._layout.sampler(self.packs, "eval").steps_per_epoch
        metrics |= speed_metrics("eval", start_time, num_samples=len(self.packs.samples.lengths), num_steps=steps)
        if self._prepared.preparation_seconds is not None:
            metrics["eval_model_preparation_time"] = self._prepared.preparation_seconds

        state = self._callbacks.state
        arguments = self._layout.arguments
        by_step(state)[str(state.global_step)] = whole.by_position()
        if arguments.should_save:
            write_positions(state, state.global_step, Path(arguments.output_dir or ""))
        return metrics

    def _totals_by_dataset(self) -> dict[str, Totals]:
        """Return all ranks' totals, and write nothing. A micro-batch counts towards the dataset of its first sample."""
        loader = self._layout.loader(self.packs, "eval")
        self._callbacks.handler.eval_dataloader = loader
        self._prepared.set_training(False)
        own: dict[str, Totals] = defaultdict(Totals)
        with progress_bar("Evaluating", len(loader), self._layout.arguments) as bar:
            for loaded in loader:
                (shard,) = self._feeder.agree_on([loaded])
                self._add_shard(shard, own)
                self._callbacks.fire("on_prediction_step")
                bar.update()

        parts: dict[str, list[Totals]] = defaultdict(list)
        for of_rank in self._layout.world.gather(own):
            for name, totals in of_rank.items():
                parts[name].append(totals)
        return {name: Totals.of(of_dataset) for name, of_dataset in parts.items()}

    def _add_shard(self, shard: Shard, by_dataset: dict[str, Totals]) -> None:
        scored = score_shard(shard, self._prepared, self._objective, self._layout)
        if not shard.members:
            return
        dataset, _ = self.packs.origin(shard.members[0])
        totals = by_dataset[dataset]
        totals.count += self._objective.count(shard)
        for name, total in scored.sums.items():
            totals.sums[name] += total.item()

        labels = scored.labels()
        counted = self._objective.scored_labels(shard)
        buckets = np.searchsorted(BUCKET_EDGES, labels.positions[counted], side="right") - 1
        totals.hits += int(labels.hits[counted].sum())
        totals.tokens += np.bincount(buckets, minlength=len(BUCKET_EDGES))
        totals.losses += np.bincount(buckets, labels.figures["loss"][counted], len(BUCKET_EDGES))
