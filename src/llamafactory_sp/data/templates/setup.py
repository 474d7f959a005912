"""Choosing the chat format, and fitting the tokenizer to it."""

import logging
from collections.abc import Sequence
from dataclasses import replace
from datetime import date
from typing import NamedTuple

from transformers import PreTrainedTokenizerFast, ProcessorMixin

from llamafactory_sp.config.options import DataOptions, ModelOptions
from llamafactory_sp.data.media.processor import MediaProcessor
from llamafactory_sp.data.stage import DataStage
from llamafactory_sp.data.templates.declared import DeclaredFormat
from llamafactory_sp.data.templates.interface import ChatFormat
from llamafactory_sp.data.templates.model_template import ModelFormat
from llamafactory_sp.data.templates.saved import install_chat_template
from llamafactory_sp.data.templates.table import MODEL_TEMPLATE_NAMES, TEMPLATES, Template
from llamafactory_sp.data.templates.text_encoder import TextEncoder
from llamafactory_sp.errors import UserError, nearest_hint

logger = logging.getLogger(__name__)


class Tokenisation(NamedTuple):
    tokenizer: PreTrainedTokenizerFast
    encoder: TextEncoder
    stage: DataStage
    vision: MediaProcessor | None
    chat_format: ChatFormat | None = None
    """None for plain text."""
    text_end: str = ""
    first_stray_token: int | None = None
    """From here on, the tokenizer's tokens have no embedding in the model."""
    day: date = date.min
    """For templates that print the date."""
    notices: Sequence[str] = ()
    """How the format differs from the model's own, for `inspect`."""

    def content_key(self) -> object:
        """What decides the tokens, besides the tokenizer, the options and the rows."""
        return self.stage.name, self.first_stray_token, self.encoder.splits_special_tokens

    def to_save(self) -> PreTrainedTokenizerFast | ProcessorMixin:
        if self.vision is None:
            return self.tokenizer
        self.vision.processor.chat_template = self.tokenizer.chat_template
        return self.vision.processor


def set_up_tokenisation(
    tokenizer: PreTrainedTokenizerFast,
    vision: MediaProcessor | None,
    stage: DataStage,
    data: DataOptions,
    model: ModelOptions,
) -> Tokenisation:
    name = data.template
    if name is not None and name not in TEMPLATES and name not in MODEL_TEMPLATE_NAMES:
        raise UserError(
            f"template={name} is not known.{nearest_hint(name, [*TEMPLATES, *MODEL_TEMPLATE_NAMES])} "
            f"Use {', '.join(TEMPLATES)}, or leave it out for the model's own chat template."
        )
    template = TEMPLATES.get(name or "", Template())
    _add_special_tokens(tokenizer, template)
    encoder = TextEncoder(tokenizer, model.split_special_tokens)
    if not stage.takes_chats:
        return Tokenisation(tokenizer, encoder, stage, vision, text_end=template.text_end or tokenizer.eos_token)
    if name not in TEMPLATES:
        _check_model_template(tokenizer, data, model.model_name_or_path)
        return Tokenisation(
            tokenizer, encoder, stage, vision, ModelFormat(data, tokenizer, encoder, vision is not None)
        )
    data = replace(data, mask_history=data.mask_history or stage.takes_pairs)
    chat_format = DeclaredFormat(template, data, tokenizer, encoder)
    media = {kind: vision.unexpanded(kind) for kind in vision.kinds} if vision else {}
    if install_chat_template(tokenizer, chat_format, media):
        logger.info("The saved model will carry the %s chat template, which it is trained on.", name)
    return Tokenisation(tokenizer, encoder, stage, vision, chat_format)


def _check_model_template(tokenizer: PreTrainedTokenizerFast, data: DataOptions, model: str) -> None:
    if not tokenizer.chat_template:
        raise UserError(f"{model} has no chat template of its own. Set `template` to one of {', '.join(TEMPLATES)}.")
    for name in ("tool_format", "preserve_thinking"):
        if getattr(data, name):
            raise UserError(f"{name} cannot change the model's own chat template. Remove it, or use one of ours.")
    if data.template is not None:
        logger.warning(
            "template=%s is encoded with the model's own chat template; check it with `inspect`.", data.template
        )
    if data.default_system or not data.enable_thinking:
        logger.warning("The model's own chat template is saved as it is, without default_system or enable_thinking.")


def _add_special_tokens(tokenizer: PreTrainedTokenizerFast, template: Template) -> None:
    if template.replaces_eos:
        tokenizer.add_special_tokens({"eos_token": template.special_tokens[0]})
    if tokenizer.eos_token is None:
        tokenizer.add_special_tokens({"eos_token": "<|endoftext|>"})
    if tokenizer.pad_token is None:
        tokenizer.pad_token = tokenizer.eos_token
    if missing := [token for token in template.special_tokens if token not in tokenizer.added_tokens_encoder]:
        tokenizer.add_tokens(missing, special_tokens=True)
