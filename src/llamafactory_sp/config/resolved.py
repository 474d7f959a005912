"""Write the options of a run as a config file, which is saved beside the model and may be published with it."""

import os
import re
from collections.abc import Mapping
from dataclasses import fields
from enum import Enum
from pathlib import Path

import yaml

from llamafactory_sp.config.files import read_json_object
from llamafactory_sp.config.options import SECTIONS, Options

RESOLVED_CONFIG = "train_config.yaml"
_HEADER = "# The options that this was trained with, without secrets. `llamafactory-sp train` takes this file.\n"
_CHOSEN_BY_THE_RUN = ("tiled_mlp", "use_unsloth_gc", "keep_attention_results")
_SECRET = r"[\w-]*(?:token|key|secret|password|credentials?|signature|sig|auth|authorization)"
_SECRET_NAME = re.compile(_SECRET, re.IGNORECASE)
_SECRET_IN_TEXT = (
    re.compile(r"(?<=://)[^/\s:]+:(?!\d+/)\S*@"),  # a URL's user and password, which may hold slashes
    re.compile(r"(?<=://)[^/\s]+@"),  # a token in their place
    re.compile(rf"(?<![^?&,]){_SECRET}=[^&,\s]*&?", re.IGNORECASE),  # in a URL's query, or in optim_args
    re.compile(r"\bhf_[A-Za-z0-9]{30,}"),
)


def resolved_yaml(options: Options) -> str:
    """Return every option with the value that it has in this run."""
    blocks = [_HEADER]
    for part in (*SECTIONS, "trainer"):
        section = getattr(options, part)
        values = {field.name: getattr(section, field.name) for field in fields(section) if field.init}
        is_from_folder = options.data.tokenized_path and part in ("data", "vision")
        for name in values.keys() - options.given:
            # The run did not go by these defaults, and stating them would overrule the next run's choice or folder.
            if name in _CHOSEN_BY_THE_RUN or is_from_folder:
                del values[name]
        if isinstance(values.get("deepspeed"), str):
            values["deepspeed"] = read_json_object(Path(values["deepspeed"]).expanduser())
        if values:
            blocks.append(yaml.safe_dump(_without_secrets(values), sort_keys=False, allow_unicode=True))
    return "\n".join(blocks)


def _without_secrets(value: object) -> object:
    """Return the value in YAML's plain types, without keys and parts of URLs that look like secrets."""
    if isinstance(value, Mapping):
        return {name: _without_secrets(item) for name, item in value.items() if not _SECRET_NAME.fullmatch(str(name))}
    if isinstance(value, list | tuple):
        return [_without_secrets(item) for item in value]
    if isinstance(value, Enum):
        return value.value
    if isinstance(value, str | os.PathLike):
        text = str(value)
        for pattern in _SECRET_IN_TEXT:
            text = pattern.sub("", text)
        return text
    if isinstance(value, bool | int | float | None):
        return value
    return str(value)
