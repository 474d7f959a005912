"""Learning from preference pairs. A step's loss is the mean over its pairs."""

from collections.abc import Callable, Iterator
from contextlib import nullcontext
from pathlib import Path
from typing import ClassVar

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from llamafactory_sp.config.options import Options, PreferenceOptions
from llamafactory_sp.data.batching.shards import Shard
from llamafactory_sp.data.conversations.conversation import Pair
from llamafactory_sp.data.prepare import PreparedData
from llamafactory_sp.data.reading.columns import SIDES
from llamafactory_sp.data.reading.layouts import Cells
from llamafactory_sp.data.samples.sample import Sample
from llamafactory_sp.distributed.mesh import CpGroup
from llamafactory_sp.models.anatomy import Model, adapter_off, disable_dropout
from llamafactory_sp.models.loading.description import ModelDescription
from llamafactory_sp.training.setup.layout import Layout
from llamafactory_sp.training.stages.reference import Reference, answer_log_probs, check_reference
from llamafactory_sp.training.stages.stage import Forward, Objective, Stage, StoredReference


class Dpo(Stage):
    name = "dpo"
    takes_pairs = True
    refused_options = (
        "packing",
        "neat_packing",
        "group_by_prefix",
        "train_on_prompt",
        "split_turns",
        "label_smoothing_factor",
        "use_dft_loss",
        "moe_aux_loss_coef",
        "teacher_model",
    )
    own_sections = ("preference",)

    def read(self, cells: Cells) -> Pair:
        return Pair.of(*map(cells.conversation, SIDES))

    def problems(self, options: Options) -> Iterator[str]:
        yield from super().problems(options)
        preference = options.preference
        if preference.dpo_label_smoothing and preference.pref_loss != "sigmoid":
            yield "dpo_label_smoothing needs pref_loss: sigmoid."
        if preference.ref_model and not preference.needs_reference:
            yield f"pref_loss: {preference.pref_loss} uses no reference. Remove ref_model."

    def check(self, options: Options, description: ModelDescription) -> None:
        check_reference(options, description)

    def objective(
        self, options: Options, layout: Layout, data: PreparedData, stored: StoredReference | None
    ) -> Objective:
        reference = Reference(data, options, layout, stored) if options.preference.needs_reference else None
        return Preferences(options.preference, layout.group, reference)

    def stock_count(self, sample: Sample) -> int:
        return 1

    def stock_loss(self, options: Options, model: Model, sample: Sample, loss_of: Callable[[Sample], Tensor]) -> Tensor:
        def log_probs() -> Tensor:
            return -torch.stack([loss_of(half) for half in sample.sequences()])[None]

        reference: Tensor | int = 0
        if options.preference.needs_reference:
            with torch.no_grad(), nullcontext() if options.lora.continued_adapter else adapter_off(model):
                reference = log_probs()
        lengths = torch.tensor([[half.labelled_count for half in sample.sequences()]], device=model.device)
        return float(sample.weight) * judge_pairs(log_probs(), reference, lengths, options.preference)["loss"].sum()


class Preferences(Objective):
    charted: ClassVar = {"rewards/accuracies": "accuracy"}

    def __init__(self, options: PreferenceOptions, group: CpGroup, reference: Reference | None) -> None:
        self._options = options
        self._group = group
        self._reference = reference

    def connect(self, model: Model) -> None:
        disable_dropout(model)
        if self._reference:
            self._reference.connect(model)

    def prepare(self, wrapped: nn.Module) -> None:
        if self._reference:
            self._reference.compute_missing(wrapped)

    def save(self, checkpoint: Path) -> None:
        if self._reference:
            self._reference.save(checkpoint)

    def count(self, shard: Shard) -> int:
        return len(shard.members) if shard.rank == 0 else 0

    def scored_labels(self, shard: Shard) -> np.ndarray:
        """Return the labels of the chosen answers, which are the even sequences."""
        return np.flatnonzero(shard.label_sequences.numpy() % 2 == 0)

    def sums(self, shard: Shard, forward: Forward) -> dict[str, Tensor]:
        reference = self._reference(shard, forward) if self._reference else 0
        summed = answer_log_probs(shard, forward, self._group)
        figures = judge_pairs(summed, reference, shard.labelled_counts.view(-1, 2), self._options)
        losses = figures["loss"] * shard.pair_weights
        figures["loss"] = losses
        # Every rank of the group has the same figures, but its own part of the gradient.
        sums = {name: values.detach().sum() / shard.plan.size for name, values in figures.items()}
        zero_with_gradient = (losses - losses.detach()).sum()
        sums["loss"] = (sums["loss"] + zero_with_gradient).float()
        return sums


def judge_pairs(
    summed: Tensor, reference: Tensor | int, lengths: Tensor, options: PreferenceOptions
) -> dict[str, Tensor]:
    """Return each pair's loss and figures, from its answers' summed log-probabilities and lengths, [pairs, 2]."""
    divisor = 1 if options.pref_loss in ("sigmoid", "hinge", "nca_pair") else lengths
    log_probs = summed / divisor
    gains = (summed - reference) / divisor
    chosen, rejected = (options.pref_beta * gains).unbind(1)
    return {
        "loss": _pair_losses(gains[:, 0], gains[:, 1], options) - options.pref_ftx * summed[:, 0] / lengths[:, 0],
        "rewards/chosen": chosen,
        "rewards/rejected": rejected,
        "rewards/accuracies": (chosen > rejected).double(),
        "rewards/margins": chosen - rejected,
        "logps/chosen": log_probs[:, 0],
        "logps/rejected": log_probs[:, 1],
    }


def _pair_losses(chosen: Tensor, rejected: Tensor, options: PreferenceOptions) -> Tensor:
    """Return each pair's loss, from its answers' log-probabilities less the reference's, if the loss uses one."""
    beta = options.pref_beta
    margin = chosen - rejected
    match options.pref_loss:
        case "hinge":
            return (1 - beta * margin).relu()
        case "nca_pair":
            noise = functional.logsigmoid(-beta * chosen) + functional.logsigmoid(-beta * rejected)
            return -functional.logsigmoid(beta * chosen) - noise / 2
        case "ipo":
            return (margin - 1 / (2 * beta)).square()
        case "orpo":
            log_odds = margin - (-chosen.expm1()).log() + (-rejected.expm1()).log()
            return -chosen - beta * functional.logsigmoid(log_odds)
        case "simpo":
            return -functional.logsigmoid(beta * margin - options.simpo_gamma)
    flipped = options.dpo_label_smoothing
    return -(1 - flipped) * functional.logsigmoid(beta * margin) - flipped * functional.logsigmoid(-beta * margin)
