"""The files that hold a model's weights."""

from contextlib import suppress
from pathlib import Path

from transformers.utils import SAFE_WEIGHTS_NAME, WEIGHTS_NAME, cached_file

from llamafactory_sp.config.files import read_json_object
from llamafactory_sp.config.options import ModelOptions


def weight_files(options: ModelOptions, *, downloads: bool = False) -> list[Path]:
    """Those that `from_pretrained` reads."""

    def fetch(name: str) -> Path:
        settings = {"revision": options.model_revision, "cache_dir": options.cache_dir}
        return Path(cached_file(options.model_name_or_path, name, local_files_only=not downloads, **settings) or name)

    def find(name: str) -> Path | None:
        with suppress(OSError):
            return fetch(name)
        return None

    for name in (SAFE_WEIGHTS_NAME, WEIGHTS_NAME):
        if whole := find(name):
            return [whole]
        if index := find(f"{name}.index.json"):
            return [fetch(part) for part in sorted(set(read_json_object(index)["weight_map"].values()))]
    raise OSError(f"it has no {SAFE_WEIGHTS_NAME}")
