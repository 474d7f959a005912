"""Saved LoRA adapters: checking, loading and merging them, and what they need of their base model."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from peft import PeftConfig, PeftModel
from transformers import PreTrainedConfig, PreTrainedModel

from llamafactory_sp.config.files import read_json_object
from llamafactory_sp.errors import UserError, first_line
from llamafactory_sp.models.anatomy import Model

BASE_CHANGES = "base_model_changes.json"
"""An adapter has no model config, so this file holds what training changed in it."""
_FORMAT_VERSION = 1


def save_base_changes(model: Model, folder: Path) -> None:
    text = model.config.get_text_config()
    changes = {
        "format_version": _FORMAT_VERSION,
        "vocab_size": text.vocab_size,
        "eos_token_id": model.generation_config.eos_token_id,
    }
    if getattr(text, "rope_parameters", None):
        changes |= {"rope_parameters": text.rope_parameters, "max_position_embeddings": text.max_position_embeddings}
    (folder / BASE_CHANGES).write_text(json.dumps(changes, indent=2))


def read_base_changes(adapters: Sequence[str]) -> dict[str, Any]:
    """Empty for adapters from other tools."""
    changes: dict[str, Any] = {}
    for path in (Path(adapter, BASE_CHANGES) for adapter in adapters):
        if path.is_file():
            changes |= read_json_object(path)
            if changes.get("format_version") != _FORMAT_VERSION:
                raise UserError(f"{path} comes from a newer llamafactory-sp. Upgrade to use this adapter.")
    return changes


def apply_base_changes(config: PreTrainedConfig, adapters: Sequence[str]) -> None:
    changes = read_base_changes(adapters)
    if "rope_parameters" in changes:
        for name in ("rope_parameters", "max_position_embeddings"):
            setattr(config.get_text_config(), name, changes[name])


def check_adapter(name: str) -> None:
    try:
        kind = PeftConfig.from_pretrained(name).peft_type
    except (OSError, ValueError, TypeError) as error:
        raise UserError(
            f"adapter_name_or_path={name} is not an adapter: {first_line(error)}. "
            "Name a folder that holds adapter_config.json."
        ) from None
    if kind != "LORA":
        raise UserError(f"adapter_name_or_path={name} is of type {kind}, and only LoRA adapters are supported.")


def load_adapter(model: PreTrainedModel, name: str, *, is_trainable: bool = False) -> PeftModel:
    try:
        return PeftModel.from_pretrained(model, name, is_trainable=is_trainable)
    except (OSError, ValueError, RuntimeError) as error:
        cause = " ".join(line.strip() for line in str(error).splitlines()[:2])
        raise UserError(
            f"The adapter {name} does not fit the model: {cause} Use the model_name_or_path that it was trained on."
        ) from None


def merge_adapters(model: PreTrainedModel, names: Sequence[str]) -> PreTrainedModel:
    if not names:
        return model
    head = model.get_output_embeddings()
    was_tied = head.weight is model.get_input_embeddings().weight
    if was_tied:
        # An adapter on one of a tied pair must not be merged into the other.
        head.weight = type(head.weight)(head.weight.detach().clone())
    for name in names:
        model = load_adapter(model, name).merge_and_unload()
    head, embedding = model.get_output_embeddings(), model.get_input_embeddings()
    if was_tied and head.weight.equal(embedding.weight):
        head.weight = embedding.weight
    for config in (model.config, model.config.get_text_config()):
        config.tie_word_embeddings = head.weight is embedding.weight
    return model
