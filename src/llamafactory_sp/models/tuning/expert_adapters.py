"""The two forms in which an adapter on routed experts is stored.

PEFT trains one pair of matrices for each stack of experts, and the gate and up projections are one stack. For most
families vLLM wants a pair for each projection of each expert, as transformers 4 held them. Gate and up then have
the same first matrix. PEFT loads that form at twice the rank, while we see the repetition and stack it again.
"""

import json
import math
import re
from collections import defaultdict
from pathlib import Path
from typing import Any, NamedTuple

import torch
from peft import LoraConfig
from peft.tuners.lora import LoraLayer, ParamWrapper
from peft.utils import CONFIG_NAME, SAFETENSORS_WEIGHTS_NAME
from peft.utils.other import get_pattern_key
from peft.utils.transformers_weight_conversion import convert_peft_config_for_transformers
from safetensors.torch import load_file, save_file
from torch import Tensor, nn
from transformers import PreTrainedModel

from llamafactory_sp.config.files import read_json_object

State = dict[str, Tensor]

STACKED_IN_VLLM = ("gpt_oss", "gemma4", "qwen3_vl_moe", "qwen3_5_moe", "qwen3_omni_moe", "qwen3_omni_moe_thinker")
"""The model types for which vLLM takes PEFT's stacked form, and no other."""
GATE_UP_PATTERN = r"experts\.gate_up_proj"
_STACKS = ("gate_up_proj", "down_proj")


class ExpertNames(NamedTuple):
    """What a family's checkpoints call the module that holds the experts, and each expert's projections."""

    holder: str
    gate: str
    up: str
    down: str


_NAMINGS = (ExpertNames("mlp", "gate_proj", "up_proj", "down_proj"), ExpertNames("block_sparse_moe", "w1", "w3", "w2"))


class _Scale(NamedTuple):
    rank: int
    alpha: float


def adapted_stacks(model: nn.Module) -> dict[str, list[ParamWrapper]]:
    """Return PEFT's wrappers around each module of experts, the innermost first, by that module's name."""
    stacks = {}
    for name, module in model.named_modules():
        if name.endswith(".experts"):
            stacks[name] = [inner for inner in module.modules() if isinstance(inner, ParamWrapper)][::-1]
    return stacks


def has_every_stack(model: nn.Module) -> bool:
    """Return whether both stacks of every layer are adapted. vLLM takes an adapter on experts only then."""
    adapted = {tuple(wrapper.parameter_name for wrapper in wrappers) for wrappers in adapted_stacks(model).values()}
    return adapted == {_STACKS}


def names_by_expert(model: PreTrainedModel) -> ExpertNames | None:
    """Return the names under which the model's adapter is stored expert by expert, or None if it stays stacked."""
    if model.config.model_type in STACKED_IN_VLLM or not has_every_stack(model):
        return None
    if len({tuple(map(_scale_of, wrappers)) for wrappers in adapted_stacks(model).values()}) > 1:
        return None  # PEFT would give all layers one rank
    for names in _NAMINGS:
        # PEFT can read the adapter back only if it translates these names for this family.
        trial = LoraConfig(target_modules=[f"experts.{names.gate}", f"experts.{names.up}"])
        convert_peft_config_for_transformers(trial, model, None)
        if trial.target_parameters:
            return names
    return None


def store_by_expert(folder: Path, model: PreTrainedModel) -> None:
    """Rewrite the adapter that PEFT has just saved from `model`, if vLLM wants it expert by expert."""
    names = names_by_expert(model)
    if names is None:
        return
    weights = load_file(folder / SAFETENSORS_WEIGHTS_NAME)
    for module, wrappers in adapted_stacks(model).items():
        _split_layer(weights, f"base_model.model.{module}", wrappers[0].num_experts, names)
    save_file(weights, folder / SAFETENSORS_WEIGHTS_NAME, {"format": "pt"})
    settings = _settings_by_expert(read_json_object(folder / CONFIG_NAME), model, names)
    (folder / CONFIG_NAME).write_text(json.dumps(settings, indent=2, sort_keys=True))


def stack_weights(weights: State) -> State:
    """Undo `store_by_expert`. Any other adapter's weights are returned as they are."""
    for names in _NAMINGS:
        first_key = f".{names.holder}.experts.0.{names.gate}.lora_A.weight"
        layers = [key.removesuffix(first_key) for key in weights if key.endswith(first_key)]
        stacked = dict(weights)
        if layers and all(_stack_layer(stacked, layer, names) for layer in layers):
            return stacked
    return weights


def stack_settings(settings: LoraConfig, weights: State) -> None:
    """Fit the settings to what `stack_weights` makes of `weights`. PEFT would double the rank of gate and up."""
    gates = tuple(f".experts.0.{names.gate}.lora_A.weight" for names in _NAMINGS)
    key = next(key for key in weights if key.endswith(gates))
    gate = key.removeprefix("base_model.model.").removesuffix(".lora_A.weight")
    alphas = settings.alpha_pattern or {}
    alpha = alphas.get(get_pattern_key(list(alphas), gate), settings.lora_alpha)
    # The first pattern that matches counts, and PEFT adds its own last.
    settings.rank_pattern = (settings.rank_pattern or {}) | {GATE_UP_PATTERN: len(weights[key])}
    settings.alpha_pattern = alphas | {GATE_UP_PATTERN: alpha}


