"""Looking a dataset's name up in dataset_info.json, or taking it as a path."""

import glob
import logging
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, fields, replace
from difflib import get_close_matches
from pathlib import Path
from typing import Literal

from llamafactory_sp.config.files import read_json_object
from llamafactory_sp.config.options import Count, DataOptions
from llamafactory_sp.config.values import read_value
from llamafactory_sp.errors import UserError, nearest_hint

logger = logging.getLogger(__name__)

COLUMNS = ("prompt", "query", "response", "messages", "history", "system", "tools", "thought", "chosen", "rejected")
SIGNAL_COLUMNS = ("kto_tag", "weight")
MEDIA_COLUMNS = ("images", "videos", "audios")
TAGS = ("role_tag", "content_tag", "user_tag", "assistant_tag", "observation_tag", "function_tag", "system_tag")
_TYPO_SIMILARITY = 0.8
_OTHER_SOURCES = ("ms_hub_url", "om_hub_url", "script_url", "cloud_file_name")


@dataclass(frozen=True, kw_only=True)
class DatasetEntry:
    """A dataset as an entry of dataset_info.json describes it. A bare path gets the defaults."""

    name: str
    path: Path | None = None
    """The path of a file or a folder, or else a glob."""
    hf_hub_url: str | None = None
    subset: str | None = None
    split: str = "train"
    folder: str | None = None
    formatting: Literal["alpaca", "sharegpt", "openai"] | None = None
    """None when each row's keys tell the layout."""
    sample_by: Literal["line", "document"] = "line"
    ranking: bool = False
    num_samples: Count | None = None
    columns: Mapping[str, str | None] = field(default_factory=dict)
    tags: Mapping[str, str | None] = field(default_factory=dict)
    is_only_evaluated: bool = False
    """Whether the run evaluates on it and does not train on it, so that its held-out files are welcome."""


_NOT_WRITTEN = ("name", "path", "is_only_evaluated")
_FIELDS: dict[str, object] = {spec.name: spec.type for spec in fields(DatasetEntry) if spec.name not in _NOT_WRITTEN}
_FIELDS |= {"file_name": str, "columns": dict, "tags": dict}


def find_dataset(name: str, options: DataOptions) -> DatasetEntry:
    """Return the entry of that name in dataset_info.json, or else an entry for the name as a path."""
    is_only_evaluated = name in options.eval_dataset and name not in options.dataset
    return replace(_find_entry(name, options), is_only_evaluated=is_only_evaluated)


def _find_entry(name: str, options: DataOptions) -> DatasetEntry:
    dataset_dir = Path(options.dataset_dir).expanduser()
    catalog_path = dataset_dir / "dataset_info.json"
    catalog = read_json_object(catalog_path) if catalog_path.exists() else {}
    if name in catalog:
        where = f"{catalog_path}, entry {name}"
        try:
            return _read_entry(name, catalog[name], options, where)
        except UserError as error:
            raise UserError(f"{where}: {error}") from None
    path = _locate(name, Path()) or _locate(name, dataset_dir)
    if path:
        other = dataset_dir / name
        if other.exists() and other.resolve() != path.resolve() and not name.startswith("."):
            raise UserError(
                f"The dataset {name} is both in the working folder and in dataset_dir. Write ./{name} or {other}."
            )
        return DatasetEntry(name=name, path=path, sample_by=options.sample_by)
    if glob.has_magic(name):
        raise UserError(f"The dataset {name} matches no file, here or under {dataset_dir}. Check it, and dataset_dir.")
    if not catalog_path.exists():
        raise UserError(f"The dataset {name} is not a file, and there is no {catalog_path}. Check dataset_dir.")
    raise UserError(
        f"The dataset {name} is neither a file nor an entry of {catalog_path}.{nearest_hint(name, catalog)}"
    )


def matches(pattern: Path) -> list[Path]:
    """Return the paths that a glob matches, sorted."""
    # Path.glob takes no absolute pattern, and would match hidden files.
    found = glob.iglob(str(pattern), recursive=True)  # noqa: PTH207
    return sorted(map(Path, filter(os.path.lexists, found)))  # `a/**` gives `a` even if there is none


def _locate(written: str, folder: Path) -> Path | None:
    """Return the path or the glob under that folder, if it finds anything. A name that exists is never a glob."""
    relative = Path(written).expanduser()
    if (folder / relative).exists():
        return folder / relative
    pattern = glob.escape(str(folder)) / relative
    if glob.has_magic(written) and matches(pattern):
        return pattern
    return None


def _read_entry(name: str, written: object, options: DataOptions, where: str) -> DatasetEntry:
    if not isinstance(written, dict):
        raise UserError('it must be an object such as {"file_name": "chats.jsonl"}.')
    written = _only_known_keys(written, [*_FIELDS, *_OTHER_SOURCES, "file_sha1"], "field", where)
    entry = {}
    for key, field_type in _FIELDS.items():
        if written.get(key) is not None:
            entry[key] = read_value(key, written[key], field_type)
    for key, allowed in (("columns", COLUMNS + MEDIA_COLUMNS + SIGNAL_COLUMNS), ("tags", TAGS)):
        names = _only_known_keys(entry.get(key, {}), allowed, f"name under {key}", where)
        entry[key] = {role: value and read_value(role, value, str) for role, value in names.items()}
    if entry["columns"].get("audios"):
        raise UserError("it has audios, which cannot be trained on. Choose a dataset without sound.")
    file_name = entry.pop("file_name", None)
    if "hf_hub_url" not in entry:
        if file_name is None:
            others = "".join(f" {source} is not supported." for source in _OTHER_SOURCES if source in written)
            raise UserError(f"it needs a file_name or an hf_hub_url.{others}")
        dataset_dir = Path(options.dataset_dir).expanduser()
        entry["path"] = _locate(file_name, dataset_dir)
        if entry["path"] is None:
            lack = "matches no file" if glob.has_magic(file_name) else "does not exist"
            raise UserError(f"{dataset_dir / file_name} {lack}. A relative file_name starts from dataset_dir.")
    return DatasetEntry(name=name, **{"formatting": "alpaca", "sample_by": options.sample_by, **entry})


def _only_known_keys(written: Mapping[str, object], allowed: Sequence[str], kind: str, where: str) -> dict[str, object]:
    """Return the allowed keys with their values, and warn of the others.

    People keep notes in other keys, which LLaMA-Factory ignores. A misspelt key would change the data, and is refused.
    """
    absent = [name for name in allowed if name not in written]
    for name in written:
        if name in allowed:
            continue
        meant = get_close_matches(name, absent, n=1, cutoff=_TYPO_SIMILARITY)
        if meant:
            raise UserError(f"{name} is not a {kind}. Did you mean {meant[0]}? Correct it, or remove it.")
        logger.warning("%s: %s is ignored, as it is not a %s. Those are %s.", where, name, kind, ", ".join(allowed))
    return {name: value for name, value in written.items() if name in allowed}
