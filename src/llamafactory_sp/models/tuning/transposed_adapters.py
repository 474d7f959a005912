"""Reading the adapters on routed experts that PEFT wrote before 0.19.1.

Those releases took the inputs of most stacks for their outputs. So A and B have each other's roles, and today's PEFT
would apply the transposed update.
"""

from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

from packaging.version import Version
from peft import LoraConfig
from torch import Tensor, nn

from llamafactory_sp.models.expert_stacks import expert_stacks, whole_shape

State = dict[str, Tensor]


class _Stack(NamedTuple):
    """An adapted stack, with the sizes that today's PEFT gives it."""

    first_key: str
    second_key: str
    num_experts: int
    inputs: int
    outputs: int
    is_transposed: bool


def undo_transposition(model: nn.Module, settings: LoraConfig, weights: State, prefix: str) -> State:
    """Return the matrices that must be replaced for the adapter to make the update that it was trained to make."""
    stacks = [
        stack
        for stack in _adapted_stacks(model, settings, prefix)
        if stack.first_key in weights and stack.second_key in weights
    ]
    if not stacks or not _is_stored_transposed(stacks, settings, weights):
        return {}
    replaced = {}
    for stack in stacks:
        first = weights[stack.first_key].unflatten(0, (stack.num_experts, -1))  # [E, rank, out]
        second = weights[stack.second_key].unflatten(1, (-1, stack.num_experts))  # [in, rank, E]
        replaced[stack.first_key] = second.permute(2, 1, 0).flatten(0, 1).contiguous()  # [E x rank, in]
        replaced[stack.second_key] = first.permute(2, 1, 0).flatten(1).contiguous()  # [out, rank x E]
    return replaced


def _is_stored_transposed(stacks: list[_Stack], settings: LoraConfig, weights: State) -> bool:
    """Tell by the shapes, or by PEFT's version if all stacks are square.

    The shapes come first because PEFT keeps an adapter's old version when it saves it again.
    """
    for stack in stacks:
        if stack.inputs != stack.outputs:
            stored_inputs = weights[stack.first_key].shape[1]
            stored_outputs = weights[stack.second_key].shape[0]
            return (stored_inputs, stored_outputs) == (stack.outputs, stack.inputs)
    version = _version_that_wrote(settings)
    if version < Version("0.19.0"):  # it took every stack for [E, in, out]
        return not stacks[0].is_transposed
    return version < Version("0.19.1")  # 0.19.0 mistook both layouts


def _version_that_wrote(settings: LoraConfig) -> Version:
    # Configs have had a version since 0.18. For an older one, PEFT fills in its own.
    if getattr(settings, "_peft_version_missing", False):
        return Version("0.17")
    return Version(str(settings.peft_version).partition("@")[0])


def _adapted_stacks(model: nn.Module, settings: LoraConfig, prefix: str) -> Iterator[_Stack]:
    endings = tuple(f".{target}" for target in settings.target_parameters or ())
    by_module = defaultdict(list)
    for name in expert_stacks(model):
        if f".{name}".endswith(endings):
            by_module[name.rpartition(".")[0]].append(name)
    for module, names in by_module.items():
        is_transposed = getattr(model.get_submodule(module), "is_transposed", False)
        # PEFT wraps the module once for each stack, and the last stack's wrapper is the outermost.
        for depth, name in enumerate(reversed(names)):
            wrapper = prefix + module + ".base_layer" * depth
            num_experts, rows, columns = whole_shape(model.get_parameter(name))
            yield _Stack(
                first_key=f"{wrapper}.lora_A.weight",
                second_key=f"{wrapper}.lora_B.weight",
                num_experts=num_experts,
                inputs=rows if is_transposed else columns,
                outputs=columns if is_transposed else rows,
                is_transposed=is_transposed,
            )
