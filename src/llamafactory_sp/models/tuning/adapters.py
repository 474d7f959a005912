"""Saved LoRA adapters: checking, loading and merging them, and what they need of their base model."""

import json
import logging
import tempfile
import textwrap
from collections.abc import Callable, Sequence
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
from llamafactory_sp.models.anatomy import token_layers
from llamafactory_sp.models.tuning.adapter_files import BASE_CHANGES, PREFIX, Adapter, adapter_file, read_adapter
from llamafactory_sp.models.tuning.dropout import set_dropout, unstated_dropout

logger = logging.getLogger(__name__)

_FORMAT_VERSION = 2
"""Version 2 added `lora_dropout`. A file without that still has version 1, which earlier releases can read."""


def save_base_changes(model: PeftModel, folder: Path) -> None:
    """Store beside an adapter the settings of its base model that training may have changed."""
    text = model.config.get_text_config()
    changes = {
        "format_version": 1,
        "vocab_size": text.vocab_size,
        "eos_token_id": model.generation_config.eos_token_id,
    }
    if getattr(text, "rope_parameters", None):
        changes |= {"rope_parameters": text.rope_parameters, "max_position_embeddings": text.max_position_embeddings}
    dropout = unstated_dropout(model)
    if dropout:
        changes |= {"format_version": _FORMAT_VERSION, "lora_dropout": dropout}
    (folder / BASE_CHANGES).write_text(json.dumps(changes, indent=2))


def read_base_changes(adapters: Sequence[str]) -> dict[str, Any]:
    """Return what these adapters changed in their base model's settings. Adapters of other tools state nothing."""
    changes: dict[str, Any] = {}
    for adapter in adapters:
        if path := adapter_file(adapter, BASE_CHANGES):
            changes |= read_json_object(path)
            if changes.get("format_version") not in range(1, _FORMAT_VERSION + 1):
                raise UserError(f"{path} comes from a newer llamafactory-sp. Upgrade to use this adapter.")
    return changes


def apply_base_changes(config: PreTrainedConfig, adapters: Sequence[str]) -> None:
    """Give the config the rotary settings that the adapters were trained with."""
    changes = read_base_changes(adapters)
    if "rope_parameters" in changes:
        for name in ("rope_parameters", "max_position_embeddings"):
            setattr(config.get_text_config(), name, changes[name])


def check_adapter(name: str) -> None:
    """Refuse a name that does not lead to a LoRA adapter."""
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
    """Load an adapter onto the model. Refuse it if any of its weights has no place, or any place has no weight."""
    try:
        adapter = _with_every_token(model, read_adapter(model, name), name, has_new_tokens)
        with tempfile.TemporaryDirectory() as fitted:
            if not adapter.is_as_stored:  # PEFT loads only from files
                adapter.settings.save_pretrained(fitted)
                _save_weights(adapter.weights, Path(fitted, SAFETENSORS_WEIGHTS_NAME))
            source = name if adapter.is_as_stored else fitted
            adapted = PeftModel.from_pretrained(model, source, is_trainable=is_trainable, strict_adapter_check="error")
    except (OSError, ValueError, RuntimeError, KeyError, SafetensorError) as error:
        cause = f"it lacks {error}" if isinstance(error, KeyError) else " ".join(str(error).splitlines()[:2])
        raise UserError(
            f"The adapter {name} does not fit the model: {textwrap.shorten(cause, 300)}\n"
            "Use the model_name_or_path that it was trained on."
        ) from None
    set_dropout(adapted, read_base_changes([name]).get("lora_dropout", adapter.dropout))
    return adapted


def _save_weights(weights: dict[str, torch.Tensor], path: Path) -> None:
    """Save copies, since safetensors refuses tensors that share memory."""
    save_file({key: tensor.clone() for key, tensor in weights.items()}, path)


def can_tie(model: PreTrainedModel) -> bool:
    """Return whether trained copies of the embeddings and the head can be one weight. PEFT would drop a bias."""
    embedding, head = token_layers(model)
    return head.weight is embedding.weight and head.bias is None


