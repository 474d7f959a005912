"""Before version 3, a model with indexed attention ran on its stock attention, and its indexers were not frozen.

They got no gradient. But the optimizer lists their weights, or their adapters', and ZeRO holds those in flat buffers
with all the others. So a run that began then goes on with them, as it would have under that release.
"""

from dataclasses import replace
from pathlib import Path

from transformers import PreTrainedConfig

from llamafactory_sp.config.options import Options
from llamafactory_sp.families import decoder_of
from llamafactory_sp.training.checkpoints.record import read_record
from llamafactory_sp.training.setup.layout import Layout

_FIRST_WITH_FROZEN_INDEXERS = 3


def with_indexers_of(checkpoint: Path | None, layout: Layout) -> Layout:
    """Leave the indexers among the trained weights if the checkpoint's run began so."""
    if not _began_on_stock_attention(checkpoint, layout.description.config):
        return layout
    return replace(layout, support=layout.support._replace(unfreezes_indexers=True, trains_tower=False))


def with_towers_of(checkpoint: Path | None, options: Options, config: PreTrainedConfig) -> Options:
    """Freeze the towers of such a run. These families took no images then, whatever the options said."""
    if not _began_on_stock_attention(checkpoint, config):
        return options
    vision = replace(options.vision, freeze_vision_tower=True, freeze_multi_modal_projector=True)
    return replace(options, vision=vision)


def _began_on_stock_attention(checkpoint: Path | None, config: PreTrainedConfig) -> bool:
    if not checkpoint or not decoder_of(config).indexed_layers:
        return False
    return read_record(checkpoint).first_version < _FIRST_WITH_FROZEN_INDEXERS
