"""What differs between models: one file a family. Every file here is found by itself."""

import pkgutil
from importlib import import_module

from transformers import PreTrainedConfig

from llamafactory_sp.families.family import FAMILIES, Family

for _module in pkgutil.iter_modules(__path__):
    import_module(f"{__name__}.{_module.name}")

TEXT_FAMILIES = [name for name, family in FAMILIES.items() if family.is_tested and not family.media]
VISION_FAMILIES = [name for name, family in FAMILIES.items() if family.media]


def family_of(config: PreTrainedConfig) -> Family:
    """Of the whole checkpoint, with any towers."""
    return FAMILIES.get(config.model_type, Family)(config)


def decoder_of(config: PreTrainedConfig) -> Family:
    """Of its language model, since a vision family may hold any. One that it brings along is named after it."""
    name = config.get_text_config().model_type
    return (FAMILIES.get(name) or FAMILIES.get(name.removesuffix("_text"), Family))(config)
