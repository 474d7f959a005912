"""The steps before weights load, which `train` and `inspect` share."""

from collections.abc import Iterator
from typing import Any, NamedTuple

from llamafactory_sp.config.options import Options
from llamafactory_sp.data.prepare import PreparedData
from llamafactory_sp.data.templates.setup import Tokenisation, set_up_tokenisation
from llamafactory_sp.models.loading import load_config, load_tokenizer


class ModelDescription(NamedTuple):
    config: Any
    tokenisation: Tokenisation


def describe_model(options: Options) -> ModelDescription:
    config = load_config(options)
    return ModelDescription(config, set_up_tokenisation(load_tokenizer(options), options))


def data_warnings(data: PreparedData) -> Iterator[str]:
    for dataset in data.datasets:
        yield from (f"{dataset.name}: {warning}" for warning in dataset.report.warnings())
