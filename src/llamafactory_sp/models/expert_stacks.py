"""Finding a model's routed experts.

The routed experts of a layer are not modules. They are a few stacks, each a tensor with one matrix for every expert.
"""

from torch import Size, Tensor, nn

STACK_NAMES = ("gate_up_proj", "up_proj", "down_proj")
"""What the experts that we know call their stacks."""


def is_stock_experts(module: nn.Module) -> bool:
    """Return whether transformers' `use_experts_implementation` has decorated the module."""
    return {"has_gate", "has_bias", "has_post_expert_norm", "is_transposed"} <= vars(module).keys()


def is_llama4_experts(module: nn.Module) -> bool:
    return type(module).__name__ == "Llama4TextExperts"


def is_known_experts(module: nn.Module) -> bool:
    """Return whether the module holds experts that our grouped products can run."""
    return is_stock_experts(module) or is_llama4_experts(module)


def whole_shape(weight: Tensor) -> Size:
    """Return a weight's shape. Under ZeRO-3 every weight looks empty."""
    return getattr(weight, "ds_shape", weight.shape)


def expert_stacks(model: nn.Module) -> list[str]:
    """Return the names of the stacks of routed experts, in the model's order."""
    return [
        name
        for name, weight in model.named_parameters()
        if name.split(".")[-2:-1] == ["experts"] and len(whole_shape(weight)) == 3
    ]


def unknown_experts(model: nn.Module) -> list[str]:
    """Return the names of the modules that hold routed experts in a form of their own, as DBRX and JetMoE do."""
    known = tuple(f"{name}." for name, module in model.named_modules() if is_known_experts(module))
    names = []
    for name, module in model.named_modules():
        kind = type(module).__name__
        holds_experts = name.endswith(".experts") or ("Expert" in kind and "Shared" not in kind)
        has_matrices = any(len(whole_shape(weight)) > 1 for weight in module.parameters(recurse=False))
        if holds_experts and has_matrices and not f"{name}.".startswith(known):
            names.append(name)
    return names
