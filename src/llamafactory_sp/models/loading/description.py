"""What is known of a model before its weights load."""

from datetime import date
from typing import NamedTuple

from transformers import PreTrainedConfig

from llamafactory_sp.config.options import DataOptions, LoraOptions, ModelOptions
from llamafactory_sp.data.reading.stage import DataStage
from llamafactory_sp.data.templates.setup import Tokenisation, set_up_tokenisation
from llamafactory_sp.models.loading.pretrained import load_config
from llamafactory_sp.models.loading.tokenizer import load_processor, load_tokenizer, media_of, needed_vocabulary


class ModelDescription(NamedTuple):
    config: PreTrainedConfig
    tokenisation: Tokenisation
    vocabulary_size: int
    """How many tokens the embeddings must hold."""


def describe_model(model: ModelOptions, data: DataOptions, lora: LoraOptions, stage: DataStage) -> ModelDescription:
    """Load the config, the tokenizer and the processor, and set up the template."""
    adapters = lora.adapter_name_or_path
    config = load_config(model, adapters, data.cutoff_len)
    tokenizer = load_tokenizer(model, adapters)
    processor = load_processor(config, tokenizer, model)
    own_chat_template = tokenizer.chat_template  # the next call may replace it
    tokenisation = set_up_tokenisation(tokenizer, media_of(config, processor), stage, data, model)
    vocabulary_size = needed_vocabulary(config, tokenizer, model, adapters)
    if model.resize_vocab and vocabulary_size > config.get_text_config().vocab_size:
        tokenisation = tokenisation._replace(has_new_tokens=True)
    tokenisation = tokenisation._replace(
        own_chat_template=own_chat_template,
        processor=processor,
        first_stray_token=vocabulary_size if vocabulary_size < len(tokenizer) else None,
        day=date.today(),
    )
    return ModelDescription(config, tokenisation, vocabulary_size)
