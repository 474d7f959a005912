"""Saved LoRA adapters: checking, loading and merging them, and what they need of their base model."""

import json
import logging
import tempfile
import textwrap
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from peft import PeftConfig, PeftModel
from peft.utils import SAFETENSORS_WEIGHTS_NAME
from safetensors import SafetensorError
from safetensors.torch import save_file
from transformers import PreTrainedConfig, PreTrainedModel

from llamafactory_sp.config.files import read_json_object
from llamafactory_sp.errors import UserError, first_line
from llamafactory_sp.models.anatomy import Model, token_layers
from llamafactory_sp.models.tuning.adapter_files import BASE_CHANGES, PREFIX, Adapter, adapter_file, read_adapter

logger = logging.getLogger(__name__)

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
    for adapter in adapters:
        if path := adapter_file(adapter, BASE_CHANGES):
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


def load_adapter(
    model: PreTrainedModel, name: str, *, is_trainable: bool = False, has_new_tokens: bool = False
) -> PeftModel:
    """Each of its weights must find its place, and each place its weight."""
    try:
        adapter = _with_every_token(model, read_adapter(model, name), name, has_new_tokens)
        with tempfile.TemporaryDirectory() as fitted:
            if not adapter.is_as_stored:  # PEFT loads only from files
                adapter.settings.save_pretrained(fitted)
                save_file(
                    {key: one.clone() for key, one in adapter.weights.items()}, Path(fitted, SAFETENSORS_WEIGHTS_NAME)
                )
            source = name if adapter.is_as_stored else fitted
            return PeftModel.from_pretrained(model, source, is_trainable=is_trainable, strict_adapter_check="error")
    except (OSError, ValueError, RuntimeError, KeyError, SafetensorError) as error:
        cause = f"it lacks {error}" if isinstance(error, KeyError) else " ".join(str(error).splitlines()[:2])
        raise UserError(
            f"The adapter {name} does not fit the model: {textwrap.shorten(cause, 300)}\n"
            "Use the model_name_or_path that it was trained on."
        ) from None


def can_tie(model: PreTrainedModel) -> bool:
    """Whether trained copies of the embeddings and the head can be one weight. PEFT would drop a bias."""
    embedding, head = token_layers(model)
    return head.weight is embedding.weight and head.bias is None


def _with_every_token(model: PreTrainedModel, adapter: Adapter, name: str, has_new_tokens: bool) -> Adapter:
    """The rows of tokens that came after the adapter start as they are in the model."""
    settings, stored, changes = adapter.settings, adapter.weights, {}
    layers = {path: layer for path, layer in model.named_modules() if layer in set(token_layers(model))}
    for path, layer in layers.items():
        if has_new_tokens and any(key.startswith(f"{PREFIX}{path}.lora_") for key in stored):
            raise UserError(f"{name} adapts {path}, which new tokens train in full. Set create_new_adapter: true.")
        for key, weight in layer.named_parameters(PREFIX + path):
            rows = stored.get(key, torch.empty(0, *weight.shape[1:]))
            if (key in stored or has_new_tokens) and len(rows) < len(weight) and rows.shape[1:] == weight.shape[1:]:
                rest = weight.detach()[len(rows) :]
                changes[key] = torch.cat([rows, torch.zeros(rest.shape) if rest.is_meta else rest.cpu()])
    whole = list(settings.modules_to_save or ())
    frozen = [path for path in layers if not any(f".{path}".endswith(f".{end}") for end in whole)]
    if adds_layers := has_new_tokens and frozen and not (settings.ensure_weight_tying and len(frozen) == 1):
        logger.info("There are new tokens, so the adapter now trains %s in full.", " and ".join(frozen))
        settings.modules_to_save = whole + [path.rpartition(".")[2] for path in frozen]
        settings.ensure_weight_tying = can_tie(model) and not any(f"{PREFIX}{path}.weight" in stored for path in layers)
    return Adapter(settings, stored | changes, adapter.is_as_stored and not changes and not adds_layers)


def merge_adapters(model: PreTrainedModel, names: Sequence[str]) -> PreTrainedModel:
    for name in names:
        model = _merge_adapter(model, name)
    return model


def _merge_adapter(model: PreTrainedModel, name: str) -> PreTrainedModel:
    """Tied embeddings stay tied, unless the adapter makes them differ from the head."""
    embedding = model.get_input_embeddings()
    head = model.get_output_embeddings()
    was_tied = head.weight is embedding.weight
    if was_tied:
        # An adapter on one of a tied pair must not be merged into the other.
        head.weight = type(head.weight)(head.weight.detach().clone())
    adapted = load_adapter(model, name)
    _state_tie(model, is_tied=False)  # or PEFT would take that copy for a lost tie, and warn
    model = adapted.merge_and_unload()
    embedding = model.get_input_embeddings()
    head = model.get_output_embeddings()
    if was_tied and head.weight.equal(embedding.weight):
        head.weight = embedding.weight
    elif was_tied:
        logger.info("%s trains the embeddings and the head apart, so they are no longer tied.", name)
    _state_tie(model, is_tied=head.weight is embedding.weight)
    return model


def _state_tie(model: PreTrainedModel, *, is_tied: bool) -> None:
    for config in (model.config, model.config.get_text_config()):
        config.tie_word_embeddings = is_tied
