"""Saying again, in the words of transformers 4, what it would otherwise misread. Serving tools lag behind."""

import copy
import json
from collections.abc import Mapping
from pathlib import Path

import torch
from peft import PeftModel
from transformers import PreTrainedConfig, PreTrainedTokenizerBase
from transformers.utils import ADAPTER_CONFIG_NAME, CONFIG_NAME

_OUTSIDE_SCALING = ("rope_theta", "partial_rotary_factor")
_TOKENIZER_CONFIG = "tokenizer_config.json"


def restate_config(folder: Path, config: PreTrainedConfig, dtype: torch.dtype | None) -> None:
    """Also records `dtype`, where the weights were saved in another type than the model's."""
    saved = json.loads((folder / CONFIG_NAME).read_text(encoding="utf-8"))
    for part in (saved, *(saved[name] for name in config.sub_configs if saved.get(name))):
        if part.get("dtype"):
            part["dtype"] = part["torch_dtype"] = str(dtype or part["dtype"]).removeprefix("torch.")
    restated, text = copy.deepcopy(saved), config.get_text_config()
    place = next((restated[name] for name in config.sub_configs if getattr(config, name) is text), restated)
    place |= _old_rope(place.get("rope_parameters") or {}, text)
    # A family that transformers 4 never had may take those keys amiss.
    _write(folder / CONFIG_NAME, restated if _rope_read(config, restated) == _rope_read(config, saved) else saved)


def _old_rope(rope: Mapping[str, object], text: PreTrainedConfig) -> dict[str, object]:
    full, sliding = rope.get("full_attention", rope), rope.get("sliding_attention")
    if not isinstance(full, Mapping) or "rope_theta" not in full:
        return {}
    old = {name: full[name] for name in _OUTSIDE_SCALING if name in full}
    scaling = {name: value for name, value in full.items() if name not in _OUTSIDE_SCALING}
    if scaling.get("rope_type") == "longrope" and hasattr(text, "original_max_position_embeddings"):
        # Phi-3 takes no key but its two lists and `type`.
        scaling["type"] = scaling.pop("rope_type")
        scaling.pop("original_max_position_embeddings", None)
    old["rope_scaling"] = None if scaling == {"rope_type": "default"} else scaling
    return old | ({"rope_local_base_freq": sliding["rope_theta"]} if isinstance(sliding, Mapping) else {})


def _rope_read(config: PreTrainedConfig, saved: dict[str, object]) -> object:
    try:
        text = type(config)(**config._decode_special_floats(copy.deepcopy(saved))).get_text_config()
    except Exception:  # each family validates in its own way
        return None
    return {name: value for name, value in (getattr(text, "rope_parameters", None) or {}).items() if name != "type"}


def restate_tokenizer(folder: Path, tokenizer: PreTrainedTokenizerBase) -> None:
    saved = json.loads((folder / _TOKENIZER_CONFIG).read_text(encoding="utf-8"))
    if saved["tokenizer_class"] == "TokenizersBackend":
        saved["tokenizer_class"] = "PreTrainedTokenizerFast"
        saved.setdefault("model_input_names", tokenizer.model_input_names)
    if isinstance(saved.get("extra_special_tokens"), list):
        saved["additional_special_tokens"] = saved.pop("extra_special_tokens")
    if named := saved.get("model_specific_special_tokens"):
        saved["extra_special_tokens"] = named
    # Its Llama and Gemma classes go by these two, whatever tokenizer.json says.
    marks, ids = (tokenizer("a", return_special_tokens_mask=True)[key] for key in ("special_tokens_mask", "input_ids"))
    saved["add_bos_token"] = bool(ids and marks[0] and ids[0] == tokenizer.bos_token_id)
    saved["add_eos_token"] = bool(ids and marks[-1] and ids[-1] == tokenizer.eos_token_id)
    _write(folder / _TOKENIZER_CONFIG, saved)


def restate_tied_head(folder: Path, model: PeftModel) -> None:
    """PEFT leaves a tied head out of `modules_to_save`, so its releases before 0.18 would keep the base's."""
    if tied := getattr(model.active_peft_config, "modules_to_tie", None):
        saved = json.loads((folder / ADAPTER_CONFIG_NAME).read_text(encoding="utf-8"))
        saved["modules_to_save"] = sorted({*saved["modules_to_save"], *tied})
        _write(folder / ADAPTER_CONFIG_NAME, saved)


def _write(path: Path, content: dict[str, object]) -> None:
    path.write_text(json.dumps(content, indent=2, sort_keys=True, ensure_ascii=False) + "\n", encoding="utf-8")
