"""Letting a module that ZeRO-3 gathers as a whole run more than once in a pass, as in a model that loops its layers.

ZeRO-3 reduces such a module's gradients after the backward pass of each call, and fails when it meets a weight twice.
It ignores a weight whose gradient is marked as unfinished.
"""

import torch
from torch import Tensor, nn


def reduce_after_last_call(module: nn.Module) -> None:
    """Mark the module's gradients as unfinished, from each call until autograd has added up those of all calls.

    Every call must use all trained weights of the module.
    """
    trained = [weight for weight in module.parameters() if weight.requires_grad]

    def mark_unfinished(module: nn.Module, inputs: object) -> None:
        if torch.is_grad_enabled():
            for weight in trained:
                vars(weight)["ds_grad_is_ready"] = False

    module.register_forward_pre_hook(mark_unfinished)
    for weight in trained:
        weight.register_post_accumulate_grad_hook(_mark_finished)


def _mark_finished(weight: Tensor) -> None:
    vars(weight)["ds_grad_is_ready"] = True
