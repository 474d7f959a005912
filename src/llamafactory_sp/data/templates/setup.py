"""Choosing the chat format, and fitting the tokenizer to it."""

import logging
from dataclasses import replace
from typing import Any, NamedTuple

from llamafactory_sp.config.options import Options
from llamafactory_sp.data.media.family import VisionFamily
from llamafactory_sp.data.templates.declared import DeclaredFormat
from llamafactory_sp.data.templates.interface import ChatFormat
from llamafactory_sp.data.templates.model_template import ModelFormat
from llamafactory_sp.data.templates.saved import install_chat_template
from llamafactory_sp.data.templates.table import MODEL_TEMPLATE_NAMES, TEMPLATES, Template
from llamafactory_sp.data.templates.text_encoder import TextEncoder
from llamafactory_sp.errors import UserError, nearest_hint

logger = logging.getLogger(__name__)


class Tokenisation(NamedTuple):
    tokenizer: Any
    encoder: TextEncoder
    chat_format: ChatFormat | None
    """None in pre-training."""
    vision: VisionFamily | None = None
    first_stray_token: int | None = None
    """From here on, the tokenizer's tokens have no row in the model."""

    def to_save(self) -> Any:
        """The processor of a vision model, and otherwise the tokenizer."""
        if self.vision is None:
            return self.tokenizer
        self.vision.processor.chat_template = self.tokenizer.chat_template
        return self.vision.processor


def set_up_tokenisation(tokenizer: Any, options: Options, vision: VisionFamily | None = None) -> Tokenisation:
    name = options.data.template
    if name is not None and name not in TEMPLATES and name not in MODEL_TEMPLATE_NAMES:
        raise UserError(
            f"template={name} is not known.{nearest_hint(name, [*TEMPLATES, *MODEL_TEMPLATE_NAMES])} "
            f"Use {', '.join(TEMPLATES)}, or leave it out for the model's own chat template."
        )
    template = TEMPLATES.get(name or "")
    _add_special_tokens(tokenizer, template or Template())
    encoder = TextEncoder(tokenizer, options.model.split_special_tokens)
    if options.run.stage == "pt":
        return Tokenisation(tokenizer, encoder, None, vision)
    if template is None:
        return Tokenisation(tokenizer, encoder, _model_format(tokenizer, encoder, options, vision is not None), vision)
    # Only the last answer of a pair is trained on.
    data = replace(options.data, mask_history=True) if options.run.stage == "dpo" else options.data
    chat_format = DeclaredFormat(template, data, tokenizer, encoder)
    if install_chat_template(
        tokenizer, chat_format, {kind: vision.unexpanded(kind) for kind in vision.kinds} if vision else {}
    ):
        logger.info("The saved model will carry the %s chat template, which it is trained on.", name)
    return Tokenisation(tokenizer, encoder, chat_format, vision)


def _model_format(tokenizer: Any, encoder: TextEncoder, options: Options, takes_parts: bool) -> ModelFormat:
    data = options.data
    if not tokenizer.chat_template:
        raise UserError(
            f"{options.model.model_name_or_path} has no chat template of its own. "
            f"Set `template` to one of {', '.join(TEMPLATES)}."
        )
    for name in ("tool_format", "preserve_thinking"):
        if getattr(data, name):
            raise UserError(f"{name} cannot change the model's own chat template. Remove it, or use one of ours.")
    if data.template is not None:
        logger.warning(
            "template=%s is encoded with the model's own chat template; check it with `inspect`.", data.template
        )
    if data.default_system or not data.enable_thinking:
        logger.warning("The model's own chat template is saved as it is, without default_system or enable_thinking.")
    return ModelFormat(data, tokenizer, encoder, takes_parts)


def _add_special_tokens(tokenizer: Any, template: Template) -> None:
    if template.replaces_eos:
        tokenizer.add_special_tokens({"eos_token": template.special_tokens[0]})
    if tokenizer.eos_token is None:
        tokenizer.add_special_tokens({"eos_token": "<|endoftext|>"})
    if tokenizer.pad_token is None:
        tokenizer.pad_token = tokenizer.eos_token
    if missing := [token for token in template.special_tokens if token not in tokenizer.added_tokens_encoder]:
        tokenizer.add_tokens(missing, special_tokens=True)
