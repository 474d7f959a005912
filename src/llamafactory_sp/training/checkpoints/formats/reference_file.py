"""Reading the reference model's log-probabilities from a checkpoint of any release."""

import logging
from pathlib import Path

from safetensors import safe_open
from safetensors.torch import load_file

from llamafactory_sp.config.options import Options
from llamafactory_sp.errors import UserError
from llamafactory_sp.training.stages.reference import (
    REFERENCE_FILE,
    REFERENCE_VERSION,
    WITH_ADAPTER,
    includes_adapter,
)
from llamafactory_sp.training.stages.stage import StoredReference

logger = logging.getLogger(__name__)


def read_reference(checkpoint: Path | None, options: Options) -> StoredReference | None:
    """Return None for a new run. A checkpoint without the file has no values."""
    if checkpoint is None:
        return None
    path = checkpoint / REFERENCE_FILE
    with_adapter = includes_adapter(options)
    if not path.is_file():
        return StoredReference({}, with_adapter)
    with safe_open(path, "pt") as file:
        metadata = file.metadata() or {}
    # The first release wrote the same content without any metadata.
    if metadata.get("format_version", REFERENCE_VERSION) != REFERENCE_VERSION:
        raise UserError(f"{path} comes from a newer llamafactory-sp. Upgrade to resume from it.")
    if with_adapter and WITH_ADAPTER not in metadata:
        adapter = options.lora.continued_adapter
        logger.warning("An earlier release began this run, so its reference stays the model without %s.", adapter)
        with_adapter = False
    return StoredReference(load_file(path), with_adapter)