def _split_layer(weights: State, module: str, num_experts: int, names: ExpertNames) -> None:
    """Replace one layer's stacked matrices in `weights` by a pair for each projection of each expert."""
    experts = f"{module.removesuffix('.mlp.experts')}.{names.holder}.experts"
    for stack, projections in ((f"{module}.base_layer", (names.gate, names.up)), (module, (names.down,))):
        first = weights.pop(f"{stack}.lora_A.weight").unflatten(0, (num_experts, -1))  # [E, rank, in]
        second = weights.pop(f"{stack}.lora_B.weight").unflatten(1, (-1, num_experts))  # [out, rank, E]
        for projection, rows in zip(projections, second.chunk(len(projections)), strict=True):
            for expert in range(num_experts):
                weights[f"{experts}.{expert}.{projection}.lora_A.weight"] = first[expert].clone()
                weights[f"{experts}.{expert}.{projection}.lora_B.weight"] = rows[..., expert].contiguous()


def _stack_layer(weights: State, layer: str, names: ExpertNames) -> bool:
    """Stack one layer's matrices in place. Return False if another tool wrote them, as gate and up then differ."""

    def take(projection: str, matrix: str) -> list[Tensor]:
        matrices: list[Tensor] = []
        while True:
            key = f"{layer}.{names.holder}.experts.{len(matrices)}.{projection}.{matrix}.weight"
            if key not in weights:
                return matrices
            matrices.append(weights.pop(key))

    gate_a, up_a, down_a = (take(projection, "lora_A") for projection in (names.gate, names.up, names.down))
    gate_b, up_b, down_b = (take(projection, "lora_B") for projection in (names.gate, names.up, names.down))
    is_complete = len({len(matrices) for matrices in (gate_a, up_a, down_a, gate_b, up_b, down_b)}) == 1
    if not is_complete or not all(map(torch.equal, gate_a, up_a)):
        return False
    module = f"{layer}.mlp.experts"
    gate_up_b = torch.cat([torch.stack(gate_b, -1), torch.stack(up_b, -1)])  # [out, rank, E]
    weights[f"{module}.base_layer.lora_A.weight"] = torch.cat(gate_a)
    weights[f"{module}.base_layer.lora_B.weight"] = gate_up_b.flatten(1)
    weights[f"{module}.lora_A.weight"] = torch.cat(down_a)
    weights[f"{module}.lora_B.weight"] = torch.stack(down_b, -1).flatten(1)
    return True


def _settings_by_expert(saved: dict[str, Any], model: PreTrainedModel, names: ExpertNames) -> dict[str, Any]:
    """Make the rank of gate and up the default, and give every other layer a pattern.

    PEFT doubles the default for their stack. A pattern that said so would raise the `max_lora_rank` that vLLM asks for.
    """
    gate_up, down = map(_scale_of, next(iter(adapted_stacks(model).values())))
    scales = _scales_outside_experts(model) | {rf"experts\.(down_proj|\d+\.{names.down})": down}
    alphas = {pattern: scale.alpha for pattern, scale in scales.items() if scale.alpha != gate_up.alpha}
    if saved["use_rslora"]:  # PEFT would double alpha along with the rank, and then divide by the rank's root
        alphas[GATE_UP_PATTERN] = gate_up.alpha * math.sqrt(2)
    linear_layers = [name for name, module in model.named_modules() if isinstance(module, nn.Linear)]
    unadapted = {name.rpartition(".")[2] for name in linear_layers}  # an adapted one is now called base_layer
    projections = (names.gate, names.up, names.down)
    if unadapted.intersection(projections):
        targets = [f"experts.{projection}" for projection in projections]
    else:
        targets = list(projections)
    return saved | {
        "r": gate_up.rank,
        "lora_alpha": gate_up.alpha,
        "rank_pattern": {pattern: scale.rank for pattern, scale in scales.items() if scale.rank != gate_up.rank},
        "alpha_pattern": alphas,
        "target_modules": sorted({*(saved["target_modules"] or ()), *targets}),
        "target_parameters": [name for name in saved["target_parameters"] if not name.endswith(_STACKS)] or None,
    }


def _scales_outside_experts(model: nn.Module) -> dict[str, _Scale]:
    """Return the rank and alpha of the other adapted layers, by a pattern for their names."""
    by_ending: dict[str, dict[str, _Scale]] = defaultdict(dict)
    for name, module in model.named_modules():
        if isinstance(module, LoraLayer) and "experts" not in name.split("."):
            target = f"{name}.{module.parameter_name}" if isinstance(module, ParamWrapper) else name
            by_ending[".".join(target.split(".")[-2:])][target] = _scale_of(module)
    scales = {}
    for ending, layers in by_ending.items():
        if len(set(layers.values())) == 1:
            scales[re.escape(ending)] = next(iter(layers.values()))
        else:
            scales |= {re.escape(name): scale for name, scale in layers.items()}
    return scales


def _scale_of(layer: LoraLayer) -> _Scale:
    (adapter,) = layer.r
    return _Scale(layer.r[adapter], layer.lora_alpha[adapter])
