"""Choosing the chat format, and fitting the tokenizer to it."""

import logging
from collections.abc import Mapping, Sequence
from datetime import date
from typing import NamedTuple

from transformers import PreTrainedTokenizerFast, ProcessorMixin

from llamafactory_sp.config.options import DataOptions, ModelOptions
from llamafactory_sp.data.conversations.conversation import Conversation, UnusableRow
from llamafactory_sp.data.conversations.media_tags import media_tags
from llamafactory_sp.data.media.processor import MediaProcessor
from llamafactory_sp.data.reading.stage import DataStage
from llamafactory_sp.data.templates.declared import DeclaredFormat
from llamafactory_sp.data.templates.interface import ChatFormat, Dialogue, Syntax
from llamafactory_sp.data.templates.model_template import ModelFormat
from llamafactory_sp.data.templates.quoting import delimiters_in
from llamafactory_sp.data.templates.saved import install_chat_template, install_defaults
from llamafactory_sp.data.templates.table import MODEL_TEMPLATE_NAMES, TEMPLATES, Template
from llamafactory_sp.data.templates.text_encoder import TextEncoder
from llamafactory_sp.data.templates.vendor import VendorTemplate
from llamafactory_sp.errors import UserError, nearest_hint

logger = logging.getLogger(__name__)

_USUAL = "chatml, default, llama3 or qwen"


class Tokenisation(NamedTuple):
    """All that turns a run's rows into tokens, and the tokenizer that is saved with its model."""

    tokenizer: PreTrainedTokenizerFast
    encoder: TextEncoder
    stage: DataStage
    vision: MediaProcessor | None
    chat_format: ChatFormat | None = None
    """It is None for plain text."""
    text_ends: tuple[str, str] = ("", "")
    """What opens and what closes a plain text."""
    first_stray_token: int | None = None
    """From here on, the tokenizer's tokens have no embedding in the model."""
    day: date = date.min
    """The date for templates that print one."""
    notices: Sequence[str] = ()
    """How the format differs from the model's own, for `inspect`."""
    can_share: bool = True
    """Whether the model could compute a common start once."""
    state_cost: int = 0
    """The tokens that cost as much as one more branch does in its recurrent layers."""
    processor: ProcessorMixin | None = None
    """A multimodal checkpoint's processor, which is saved again even if no media was trained on."""
    has_new_tokens: bool = False
    """Whether the options or the template add tokens, even if those fill spare places in the embeddings."""
    own_chat_template: str | Mapping[str, str] | None = None
    """The model's chat template as it was loaded. The tokenizer holds the one that will be saved."""
    media_refusal: str = "the model takes text only"
    """Why a row must hold no media, if there is no `vision`."""

    def content_key(self) -> object:
        """Return what decides the tokens, besides the tokenizer, the options, the rows and the day."""
        return self.stage.name, self.first_stray_token, self.encoder.splits_special_tokens, media_tags()

    def to_save(self) -> PreTrainedTokenizerFast | ProcessorMixin:
        if self.processor is None:
            return self.tokenizer
        self.processor.chat_template = self.tokenizer.chat_template
        return self.processor


