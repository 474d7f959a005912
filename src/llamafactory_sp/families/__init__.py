"""What differs between models: one file a family. Every file here is found by itself."""

import pkgutil
from collections import ChainMap
from collections.abc import Callable
from importlib import import_module

from torch import Tensor, nn
from transformers import PreTrainedConfig

from llamafactory_sp.families.family import FAMILIES, Family

for _module in pkgutil.iter_modules(__path__):
    import_module(f"{__name__}.{_module.name}")

TEXT_FAMILIES = [name for name, family in FAMILIES.items() if family.is_tested and not family.media]
VISION_FAMILIES = [name for name, family in FAMILIES.items() if family.media]
RECURRENT_FORWARDS = ChainMap(*(family.recurrent_forwards for family in FAMILIES.values()))
"""Of all families, so that no config's way of naming its decoder can leave such a layer with its stock forward."""


def family_of(config: PreTrainedConfig) -> Family:
    """Of the whole checkpoint, with any towers."""
    return FAMILIES.get(config.model_type, Family)(config)


def decoder_of(config: PreTrainedConfig) -> Family:
    """Of its language model, since a vision family may hold any. One that it brings along is named after it."""
    name = config.get_text_config().model_type
    return (FAMILIES.get(name) or FAMILIES.get(name.removesuffix("_text"), Family))(config)


def recurrent_forward(module: nn.Module) -> Callable[..., Tensor] | None:
    """Ours, if the module is transformers' own. A repository's class of the same name may compute anything."""
    kind = type(module)
    return RECURRENT_FORWARDS.get(kind.__name__) if kind.__module__.startswith("transformers.") else None
