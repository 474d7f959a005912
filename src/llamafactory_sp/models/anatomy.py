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
    """The adapter's layers stay inside it."""
    return cast(PreTrainedModel, model.get_base_model()) if isinstance(model, PeftModel) else model


@contextmanager
def adapter_off(model: nn.Module | None) -> Iterator[None]:
    if not isinstance(model, PeftModel):
        yield
        return
    trained = [weight for weight in model.parameters() if weight.requires_grad]
    with model.disable_adapter():
        # PEFT has frozen them, and FSDP2 settles the type of all gradients by what is trained in its first pass.
        for weight in trained:
            weight.requires_grad_()
        yield


def is_plain_head(head: nn.Module) -> TypeGuard[nn.Linear]:
    """Whether it is only a product with its weight. FSDP2 gives it a subclass, so its type cannot say."""
    return type(head).forward is nn.Linear.forward


def is_transformers_code(module: nn.Module) -> bool:
    """Return whether no repository's code defines the module. FSDP2's subclass of it does not count."""
    own_class = next(kind for kind in type(module).__mro__ if not kind.__module__.startswith("torch.distributed"))
    return own_class.__module__.startswith("transformers.")


def with_head_exposed(model: PreTrainedModel) -> PreTrainedModel:
    """Some multimodal models hold a whole language model, and do not hand its head on."""
    if model.get_output_embeddings() is None and isinstance(inner := model.get_decoder(), PreTrainedModel):
        vars(model)["get_output_embeddings"] = partial(type(inner).get_output_embeddings, inner)
    return model


def language_body(model: PreTrainedModel) -> nn.Module:
    """The language model without its head."""
    body, head = model.get_decoder(), model.get_output_embeddings()
    holders = [child for child in body.children() if isinstance(child, PreTrainedModel)]
    if body is head:  # some call their head the decoder
        return model.base_model
    return holders[0] if head in body.children() and len(holders) == 1 else body


def whole_body(model: PreTrainedModel) -> nn.Module:
    """What turns tokens into the head's input: the language model's body, with the towers if they lie beside it."""
    return language_body(model) if model.get_output_embeddings() in model.base_model.modules() else model.base_model


def decoder_layers(model: PreTrainedModel) -> nn.ModuleList:
    return decoder_of(model.config).layers(language_body(model))


def token_layers(model: PreTrainedModel) -> nn.ModuleList:
    """The embeddings and the head."""
    return nn.ModuleList([model.get_input_embeddings(), model.get_output_embeddings()])


def disable_dropout(model: nn.Module) -> None:
    for module in model.modules():
        if isinstance(module, nn.Dropout):
            module.p = 0.0
