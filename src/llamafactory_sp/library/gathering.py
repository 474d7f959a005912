"""Bringing the log-probabilities that the ranks of a group have computed to all of them, differentiably."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from llamafactory_sp.data.batching.shards import Shard
from llamafactory_sp.data.samples.sample import IGNORED, Sample
from llamafactory_sp.devices.upload import upload
from llamafactory_sp.distributed.mesh import CpGroup


def gather_log_probs(losses: Tensor, shard: Shard, samples: Sequence[Sample], group: CpGroup) -> list[Tensor]:
    """Turn the losses of this rank's targets into the log-probabilities of each sample's labels.

    The shard is still on the host. Samples that share a start also share targets, so a loss may serve several labels.
    """
    label_counts = [sample.labelled_count for sample in samples]
    own_log_probs = -losses[upload(shard.label_targets, losses.device)]
    own_indices = upload(torch.from_numpy(_label_indices(shard, samples)), losses.device)
    # Each label is scored on one rank and is zero on the others, so the sum over the group rounds nothing.
    all_log_probs = losses.new_zeros(sum(label_counts)).index_copy(0, own_indices, own_log_probs)
    if group.size > 1 and len(all_log_probs):
        all_log_probs = _SumOverGroup.apply(all_log_probs, group.process_group)
    return list(all_log_probs.split(label_counts))


def _label_indices(shard: Shard, samples: Sequence[Sample]) -> np.ndarray:
    """Return where this rank's labels stand among the labels of all samples, laid end to end."""
    sample_starts = np.cumsum([0, *(len(sample.labels) for sample in samples)])[:-1]
    is_labelled = np.concatenate([sample.labels != IGNORED for sample in samples])
    is_labelled[sample_starts] = False  # nothing predicts a sample's first token
    own_tokens = sample_starts[shard.label_sequences.numpy()] + shard.label_positions
    return np.flatnonzero(is_labelled).searchsorted(own_tokens)


class _SumOverGroup(torch.autograd.Function):
    """An all-reduce whose backward pass is an all-reduce too.

    Each of the P ranks computes the same loss, so this rank's tokens get P times their gradient. The average of DDP or
    FSDP2 divides by P again, and adds up the parts of all ranks. That gives the gradient of one device.
    """

    @staticmethod
    def forward(ctx: Any, values: Tensor, group: dist.ProcessGroup) -> Tensor:
        ctx.group = group
        total = values.clone(memory_format=torch.contiguous_format)
        dist.all_reduce(total, group=group)
        return total

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return _SumOverGroup.apply(grad, ctx.group), None
