"""Adding to the saved files what transformers 4 needs to read them correctly. Many serving tools still use it."""

import json
import logging
from collections.abc import Mapping
from pathlib import Path

import torch
from peft import PeftModel
from transformers import PreTrainedConfig, PreTrainedTokenizerBase
from transformers.utils import ADAPTER_CONFIG_NAME, CONFIG_NAME

from llamafactory_sp.config.files import read_json_object

logger = logging.getLogger(__name__)

_OUTSIDE_SCALING = ("rope_theta", "partial_rotary_factor")
# The families of transformers 4 whose sliding layers have rotary settings of their own.
_ONE_BASE = ("olmo3",)  # all layers share `rope_theta`
_TWO_BASES = ("gemma3_text", "gemma3n_text")  # sliding layers have `rope_local_base_freq`
_OLD_LAYER_TYPES = {"granitemoehybrid": {"linear_attention": "mamba", "full_attention": "attention"}}
_NEW_TOKENIZERS = ("TokenizersBackend", "Qwen3_5Tokenizer")
_TOKENIZER_CONFIG = "tokenizer_config.json"


def restate_config(folder: Path, config: PreTrainedConfig, dtype: torch.dtype | None) -> None:
    """Add the keys of transformers 4 to config.json. Give `dtype` if the weights were cast for saving."""
    saved = read_json_object(folder / CONFIG_NAME)
    sub_configs = [saved[name] for name in config.sub_configs if saved.get(name)]
    for section in (saved, *sub_configs):
        if section.get("dtype"):
            section["dtype"] = str(dtype or section["dtype"]).removeprefix("torch.")
            section["torch_dtype"] = section["dtype"]

    text = config.get_text_config()
    saved_text = next((saved[name] for name in config.sub_configs if getattr(config, name) is text), saved)
    saved_text |= _old_rope(saved_text.get("rope_parameters") or {}, text)
    if "num_experts" in text.attribute_map:
        saved_text["num_experts"] = text.num_experts
    old_names = _OLD_LAYER_TYPES.get(text.model_type)
    if old_names:
        saved_text["layer_types"] = [old_names.get(name, name) for name in text.layer_types]
    _write(folder / CONFIG_NAME, saved)


def _old_rope(rope: Mapping[str, object], text: PreTrainedConfig) -> dict[str, object]:
    """Return the rotary settings under the keys of transformers 4, or nothing if it cannot express them."""
    full = rope.get("full_attention", rope)
    sliding = rope.get("sliding_attention")
    if not isinstance(full, Mapping) or "rope_theta" not in full:
        return {}
    old = {name: full[name] for name in _OUTSIDE_SCALING if name in full}
    scaling = {name: value for name, value in full.items() if name not in _OUTSIDE_SCALING}
    if scaling.get("rope_type") == "longrope" and hasattr(text, "original_max_position_embeddings"):
        # Phi-3 takes no key but its two lists and `type`.
        scaling["type"] = scaling.pop("rope_type")
        scaling.pop("original_max_position_embeddings", None)
    old["rope_scaling"] = None if scaling == {"rope_type": "default"} else scaling
    if full is rope or text.model_type in _ONE_BASE:
        return old
    if isinstance(sliding, Mapping) and text.model_type in _TWO_BASES:
        return old | {"rope_local_base_freq": sliding["rope_theta"]}
    return {}


def warn_of_older_readers(config: PreTrainedConfig) -> None:
    """Warn if transformers 4 would misread this model whatever we write."""
    text = config.get_text_config()
    if text.model_type in _ONE_BASE and len({kind["rope_theta"] for kind in text.rope_parameters.values()}) > 1:
        logger.warning("Serve this model with transformers 5: version 4 would give its sliding layers rope_theta too.")


def restate_tokenizer(folder: Path, tokenizer: PreTrainedTokenizerBase) -> None:
    """Rewrite tokenizer_config.json so that transformers 4 tokenises as we did."""
    saved = read_json_object(folder / _TOKENIZER_CONFIG)
    if saved["tokenizer_class"] in _NEW_TOKENIZERS:
        saved["tokenizer_class"] = "PreTrainedTokenizerFast"  # which goes by tokenizer.json alone
        saved.setdefault("model_input_names", tokenizer.model_input_names)
    if isinstance(saved.get("extra_special_tokens"), list):
        saved["additional_special_tokens"] = saved.pop("extra_special_tokens")
    if named := saved.get("model_specific_special_tokens"):
        saved["extra_special_tokens"] = named
    # The Llama and Gemma classes of transformers 4 go by these two keys, whatever tokenizer.json says.
    example = tokenizer("a", return_special_tokens_mask=True)
    ids = example["input_ids"]
    is_special = example["special_tokens_mask"]
    saved["add_bos_token"] = bool(ids and is_special[0] and ids[0] == tokenizer.bos_token_id)
    saved["add_eos_token"] = bool(ids and is_special[-1] and ids[-1] == tokenizer.eos_token_id)
    _write(folder / _TOKENIZER_CONFIG, saved)


def restate_tied_head(folder: Path, model: PeftModel) -> None:
    """Add a tied head to `modules_to_save`. PEFT leaves it out, and releases before 0.18 would keep the base's."""
    if tied := getattr(model.active_peft_config, "modules_to_tie", None):
        saved = read_json_object(folder / ADAPTER_CONFIG_NAME)
        saved["modules_to_save"] = sorted({*saved["modules_to_save"], *tied})
        _write(folder / ADAPTER_CONFIG_NAME, saved)


def _write(path: Path, content: dict[str, object]) -> None:
    path.write_text(json.dumps(content, indent=2, sort_keys=True, ensure_ascii=False) + "\n", encoding="utf-8")
