"""What is known of a model before its weights load."""

from datetime import date
from typing import NamedTuple

from transformers import PreTrainedConfig

from llamafactory_sp.config.options import Options
from llamafactory_sp.data.reading.stage import DataStage
from llamafactory_sp.data.templates.setup import Tokenisation, set_up_tokenisation
from llamafactory_sp.models.loading.pretrained import (
    load_config,
    load_processor,
    load_tokenizer,
    media_of,
    needed_vocabulary,
)


class ModelDescription(NamedTuple):
    config: PreTrainedConfig
    tokenisation: Tokenisation
    vocabulary_size: int
    """What the embeddings must hold."""


def describe_model(options: Options, stage: DataStage) -> ModelDescription:
    model, adapters = options.model, options.lora.adapter_name_or_path
    config, tokenizer = load_config(model, adapters, options.data.cutoff_len), load_tokenizer(model, adapters)
    processor = load_processor(config, tokenizer, model)
    own_chat_template = tokenizer.chat_template
    tokenisation = set_up_tokenisation(tokenizer, media_of(config, processor), stage, options.data, model)
    tokenisation = tokenisation._replace(own_chat_template=own_chat_template)
    size = needed_vocabulary(config, tokenizer, model, adapters)
    if model.resize_vocab and size > config.get_text_config().vocab_size:
        tokenisation = tokenisation._replace(has_new_tokens=True)
    stray = size if size < len(tokenizer) else None
    return ModelDescription(
        config, tokenisation._replace(processor=processor, first_stray_token=stray, day=date.today()), size
    )
