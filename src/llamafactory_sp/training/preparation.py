"""The steps before weights load, which the commands share."""

from collections.abc import Iterator
from typing import Any, NamedTuple

from llamafactory_sp.config.options import Options
from llamafactory_sp.data.prepare import PreparedData
from llamafactory_sp.data.templates.setup import Tokenisation, set_up_tokenisation
from llamafactory_sp.models.loading import load_config, load_tokenizer, load_vision, needed_vocabulary


class ModelDescription(NamedTuple):
    config: Any
    tokenisation: Tokenisation
    vocabulary_size: int
    """What the embeddings must hold."""


def describe_model(options: Options) -> ModelDescription:
    config, tokenizer = load_config(options), load_tokenizer(options)
    tokenisation = set_up_tokenisation(tokenizer, options, load_vision(config, tokenizer, options.model))
    size = needed_vocabulary(config, tokenizer, options)
    return ModelDescription(
        config, tokenisation._replace(first_stray_token=size if size < len(tokenizer) else None), size
    )


def data_warnings(data: PreparedData) -> Iterator[str]:
    for dataset in data.datasets:
        yield from (f"{dataset.name}: {warning}" for warning in dataset.report.warnings())
