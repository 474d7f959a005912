"""Adding one evaluation up: means over the whole data, over each dataset, and by position. No logits are kept."""

from collections import defaultdict
from collections.abc import Iterable

import numpy as np
import torch
from torch import Tensor, nn

from llamafactory_sp.data.batching.packing import Packs
from llamafactory_sp.data.batching.shards import Shard
from llamafactory_sp.models.head import TokenScores
from llamafactory_sp.training.reporting.positions import BUCKET_EDGES, Bucket
from llamafactory_sp.training.setup.layout import Layout
from llamafactory_sp.training.stages.stage import Objective


class Totals:
    def __init__(self) -> None:
        self.sums: dict[str, float] = defaultdict(float)
        self.count = 0
        """The objective's sums, and what they are divided by."""
        self.hits = 0
        self.tokens, self.losses = np.zeros(len(BUCKET_EDGES), int), np.zeros(len(BUCKET_EDGES))
        """These two have an entry for each bucket of positions."""

    @classmethod
    def of(cls, parts: Iterable["Totals"]) -> "Totals":
        whole = cls()
        for part in parts:
            whole.count, whole.hits = whole.count + part.count, whole.hits + part.hits
            whole.tokens, whole.losses = whole.tokens + part.tokens, whole.losses + part.losses
            for name, total in part.sums.items():
                whole.sums[name] += total
        return whole

    def means(self, prefix: str, *, with_accuracy: bool) -> dict[str, float]:
        means = {f"{prefix}_{name}": total / max(self.count, 1) for name, total in self.sums.items()}
        return means | ({f"{prefix}_accuracy": self.hits / max(int(self.tokens.sum()), 1)} if with_accuracy else {})

    def by_position(self) -> list[Bucket]:
        """Those that hold a labelled token."""
        edges, tokens, losses = BUCKET_EDGES, self.tokens.tolist(), self.losses.tolist()
        return [
            Bucket(start=edges[i], stop=edges[i + 1], tokens=count, loss=losses[i] / count)
            for i, count in enumerate(tokens)
            if count
        ]


class Evaluation:
    def __init__(self, packs: Packs, objective: Objective, layout: Layout) -> None:
        self._packs, self._objective, self._layout = packs, objective, layout
        self._own: dict[str, Totals] = defaultdict(Totals)

    @torch.no_grad()
    def add(self, model: nn.Module, shard: Shard) -> None:
        layout, objective, on_device = self._layout, self._objective, shard.to(self._layout.arguments.device)
        passes: list[TokenScores] = []  # a reference model's comes before the trained one's

        def forward(*, per_token: bool = False) -> Tensor:
            passes.append(TokenScores())
            return layout.run_model(model, on_device, per_token=per_token, scores=passes[-1])

        sums = objective.sums(on_device, forward)
        if not shard.members:
            return
        totals = self._own[self._packs.origin(shard.members[0])[0]]
        totals.count += objective.count(shard)
        for name, total in sums.items():
            totals.sums[name] += total.item()
        if len(labels := objective.scored_labels(shard)):
            targets = shard.label_targets[labels]
            losses, hits = (torch.cat(chunks).cpu()[targets] for chunks in (passes[-1].losses, passes[-1].hits))
            buckets = np.searchsorted(BUCKET_EDGES, shard.label_positions[labels], side="right") - 1
            totals.hits += int(hits.sum())
            totals.tokens += np.bincount(buckets, minlength=len(BUCKET_EDGES))
            totals.losses += np.bincount(buckets, losses.double().numpy(), len(BUCKET_EDGES))

    def by_dataset(self) -> dict[str, Totals]:
        """All ranks call this together. A micro-batch counts towards the dataset of its first sample."""
        by_rank = self._layout.world.gather(self._own)
        names = dict.fromkeys(name for own in by_rank for name in own)
        return {name: Totals.of(own[name] for own in by_rank if name in own) for name in names}
