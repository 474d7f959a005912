"""A resumed run must train the weights that it began with, since its optimizer has a state for no others."""

import logging
from dataclasses import replace
from pathlib import Path

from peft import LoraConfig
from safetensors import safe_open
from transformers import PreTrainedConfig
from transformers.utils import ADAPTER_SAFE_WEIGHTS_NAME

from llamafactory_sp.config.options import Options
from llamafactory_sp.families import family_of
from llamafactory_sp.models.checks.support import is_quantised
from llamafactory_sp.training.checkpoints.record import read_record
from llamafactory_sp.training.setup.assembly import TokenLayerRule

logger = logging.getLogger(__name__)


class _Version1Rule(TokenLayerRule):
    """Only a new adapter trained the embeddings and the head, each on its own, whenever the vocabulary could grow."""

    may_tie = False

    def trains_token_layers(self, options: Options, *, has_new_tokens: bool, has_grown: bool) -> bool:
        lora = options.lora
        if options.run.finetuning_type != "lora" or lora.additional_target or lora.continued_adapter:
            return False
        return has_grown or options.model.may_grow_vocabulary


class _Version2Rule(TokenLayerRule):
    """`resize_vocab` trained the embeddings and the head even without a new token."""

    def trains_token_layers(self, options: Options, *, has_new_tokens: bool, has_grown: bool) -> bool:
        return has_new_tokens or options.model.resize_vocab


def token_layer_rule_of(checkpoint: Path | None) -> TokenLayerRule:
    """Return the rule of the release that began the run."""
    first_version = read_record(checkpoint).first_version if checkpoint else None
    if first_version == 1:
        return _Version1Rule()
    if first_version == 2:
        return _Version2Rule()
    return TokenLayerRule()


def with_targets_of(checkpoint: Path | None, options: Options, config: PreTrainedConfig) -> Options:
    """Limit `lora_target: all` to the modules that the checkpoint adapts. It once left out experts and projectors."""
    lora = options.lora
    is_new_adapter = options.run.finetuning_type == "lora" and not lora.continued_adapter
    if not (checkpoint and is_new_adapter and lora.lora_target == ("all",)):
        return options
    if not (checkpoint / ADAPTER_SAFE_WEIGHTS_NAME).is_file():  # of another finetuning_type, which is refused later
        return options
    with safe_open(checkpoint / ADAPTER_SAFE_WEIGHTS_NAME, "pt") as file:
        names = file.keys()
    adapted_parts: set[str] = set()
    for name in names:
        if ".lora_" in name:
            adapted_parts.update(name.split("."))

    if _mentions_experts(config) and "experts" not in adapted_parts:
        targets = LoraConfig.from_pretrained(str(checkpoint)).target_modules or ()
        options = replace(options, lora=replace(lora, lora_target=tuple(sorted(targets))))
    if adapted_parts.isdisjoint(family_of(config).projectors):
        options = replace(options, vision=replace(options.vision, freeze_multi_modal_projector=True))
    return options


def with_experts_of(checkpoint: Path | None, options: Options, config: PreTrainedConfig) -> Options:
    """Keep the experts in 16 bits if the checkpoint's adapter was trained on those. QLoRA once left them so."""
    lora = options.lora
    if not (checkpoint and is_quantised(config, lora) and lora.quantize_experts and _mentions_experts(config)):
        return options
    if read_record(checkpoint).run.settings.get("quantize_experts") == str(True):
        return options
    logger.info("The experts stay in 16 bits, as they were when %s was written.", checkpoint)
    return replace(options, lora=replace(lora, quantize_experts=False))


def _mentions_experts(config: PreTrainedConfig) -> bool:
    """Families count their experts under many names. A dense model that passes this still gets the same adapter."""
    return any("experts" in name and value for name, value in config.get_text_config().to_dict().items())
