"""Loading a model's tokenizer and processor, and fitting the model to their tokens."""

import logging
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import cast

import transformers
from transformers import PreTrainedConfig, PreTrainedModel, PreTrainedTokenizerFast, ProcessorMixin

from llamafactory_sp.config.options import ModelOptions
from llamafactory_sp.data.media.processor import MediaProcessor
from llamafactory_sp.data.templates.setup import Tokenisation
from llamafactory_sp.errors import UserError, first_line
from llamafactory_sp.families import family_of
from llamafactory_sp.models.loading.hub import explaining_failure, hub_settings
from llamafactory_sp.models.tuning.adapter_files import adapter_file
from llamafactory_sp.models.tuning.adapters import read_base_changes

logger = logging.getLogger(__name__)


def load_tokenizer(options: ModelOptions, adapters: Sequence[str]) -> PreTrainedTokenizerFast:
    """Return the tokenizer with the options' tokens. It is an adapter's own, if any, as that may have more tokens."""
    saved = [name for name in adapters if adapter_file(name, "tokenizer.json")]
    if saved:
        options = replace(options, model_name_or_path=saved[-1], model_revision="main")
    tokenizer = published_tokenizer(options)
    if not isinstance(tokenizer, PreTrainedTokenizerFast) or tokenizer.vocab_size <= len(tokenizer.all_special_tokens):
        raise UserError(f"{options.model_name_or_path} has no usable tokenizer. Add its tokenizer.json to the folder.")
    tokenizer.add_tokens(list(options.add_tokens))
    tokenizer.add_tokens(list(options.add_special_tokens), special_tokens=True)
    return tokenizer


def published_tokenizer(options: ModelOptions) -> PreTrainedTokenizerFast:
    """Return the model's tokenizer, without anything that the options add."""
    name = options.model_name_or_path
    with explaining_failure("tokenizer", options):
        # With mistral-common installed, transformers would pick its tokenizer, which takes no template and no tokens.
        tokenizer = transformers.AutoTokenizer.from_pretrained(name, mistral_format=False, **hub_settings(options))
        vocabulary = str(tokenizer.init_kwargs.get("vocab_file"))
        if Path(vocabulary).name == "tekken.json" and tokenizer.eos_token is None:
            from transformers.integrations.mistral.tokenizer import convert_tekken_tokenizer  # imports mistral-common

            # Without a tokenizer_config.json, only this conversion says which tokens start and end a text.
            tokenizer = convert_tekken_tokenizer(vocabulary, tokenizer.chat_template)
            tokenizer.name_or_path = name
            tokenizer.add_bos_token = True  # type: ignore[misc]  # mypy misses the setter
    return cast(PreTrainedTokenizerFast, tokenizer)


def load_processor(
    config: PreTrainedConfig, tokenizer: PreTrainedTokenizerFast, options: ModelOptions
) -> ProcessorMixin | None:
    """Return a multimodal model's processor. Text trains without it, but the saved model needs it to take media."""
    if not family_of(config).is_multimodal:
        return None
    try:
        processor = transformers.AutoProcessor.from_pretrained(
            options.model_name_or_path, mistral_format=False, **hub_settings(options)
        )
        if not isinstance(processor, ProcessorMixin):
            raise OSError("it has no preprocessor_config.json")
    except (OSError, ValueError, ImportError) as error:
        logger.warning(
            "The processor of %s could not be loaded, so rows with media are refused: %s",
            options.model_name_or_path,
            first_line(error),
        )
        return None
    if tokenizer.name_or_path == options.model_name_or_path:  # and not an adapter's
        tokenizer.chat_template = processor.chat_template or tokenizer.chat_template
    processor.tokenizer = tokenizer
    return processor


def media_of(config: PreTrainedConfig, processor: ProcessorMixin | None) -> MediaProcessor | None:
    """Return what turns images into this model's inputs, or None if we train it on text only."""
    media = family_of(config).media
    if media and processor and getattr(config, "vision_config", None):
        return media(config, processor)
    return None


def needed_vocabulary(
    config: PreTrainedConfig, tokenizer: PreTrainedTokenizerFast, options: ModelOptions, adapters: Sequence[str]
) -> int:
    """Return how many tokens the embeddings must hold."""
    size_in_adapters = read_base_changes(adapters).get("vocab_size", 0)
    current_size = max(config.get_text_config().vocab_size, size_in_adapters)
    if len(tokenizer) <= current_size:
        return current_size
    if options.may_grow_vocabulary:
        return len(tokenizer)
    # Some tokenizers, such as Gemma 3's, are published with a token that has no embedding. That one needs none.
    if len(published_tokenizer(options)) == len(tokenizer):
        return current_size
    return len(tokenizer)


def grow_vocabulary(model: PreTrainedModel, size: int) -> bool:
    """Resize the embeddings and the head to hold at least `size` tokens. Return whether they had to grow."""
    if size <= model.config.get_text_config().vocab_size:
        return False
    has_weights = not model.get_input_embeddings().weight.is_meta
    model.resize_token_embeddings(size, pad_to_multiple_of=64, mean_resizing=has_weights)
    return True


def add_stop_tokens(model: PreTrainedModel, tokenisation: Tokenisation) -> None:
    """Make generation stop at the tokens that end an answer in the training template."""
    if not tokenisation.chat_format:
        return
    known = model.generation_config.eos_token_id
    known_ids = [known] if isinstance(known, int) else list(known or ())
    trained_ids = map(tokenisation.tokenizer.convert_tokens_to_ids, tokenisation.chat_format.stop_tokens)
    new_ids = [token_id for token_id in trained_ids if token_id not in known_ids]
    if new_ids:
        model.generation_config.eos_token_id = new_ids + known_ids
