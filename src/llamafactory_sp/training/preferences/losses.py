"""The objective of `stage: dpo`: the mean loss of a step's pairs."""

from collections.abc import Callable

import torch
import torch.distributed as dist
from torch import Tensor
from torch.nn import functional

from llamafactory_sp.config.options import PreferenceOptions
from llamafactory_sp.data.shards import Shard
from llamafactory_sp.sharding.world import Group
from llamafactory_sp.training.objective import Forward


def answer_log_probs(shard: Shard, forward: Forward, group: Group) -> Tensor:
    """[pairs, 2], summed over the whole of each answer. Gradients flow into this rank's tokens alone."""
    losses = forward(per_token=True)
    # In float64, as the margin is a small difference between sums over thousands of tokens.
    mine = losses.new_zeros(len(shard["labelled_counts"]), dtype=torch.float64)
    mine = mine.index_add(0, shard["target_sequence"], -losses.double())
    total = mine.detach().clone()
    if group.size > 1 and len(total):
        dist.all_reduce(total, group=group.process_group)
    return (total + (mine - mine.detach())).view(-1, 2)


class Preferences:
    def __init__(self, options: PreferenceOptions, group: Group, reference: Callable[[Shard, Forward], Tensor]) -> None:
        self._options, self._group, self._reference = options, group, reference

    def count(self, shard: Shard) -> int:
        return len(shard["members"]) if self._group.rank == 0 else 0

    def sums(self, shard: Shard, forward: Forward) -> dict[str, Tensor]:
        reference = self._reference(shard, forward) if self._options.needs_reference else 0
        summed = answer_log_probs(shard, forward, self._group)
        figures = judge_pairs(summed, reference, shard["labelled_counts"].view(-1, 2), self._options)
        losses = figures["loss"]
        # Every rank of the group has the same figures, but its own part of the gradient.
        sums = {name: values.detach().sum() / self._group.size for name, values in figures.items()}
        return sums | {"loss": (sums["loss"] + (losses - losses.detach()).sum()).float()}


def judge_pairs(
    summed: Tensor, reference: Tensor | int, lengths: Tensor, options: PreferenceOptions
) -> dict[str, Tensor]:
    """From the answers' summed log-probabilities and lengths, [pairs, 2], to each pair's loss and logged figures."""
    divisor = 1 if options.pref_loss in ("sigmoid", "hinge") else lengths
    log_probs, gains = summed / divisor, (summed - reference) / divisor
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
    """From each answer's log-probability, less the reference's where the loss uses one."""
    beta, margin = options.pref_beta, chosen - rejected
    match options.pref_loss:
        case "hinge":
            return (1 - beta * margin).relu()
        case "ipo":
            return (margin - 1 / (2 * beta)).square()
        case "orpo":
            log_odds = margin - (-chosen.expm1()).log() + (-rejected.expm1()).log()
            return -chosen - beta * functional.logsigmoid(log_odds)
        case "simpo":
            return -functional.logsigmoid(beta * margin - options.simpo_gamma)
    flipped = options.dpo_label_smoothing
    return -(1 - flipped) * functional.logsigmoid(beta * margin) - flipped * functional.logsigmoid(-beta * margin)
