"""Merging a trained adapter into copies of its base's weights, a few layers at a time."""

import copy
import re

import torch
from peft import LoraConfig, PeftModel, get_peft_model
from peft.tuners.lora import LoraLayer
from peft.utils.integrations import dequantize_module_weight
from torch import Tensor, nn

from llamafactory_sp.config.options import ModelOptions
from llamafactory_sp.models.anatomy import token_layers, without_adapter
from llamafactory_sp.models.loading.pretrained import load_weights
from llamafactory_sp.models.packed_stacks import PackedStack
from llamafactory_sp.models.parts import Parts
from llamafactory_sp.models.saving.form import State
from llamafactory_sp.models.tuning.adapter_files import PREFIX
from llamafactory_sp.models.tuning.expert_adapters import (
    STACKED_IN_VLLM,
    adapted_stacks,
    has_every_stack,
    names_by_expert,
)

_WRAPPERS = re.compile(r"\.base_layer(?=\.)|\.modules_to_save\.[^.]+")


def why_vllm_refuses(model: PeftModel) -> str:
    """Return what keeps vLLM from loading this adapter beside its base, or nothing if it can."""
    settings = _settings_of(model)
    base = without_adapter(model)
    if settings.modules_to_save:
        return f"it trains {', '.join(sorted(settings.modules_to_save))} in full"
    if settings.use_dora:
        return "it uses DoRA"
    if settings.lora_bias or settings.bias != "none":
        return "it trains biases"
    parts = Parts(base)
    if any(not parts.of(name).serves_text for name, layer in base.named_modules() if isinstance(layer, LoraLayer)):
        return "it adapts the vision tower or the projector"  # by default vLLM would ignore those matrices
    if not any(adapted_stacks(base).values()):
        return ""
    is_taken_stacked = base.config.model_type in STACKED_IN_VLLM and has_every_stack(base)
    if is_taken_stacked or names_by_expert(base):
        return ""
    return "no form of its experts suits both vLLM and PEFT"


class Merger:
    """Merges an adapter layer by layer. It holds no weights, and leaves those of the trained model as they are."""

    def __init__(self, trained: PeftModel, options: ModelOptions) -> None:
        base = without_adapter(trained)
        self.plain = load_weights(base.config, options, base.config.dtype or torch.float32, on_meta=True)
        """The model that the merged weights belong to, on the meta device."""
        self.plain.generation_config = copy.deepcopy(base.generation_config)
        vars(self.plain)["_weight_conversions"] = getattr(base, "_weight_conversions", None)
        self._trained = trained
        self._adapted = _with_empty_adapter(copy.deepcopy(self.plain), _settings_of(trained))

        plain_names = self.plain.state_dict().keys()
        held = trained.state_dict(keep_vars=True)
        self.sources = {name: held[name] for name in held if ".lora_" in name or _plain_name(name) in plain_names}
        """The trained model's tensors that `merge` needs. An engine may have sharded them."""
        missing = plain_names - set(map(_plain_name, self.sources))
        if missing:
            raise ValueError(f"the adapter holds {min(missing)} in an unknown form")
        self._untie_if_trained_apart()

    def merge(self, whole: State) -> State:
        """Turn host copies of some whole layers of `sources` into the plain model's tensors."""
        whole = {name: self._dequantised(name, tensor) for name, tensor in whole.items()}
        merged = {_plain_name(name): tensor for name, tensor in whole.items() if ".lora_" not in name}
        adapted = dict.fromkeys(name.partition(".lora_")[0] for name in whole if ".lora_" in name)
        for name in adapted:
            if name.endswith(".base_layer"):  # the inner of two wrappers around experts is merged with the outer
                continue
            prefix = f"{name}."
            own = {key.removeprefix(prefix): tensor for key, tensor in whole.items() if key.startswith(prefix)}
            for key, tensor in _merged_layer(self._adapted.get_submodule(name), own).items():
                merged[_plain_name(f"{name}.{key}")] = tensor
        return merged

    def _dequantised(self, name: str, tensor: Tensor) -> Tensor:
        """Return a quantised weight as the adapter saw it. No engine shards such a base, so this rank has it whole."""
        source = self.sources[name]
        if isinstance(source, PackedStack):
            return source.unpacked().to("cpu", self.plain.dtype)
        if type(source).__name__ not in ("Params4bit", "Int8Params"):
            return tensor
        layer = self._trained.get_submodule(name.removesuffix(".weight"))
        return dequantize_module_weight(layer).to("cpu", self.plain.dtype)

    def _untie_if_trained_apart(self) -> None:
        """Give the plain model a head of its own if the adapter has changed only one of a tied pair, or each apart."""
        names = {module: name for name, module in self.plain.named_modules()}
        embedding, head = token_layers(self.plain)

        def source_ids(layer: nn.Module) -> set[int]:
            return {id(tensor) for name, tensor in self.sources.items() if _is_weight_of(name, names[layer])}

        if head.weight is embedding.weight and source_ids(embedding) != source_ids(head):
            head.weight = copy.deepcopy(embedding.weight)
            for config in (self.plain.config, self.plain.config.get_text_config()):
                config.tie_word_embeddings = False


def _settings_of(model: PeftModel) -> LoraConfig:
    settings = model.active_peft_config
    assert isinstance(settings, LoraConfig)
    return settings


def _with_empty_adapter(model: nn.Module, settings: LoraConfig) -> nn.Module:
    settings = copy.deepcopy(settings)
    settings.init_lora_weights = False
    # Modules that are trained in full only replace the base's, which needs no help from PEFT.
    settings.modules_to_save = None
    settings.modules_to_tie = None
    settings.ensure_weight_tying = False
    return get_peft_model(model, settings, low_cpu_mem_usage=True)


def _merged_layer(empty: nn.Module, tensors: State) -> State:
    """Let PEFT merge one layer, since it knows each kind of adapter and of layer."""
    layer = copy.deepcopy(empty).requires_grad_(False)
    # PEFT merges in place, and the weight may be tied to another.
    layer.load_state_dict({name: tensor.clone() for name, tensor in tensors.items()}, assign=True)
    for wrapper in layer.modules():
        if isinstance(wrapper, LoraLayer):
            wrapper.merge()
    return {name: tensor for name, tensor in layer.state_dict().items() if not re.search(r"(^|\.)lora_", name)}


def _plain_name(name: str) -> str:
    """Return the name that a tensor has without PEFT's wrappers."""
    return _WRAPPERS.sub("", name).removeprefix(PREFIX)


def _is_weight_of(name: str, layer: str) -> bool:
    """Return whether the tensor of this name goes into the layer's merged weight."""
    return _plain_name(name) == f"{layer}.weight" or name.startswith(f"{PREFIX}{layer}.lora_")
