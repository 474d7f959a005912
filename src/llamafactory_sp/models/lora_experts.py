"""Routed experts are one tensor a layer and no modules, so LoRA takes them by other settings."""

from collections.abc import Sequence

from torch import nn

from llamafactory_sp.errors import UserError

_PARTS = {"gate_up_proj": (("gate_proj", "up_proj"), ("w1", "w3")), "down_proj": (("w2",),)}
"""The linear layers that each tensor was made from."""


def expert_tensors(model: nn.Module) -> set[str]:
    steps = (name.split(".")[-2:] for name, _ in model.named_parameters())
    return {name[-1] for name in steps if name[0] == "experts"}


def expert_targets(model: nn.Module, wanted: Sequence[str]) -> dict[str, tuple[str, ...]]:
    """By each expert tensor that `wanted` names, the names that do."""
    targets = {}
    for tensor in sorted(expert_tensors(model)):
        for parts in ((tensor,), (f"experts.{tensor}",), *_PARTS.get(tensor, ())):
            if set(parts) <= set(wanted):
                targets[tensor] = parts
            elif set(parts) & set(wanted):
                raise UserError(
                    f"The experts hold {' and '.join(parts)} as one tensor. Name both under lora_target, or neither."
                )
    return targets
