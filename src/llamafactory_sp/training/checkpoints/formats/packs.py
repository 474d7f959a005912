"""Before version 3, fewer models could share the starts of sequences, so their packs held every path whole.

Packs decide the order of training, so a run that began then keeps them. Within a micro-batch it still shares what it
can, which changes no loss.
"""

from pathlib import Path

from transformers import PreTrainedConfig

from llamafactory_sp.data.templates.setup import Tokenisation
from llamafactory_sp.families import decoder_of
from llamafactory_sp.models.cost import for_packing
from llamafactory_sp.training.checkpoints.record import read_record
from llamafactory_sp.training.setup.layout import Layout

_FIRST_WITH_TODAYS_PACKS = 3
_FAILED_THE_STRUCTURAL_CHECK = ("muse_glimmer",)
"""These ran on their stock attention, though all their layers are of ordinary kinds."""


def with_packing_of(checkpoint: Path | None, layout: Layout) -> Tokenisation:
    """Return the layout's tokenisation, set to pack the samples as the checkpoint's run has from its beginning."""
    config = layout.description.config
    tokenisation = for_packing(layout.description.tokenisation, config, layout.support)
    if checkpoint and _could_not_share(config) and read_record(checkpoint).first_version < _FIRST_WITH_TODAYS_PACKS:
        return tokenisation._replace(can_share=False)
    return tokenisation


def _could_not_share(config: PreTrainedConfig) -> bool:
    decoder = decoder_of(config)
    has_new_layers = decoder.has_recurrent_layers or bool(decoder.indexed_layers)
    return has_new_layers or config.model_type in _FAILED_THE_STRUCTURAL_CHECK
