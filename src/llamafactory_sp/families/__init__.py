"""What differs between models. Each family is a subclass of `Family` in a file of its own.

Every file here is imported, and each subclass registers itself under its `model_types`. Start at family.py.
"""

import pkgutil
from collections import ChainMap
from collections.abc import Callable
from importlib import import_module

from torch import Tensor, nn
from transformers import PreTrainedConfig
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from llamafactory_sp.attention.indexed.shard import Index
from llamafactory_sp.families.family import FAMILIES, Family

for _module in pkgutil.iter_modules(__path__):
    import_module(f"{__name__}.{_module.name}")

TEXT_FAMILIES = [
    name
    for name, family in FAMILIES.items()
    if family.is_tested and not family.media and name in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES
]
"""The tested families whose checkpoints have no towers."""
VISION_FAMILIES = [name for name, family in FAMILIES.items() if family.media]
RECURRENT_FORWARDS = ChainMap(*(family.recurrent_forwards for family in FAMILIES.values()))
"""Our forwards for the recurrent layers of all families, so that none is missed however a config names its decoder."""
_INDEXERS = ChainMap(*(family.indexers for family in FAMILIES.values()))


def family_of(config: PreTrainedConfig) -> Family:
    """Return the family of the whole checkpoint, with any towers."""
    family_class = FAMILIES.get(config.model_type, Family)
    return family_class(config)


def decoder_of(config: PreTrainedConfig) -> Family:
    """Return the family of the checkpoint's language model. A vision model may hold a decoder of any family."""
    model_type = config.get_text_config().model_type
    if model_type not in FAMILIES:
        # A decoder that exists only inside a vision model is named after it, such as qwen2_vl_text.
        model_type = model_type.removesuffix("_text")
    family_class = FAMILIES.get(model_type, Family)
    return family_class(config)


def recurrent_forward(module: nn.Module) -> Callable[..., Tensor] | None:
    """Return our forward for a recurrent layer, or None for any other module."""
    return RECURRENT_FORWARDS.get(_stock_class_name(module))


def index_function(module: nn.Module) -> Callable[..., Index] | None:
    """Return our function for an indexer of sparse attention, or None for any other module."""
    return _INDEXERS.get(_stock_class_name(module))


def _stock_class_name(module: nn.Module) -> str:
    """Return the name of a class of transformers, or nothing. A repository's class of that name may do anything."""
    module_class = type(module)
    return module_class.__name__ if module_class.__module__.startswith("transformers.") else ""