def _with_every_token(model: PreTrainedModel, adapter: Adapter, name: str, has_new_tokens: bool) -> Adapter:
    """Extend the adapter to the tokens that were added after it was made. Their rows start as they are in the model."""
    embedding_and_head = set(token_layers(model))
    layers = {path: layer for path, layer in model.named_modules() if layer in embedding_and_head}
    extended = {}
    for path, layer in layers.items():
        if has_new_tokens and any(key.startswith(f"{PREFIX}{path}.lora_") for key in adapter.weights):
            raise UserError(f"{name} adapts {path}, which new tokens train in full. Set create_new_adapter: true.")
        for key, weight in layer.named_parameters(PREFIX + path):
            if key not in adapter.weights and not has_new_tokens:
                continue
            stored_rows = adapter.weights.get(key, torch.empty(0, *weight.shape[1:]))
            if len(stored_rows) < len(weight) and stored_rows.shape[1:] == weight.shape[1:]:
                new_rows = weight.detach()[len(stored_rows) :]
                new_rows = torch.zeros(new_rows.shape) if new_rows.is_meta else new_rows.cpu()
                extended[key] = torch.cat([stored_rows, new_rows])
    has_added_layers = has_new_tokens and _train_in_full(model, adapter, list(layers))
    is_as_stored = adapter.is_as_stored and not extended and not has_added_layers
    return adapter._replace(weights=adapter.weights | extended, is_as_stored=is_as_stored)


def _train_in_full(model: PreTrainedModel, adapter: Adapter, paths: list[str]) -> bool:
    """Make the adapter train the embeddings and the head at `paths` in full. Return whether its settings changed."""
    settings = adapter.settings
    trained = list(settings.modules_to_save or ())
    frozen = [path for path in paths if not any(f".{path}".endswith(f".{ending}") for ending in trained)]
    is_trained_through_tie = settings.ensure_weight_tying and len(frozen) == 1
    if not frozen or is_trained_through_tie:
        return False
    logger.info("There are new tokens, so the adapter now trains %s in full.", " and ".join(frozen))
    settings.modules_to_save = trained + [path.rpartition(".")[2] for path in frozen]
    has_stored_copy = any(f"{PREFIX}{path}.weight" in adapter.weights for path in paths)
    settings.ensure_weight_tying = can_tie(model) and not has_stored_copy
    return True


def merge_adapters(
    model: PreTrainedModel, names: Sequence[str], take_layers: Callable[[PeftModel], None] | None = None
) -> PreTrainedModel:
    """Merge the adapters in turn. `take_layers` may merge some of each one's layers, and PEFT merges the rest."""
    for name in names:
        model = _merge_adapter(model, name, take_layers)
    return model


def _merge_adapter(
    model: PreTrainedModel, name: str, take_layers: Callable[[PeftModel], None] | None
) -> PreTrainedModel:
    """Merge one adapter. Tied embeddings stay tied, unless the adapter makes them differ from the head."""
    embedding = model.get_input_embeddings()
    head = model.get_output_embeddings()
    was_tied = head.weight is embedding.weight
    if was_tied:
        # An adapter on one of a tied pair must not be merged into the other.
        head.weight = torch.nn.Parameter(head.weight.detach().clone())
    adapted = load_adapter(model, name)
    _set_tie_in_config(model, is_tied=False)  # or PEFT would take that copy for a lost tie, and warn
    if take_layers:
        take_layers(adapted)
    model = adapted.merge_and_unload()
    embedding = model.get_input_embeddings()
    head = model.get_output_embeddings()
    if was_tied and head.weight.equal(embedding.weight):
        head.weight = embedding.weight
    elif was_tied:
        logger.info("%s trains the embeddings and the head apart, so they are no longer tied.", name)
    _set_tie_in_config(model, is_tied=head.weight is embedding.weight)
    return model


def _set_tie_in_config(model: PreTrainedModel, *, is_tied: bool) -> None:
    for config in (model.config, model.config.get_text_config()):
        config.tie_word_embeddings = is_tied
