"""Every name that a config may hold, with its type."""

from dataclasses import MISSING, fields
from functools import cache
from typing import Any, get_type_hints

from llamafactory_sp.config.options import SECTIONS
from llamafactory_sp.config.upstream import LACKING, RENAMED, TRANSLATED

_OUR_TRAINER_DEFAULTS = {
    "logging_nan_inf_filter": False,  # a NaN must show
    "log_on_each_node": False,
    "log_level_replica": "error",
    "ddp_find_unused_parameters": False,  # every rank runs every module
}


@cache
def trainer_defaults() -> dict[str, Any]:
    from transformers import TrainingArguments

    defaults = {
        field.name: field.default_factory() if field.default_factory is not MISSING else field.default
        for field in fields(TrainingArguments)
        if field.init and field.name not in RENAMED
    }
    return defaults | _OUR_TRAINER_DEFAULTS


@cache
def declared_types() -> dict[str, Any]:
    from transformers import TrainingArguments

    types: dict[str, Any] = {name: str if default is None else type(default) for name, default in LACKING.items()}
    types |= {field.name: field.type for field in fields(TrainingArguments) if field.init}
    types |= TRANSLATED
    for section in SECTIONS.values():
        types |= get_type_hints(section)
    return types | {old: types[new] for old, new in RENAMED.items()}
