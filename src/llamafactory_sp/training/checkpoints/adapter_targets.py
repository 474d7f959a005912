"""Resuming with the modules that a checkpoint adapts. `lora_target: all` reaches more of them than it once did."""

from dataclasses import replace
from pathlib import Path

from peft import LoraConfig
from safetensors import safe_open
from transformers import PreTrainedConfig
from transformers.utils import ADAPTER_SAFE_WEIGHTS_NAME

from llamafactory_sp.config.options import Options
from llamafactory_sp.families import family_of


def with_targets_of(checkpoint: Path | None, options: Options, config: PreTrainedConfig) -> Options:
    """Narrow `lora_target: all` to what the checkpoint holds, since its optimizer has a state for nothing else."""
    lora = options.lora
    is_new_adapter = options.run.finetuning_type == "lora" and not lora.continued_adapter
    if not (checkpoint and is_new_adapter and lora.lora_target == ("all",)):
        return options
    if not (checkpoint / ADAPTER_SAFE_WEIGHTS_NAME).is_file():  # of another finetuning_type, which is refused later
        return options
    with safe_open(checkpoint / ADAPTER_SAFE_WEIGHTS_NAME, "pt") as file:
        names = file.keys()
    adapted_steps = {step for name in names if ".lora_" in name for step in name.split(".")}
    if _mentions_experts(config) and "experts" not in adapted_steps:
        targets = LoraConfig.from_pretrained(str(checkpoint)).target_modules or ()
        options = replace(options, lora=replace(lora, lora_target=tuple(sorted(targets))))
    if adapted_steps.isdisjoint(family_of(config).projectors):
        options = replace(options, vision=replace(options.vision, freeze_multi_modal_projector=True))
    return options


def _mentions_experts(config: PreTrainedConfig) -> bool:
    """Families count their experts under many names. A dense model that passes this still gets the same adapter."""
    return any("experts" in name and value for name, value in config.get_text_config().to_dict().items())