def set_up_tokenisation(
    tokenizer: PreTrainedTokenizerFast,
    vision: MediaProcessor | None,
    stage: DataStage,
    data: DataOptions,
    model: ModelOptions,
) -> Tokenisation:
    """Choose the chat format. This changes the tokenizer's special tokens and its chat template."""
    name = data.template
    if name is not None and name not in TEMPLATES and name not in MODEL_TEMPLATE_NAMES:
        raise UserError(
            f"template={name} is not known.{nearest_hint(name, [*TEMPLATES, *MODEL_TEMPLATE_NAMES])} "
            f"Use one of LLaMA-Factory's names, such as {_USUAL}, or leave it out for the model's own chat template."
        )
    template = TEMPLATES.get(name or "", Template())
    own_eos = tokenizer.eos_token
    known = len(tokenizer)
    _add_special_tokens(tokenizer, template, keeps_eos=not stage.takes_chats)
    has_new_tokens = model.adds_tokens or len(tokenizer) > known
    encoder = TextEncoder(tokenizer, model.split_special_tokens)
    tokenisation = Tokenisation(tokenizer, encoder, stage, vision, has_new_tokens=has_new_tokens)
    if not stage.takes_chats:
        adds_bos = tokenizer.encode("a")[0] == tokenizer.bos_token_id
        end = template.text_end if template.text_end in tokenizer.added_tokens_encoder else tokenizer.eos_token
        return tokenisation._replace(text_ends=(tokenizer.bos_token if adds_bos else "", end))

    chat_format: ChatFormat
    notices: Sequence[str] = ()
    if name in TEMPLATES:
        chat_format = DeclaredFormat(template, data, tokenizer, encoder, takes_pairs=stage.takes_pairs)
        media = {kind: vision.unexpanded(kind) for kind in vision.kinds} if vision else {}
        notices = install_chat_template(tokenizer, chat_format, media)
    else:
        chat_format = _model_format(tokenisation, data, model.model_name_or_path)
    if chat_format.syntax.markup:
        # These start or end a sample, or stop generation, even where the template does not write them.
        ends = filter(None, (tokenizer.bos_token, tokenizer.eos_token, tokenizer.pad_token, own_eos, template.text_end))
        encoder.guard(delimiters_in([*chat_format.syntax.markup, *ends, *_media_markup(vision)], tokenizer))
    return tokenisation._replace(chat_format=chat_format, notices=notices)


def _media_markup(vision: MediaProcessor | None) -> list[str]:
    if vision is None:
        return []
    placeholders = vision.processor.tokenizer.convert_ids_to_tokens(vision.placeholder_ids)
    return [*filter(None, placeholders), *vision.frame_tokens, *map(vision.unexpanded, vision.kinds)]


class _NoFormat(NamedTuple):
    """Stands in for a missing chat format. Rows of token ids need none, so only a conversation is an error."""

    problem: str
    syntax: Syntax = Syntax()
    stop_tokens: Sequence[str] = ()
    forgets_thoughts_at: Sequence[str] = ()

    def prints_date(self, conversation: Conversation) -> bool:
        return False

    def encode(self, conversations: Sequence[Conversation], day: date) -> list[Dialogue | UnusableRow]:
        if conversations:
            raise UserError(f"{self.problem} Set `template` to one of LLaMA-Factory's names, such as {_USUAL}.")
        return []


def _model_format(tokenisation: Tokenisation, data: DataOptions, model: str) -> ChatFormat:
    if not tokenisation.tokenizer.chat_template:
        return _NoFormat(f"{model} has no chat template of its own.")
    if data.tool_format:
        raise UserError("tool_format cannot change the model's own chat template. Remove it, or set `template`.")
    if data.template is not None:
        logger.warning(
            "template=%s is encoded with the model's own chat template; check it with `inspect`.", data.template
        )
    tokenizer = tokenisation.tokenizer
    try:
        may_think = data.enable_thinking is not False
        template = VendorTemplate(tokenizer, takes_media=bool(tokenisation.vision), may_think=may_think)
        chat_format = ModelFormat(template, data, tokenizer, tokenisation.encoder)
    except UnusableRow as problem:
        return _NoFormat(f"A plain conversation cannot be encoded: {problem}.")
    install_defaults(tokenizer, template, data)
    return chat_format


def _add_special_tokens(tokenizer: PreTrainedTokenizerFast, template: Template, *, keeps_eos: bool) -> None:
    if template.replaces_eos and not (keeps_eos and tokenizer.eos_token):
        tokenizer.add_special_tokens({"eos_token": template.special_tokens[0]})
    if tokenizer.eos_token is None:
        tokenizer.add_special_tokens({"eos_token": "<|endoftext|>"})
    if tokenizer.pad_token is None:
        tokenizer.pad_token = tokenizer.eos_token
    missing = [token for token in template.special_tokens if token not in tokenizer.added_tokens_encoder]
    if missing:
        tokenizer.add_tokens(missing, special_tokens=True)
