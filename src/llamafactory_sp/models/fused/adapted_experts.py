"""Running adapted or quantised experts on our grouped products, whether the other work is fused or not.

PEFT's own code merges the adapter into a copy of all experts for every call, and cannot read quantised ones.
PEFT wraps a module of experts once for each adapted stack. Here each wrapper only hands its matrices inwards.
"""

from functools import partial
from typing import cast

from peft.tuners.lora import ParamWrapper
from torch import Tensor, nn

from llamafactory_sp.models.expert_stacks import STACK_NAMES, is_known_experts, is_llama4_experts
from llamafactory_sp.models.fused.experts import NO_ADAPTERS, Adapters, experts_forward
from llamafactory_sp.models.fused.grouped_product import LowRank
from llamafactory_sp.models.fused.llama4_experts import llama4_experts_forward
from llamafactory_sp.models.packed_stacks import PackedStack


def group_adapted_experts(model: nn.Module, *, is_fused: bool) -> bool:
    """Give adapted and quantised experts our `forward`. Return whether the model has any."""
    chosen = {module for module in model.modules() if _is_quantised(module)}
    for wrapper in _wrappers(model):
        vars(wrapper)["forward"] = partial(_wrapper_forward, wrapper)
        chosen.add(wrapper.get_base_layer())
    for experts in chosen:
        make_forward = llama4_experts_forward if is_llama4_experts(experts) else experts_forward
        vars(experts)["forward"] = make_forward(experts, is_fused=is_fused)
    return bool(chosen)


def outermost_wrappers(model: nn.Module) -> list[nn.Module]:
    """Return the modules that hold adapted experts with their adapters. They read weights without calling children."""
    wrappers = _wrappers(model)
    inner = {wrapper.base_layer for wrapper in wrappers}
    return [wrapper for wrapper in wrappers if wrapper not in inner]


def _wrappers(model: nn.Module) -> list[ParamWrapper]:
    return [
        module
        for module in model.modules()
        if isinstance(module, ParamWrapper)
        and module.parameter_name in STACK_NAMES
        and is_known_experts(module.get_base_layer())
    ]


def _is_quantised(module: nn.Module) -> bool:
    return any(isinstance(weight, PackedStack) for weight in module.parameters(recurse=False))


def _wrapper_forward(
    wrapper: ParamWrapper, *inputs: Tensor, adapters: Adapters = NO_ADAPTERS, **named_inputs: Tensor
) -> Tensor:
    active = [name for name in wrapper.active_adapters if name in wrapper.lora_A]
    if wrapper.disable_adapters or wrapper.merged or len(active) != 1:  # a program may switch, merge or add adapters
        return type(wrapper).forward(wrapper, *inputs, adapters=adapters, **named_inputs)
    adapters = {**adapters, wrapper.parameter_name: low_rank_of(wrapper, active[0])}
    return wrapper.base_layer(*inputs, adapters=adapters, **named_inputs)


def low_rank_of(wrapper: ParamWrapper, name: str) -> LowRank:
    """Return the matrices of the experts that this rank holds. Under expert parallelism it has those of all."""
    experts = wrapper.get_base_layer()
    held = slice(None)
    first = getattr(experts, "first_expert", None)
    if first is not None:
        held = slice(first, first + cast(int, experts.num_experts))
    lora_a = cast(nn.Linear, wrapper.lora_A[name]).weight.unflatten(0, (wrapper.num_experts, -1))  # [E, rank, in]
    lora_b = cast(nn.Linear, wrapper.lora_B[name]).weight.unflatten(1, (-1, wrapper.num_experts))  # [out, rank, E]
    return LowRank(lora_a[held], lora_b.permute(2, 0, 1)[held], wrapper.scaling[name], wrapper.lora_dropout[name])
