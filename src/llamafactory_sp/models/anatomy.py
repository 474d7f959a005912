"""Finding the parts of a loaded model."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import TypeGuard, cast

from peft import PeftModel
from torch import nn
from transformers import PreTrainedModel

from llamafactory_sp.families import decoder_of

Model = PreTrainedModel | PeftModel


def without_adapter(model: Model) -> PreTrainedModel:
    """Return the transformers model inside PEFT's wrapper. The adapter's layers stay in it."""
    return cast(PreTrainedModel, model.get_base_model()) if isinstance(model, PeftModel) else model


@contextmanager
def adapter_off(model: nn.Module | None) -> Iterator[None]:
    """Run the base model alone inside this block. A model without an adapter is left as it is."""
    if not isinstance(model, PeftModel):
        yield
        return
    trained = [weight for weight in model.parameters() if weight.requires_grad]
    with model.disable_adapter():
        # PEFT has frozen them, and FSDP2 chooses the dtype of all gradients by what trains in its first pass.
        for weight in trained:
            weight.requires_grad_()
        yield


def is_plain_head(head: nn.Module) -> TypeGuard[nn.Linear]:
    """Return whether the head is only a linear layer. FSDP2 gives it a subclass, so its type cannot tell."""
    return type(head).forward is nn.Linear.forward


def is_transformers_code(module: nn.Module) -> bool:
    """Return whether no repository's code defines the module. FSDP2's subclass of it does not count."""
    own_class = next(kind for kind in type(module).__mro__ if not kind.__module__.startswith("torch.distributed"))
    return own_class.__module__.startswith("transformers.")


def with_head_exposed(model: PreTrainedModel) -> PreTrainedModel:
    """Make `get_output_embeddings` work on a multimodal model that holds a whole language model and hides its head."""
    if model.get_output_embeddings() is not None:
        return model
    decoder = model.get_decoder()
    if isinstance(decoder, PreTrainedModel):
        vars(model)["get_output_embeddings"] = partial(type(decoder).get_output_embeddings, decoder)
    return model


def language_body(model: PreTrainedModel) -> nn.Module:
    """Return the language model without its head."""
    decoder = model.get_decoder()
    head = model.get_output_embeddings()
    if decoder is head:  # some models call their head the decoder
        return model.base_model
    inner_models = [child for child in decoder.children() if isinstance(child, PreTrainedModel)]
    if head in decoder.children() and len(inner_models) == 1:
        return inner_models[0]
    return decoder


def whole_body(model: PreTrainedModel) -> nn.Module:
    """Return what turns tokens into the head's input: the language model's body, with any towers beside it."""
    if model.get_output_embeddings() in model.base_model.modules():
        return language_body(model)
    return model.base_model


def decoder_layers(model: PreTrainedModel) -> nn.ModuleList:
    return decoder_of(model.config).layers(language_body(model))


def learned_rotations(model: nn.Module) -> list[nn.Module]:
    """Return the rotary embeddings that have weights. Those must stay in float32.

    A frequency is multiplied by the distance, so its rounding would turn a far key by a wholly wrong angle.
    """
    rotations = [module for module in model.modules() if hasattr(module, "rope_type")]
    return [module for module in rotations if list(module.parameters())]


def token_layers(model: PreTrainedModel) -> nn.ModuleList:
    """Return the input embeddings and the head."""
    return nn.ModuleList([model.get_input_embeddings(), model.get_output_embeddings()])


def disable_dropout(model: nn.Module) -> None:
    for module in model.modules():
        if isinstance(module, nn.Dropout):
            module.p = 0.0
