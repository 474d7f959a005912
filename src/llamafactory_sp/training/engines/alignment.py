"""Keeping the experts' weights at an address that a GPU's grouped matrix product accepts.

ZeRO lays weights end to end in one buffer, so a weight of an odd size shifts all that follow it. Padding the buffer
would change the layout of checkpoints, and not every optimizer of DeepSpeed's can do it. So a shifted stack of experts
is copied for the length of a call instead. Where every size is a multiple of 8, as is usual, nothing is copied.
"""

from torch import Tensor, nn

ALIGNMENT_BYTES = 16


def align_experts(model: nn.Module) -> None:
    """Call this once the engine has wrapped the model, so that our hooks run after those that gather the weights."""
    for name, module in model.named_modules():
        is_trained = any(weight.requires_grad for weight in module.parameters(recurse=False))
        if name.endswith(".experts") and is_trained:
            module.register_forward_pre_hook(_shadow_shifted_weights)
            module.register_forward_hook(_drop_copies, always_call=True)


def _is_shifted(weight: Tensor) -> bool:
    # Every allocation starts on a multiple of the alignment.
    return int(weight.storage_offset()) * weight.element_size() % ALIGNMENT_BYTES != 0


def _shadow_shifted_weights(module: nn.Module, inputs: object) -> None:
    for name, weight in module.named_parameters(recurse=False):
        if _is_shifted(weight):
            vars(module)[name] = weight.clone()  # Python finds this before the parameter, which gets its gradient


def _drop_copies(module: nn.Module, inputs: object, output: object) -> None:
    for name, _ in module.named_parameters(recurse=False):
        vars(module).pop(name, None)
