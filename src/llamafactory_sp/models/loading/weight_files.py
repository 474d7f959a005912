"""The files that hold a model's weights."""

import json
from pathlib import Path

from torch import Tensor
from transformers.modeling_utils import load_state_dict
from transformers.utils import SAFE_WEIGHTS_NAME, WEIGHTS_NAME
from transformers.utils.hub import cached_files

from llamafactory_sp.config.options import ModelOptions


def weight_files(options: ModelOptions, *, downloads: bool = False) -> list[Path]:
    """Return the files that `from_pretrained` reads."""

    def fetch(names: list[str]) -> list[Path]:
        paths = cached_files(
            options.model_name_or_path,
            names,
            revision=options.model_revision,
            cache_dir=options.cache_dir,
            local_files_only=not downloads,
        )
        return [Path(path) for path in paths or names]

    failures: list[OSError] = []

    def find(name: str) -> Path | None:
        try:
            return fetch([name])[0]
        except OSError as error:
            failures.append(error)
            return None

    for name in (SAFE_WEIGHTS_NAME, WEIGHTS_NAME):
        if whole := find(name):
            return [whole]
        if index := find(f"{name}.index.json"):
            parts = json.loads(index.read_bytes())["weight_map"].values()
            return fetch(sorted(set(parts)))
    raise failures[0]  # its message tells a missing file from a failed download


def stored_tensors(options: ModelOptions, device: str) -> dict[str, Tensor]:
    """Return the tensors as the files hold them. For the meta device, only the files' headers are read."""
    tensors: dict[str, Tensor] = {}
    for path in weight_files(options, downloads=True):
        tensors |= load_state_dict(path, device)
    return tensors
