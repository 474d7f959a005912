"""What decides the lines of `score`, besides the rows. The layout does not, so a job may continue on other ranks."""

import json
from collections.abc import Iterator
from dataclasses import dataclass, field

import xxhash
from peft.utils import CONFIG_NAME
from transformers import PreTrainedConfig

from llamafactory_sp.config.options import Options
from llamafactory_sp.distributed.world import World
from llamafactory_sp.models.checks.teacher import load_teacher_config
from llamafactory_sp.models.loading.description import ModelDescription
from llamafactory_sp.models.tuning.adapter_files import adapter_file
from llamafactory_sp.training.checkpoints.base import identify_base
from llamafactory_sp.training.setup.arguments import compute_dtype

# fmt: off
_OPTIONS = (
    "template", "cutoff_len", "overlong_samples", "ignored_columns", "train_on_prompt", "mask_history", "split_turns",
    "default_system", "enable_thinking", "preserve_thinking", "tool_format", "split_special_tokens",
    "rope_scaling", "rope_theta", "quantization_bit", "quantization_type", "double_quantization", "quantize_experts",
    "media_dir", "image_max_pixels", "image_min_pixels", "image_do_pan_and_scan", "crop_to_patches",
    "video_max_pixels", "video_min_pixels", "video_fps", "video_maxlen",
    "teacher_quantization_bit", "teacher_rope_scaling", "distill_beta", "distill_temperature",
)
# fmt: on


@dataclass(frozen=True)
class Settings:
    """Progress files store the names of the entries."""

    values: dict[str, str] = field(default_factory=dict)
    digests: dict[str, str] = field(default_factory=dict)

    def differences(self, current: "Settings") -> Iterator[str]:
        for name, value in self.values.items():
            if current.values.get(name, value) != value:
                yield f"Its {name} is {value}, and this job's is {current.values[name]}."
        for name in self.digests | current.digests:
            if self.digests.get(name) != current.digests.get(name):
                yield f"It was made with other {name}."


def settings_of(options: Options, description: ModelDescription, world: World, *, per_token: bool) -> Settings:
    """Return the settings of a job. This reads all the weights, and all ranks call it together."""
    tokenisation = description.tokenisation
    tokenizer = tokenisation.tokenizer
    by_name = options.by_name()
    values = {name: by_name[name] for name in _OPTIONS}
    values["stage"] = tokenisation.stage.name
    values["compute type"] = str(compute_dtype(options))
    values["--per_token"] = per_token
    if not tokenisation.stage.takes_chats:  # it decides whether a long text is cut short, or into pieces
        values["packing"] = tokenisation.stage.packs(options.data)

    adapters = filter(None, (*options.lora.adapter_name_or_path, options.distillation.teacher_adapter))
    adapter_configs = [adapter_file(adapter, CONFIG_NAME) for adapter in adapters]
    digests = {
        "settings in config.json": _config_digest(description.config),
        "settings in adapter_config.json": _digest([path and path.read_text() for path in adapter_configs]),
        "tokenizer files or added tokens": _digest(
            [tokenizer.backend_tokenizer.to_str(), tokenisation.own_chat_template, tokenizer.special_tokens_map]
        ),
    }
    if options.distillation.teacher_model:
        digests["settings in the teacher's config.json"] = _config_digest(load_teacher_config(options))
    if tokenisation.vision:
        digests["settings of the processor"] = _digest(tokenisation.vision.processor.to_json_string())
    for option, weights in identify_base(options, None, "", world).items():
        digests[f"weights under {option}"] = weights.checksum
    return Settings({name: _as_text(value) for name, value in values.items()}, digests)


def _config_digest(config: PreTrainedConfig) -> str:
    settings = config.to_diff_dict()
    settings.pop("transformers_version", None)
    return _digest(settings)


def _as_text(value: object) -> str:
    return json.dumps(value, sort_keys=True, default=str)


def _digest(value: object) -> str:
    return xxhash.xxh3_64_hexdigest(_as_text(value).encode())
