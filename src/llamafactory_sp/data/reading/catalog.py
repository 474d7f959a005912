"""Looking a dataset's name up in dataset_info.json, or taking it as a path."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Literal

from llamafactory_sp.config.files import read_json_object
from llamafactory_sp.config.options import Count, DataOptions
from llamafactory_sp.config.values import read_value
from llamafactory_sp.errors import UserError, nearest_hint

COLUMNS = ("prompt", "query", "response", "messages", "history", "system", "tools", "chosen", "rejected", "kto_tag")
MEDIA_COLUMNS = ("images", "videos", "audios")
TAGS = ("role_tag", "content_tag", "user_tag", "assistant_tag", "observation_tag", "function_tag", "system_tag")
_OTHER_SOURCES = ("ms_hub_url", "om_hub_url", "script_url", "cloud_file_name")


@dataclass(frozen=True, kw_only=True)
class DatasetEntry:
    name: str
    path: Path | None = None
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


_FIELDS: dict[str, object] = {one.name: one.type for one in fields(DatasetEntry) if one.name not in ("name", "path")}
_FIELDS |= {"file_name": str, "columns": dict, "tags": dict}


def find_dataset(name: str, options: DataOptions) -> DatasetEntry:
    dataset_dir = Path(options.dataset_dir).expanduser()
    catalog_path = dataset_dir / "dataset_info.json"
    catalog = read_json_object(catalog_path) if catalog_path.exists() else {}
    if name in catalog:
        try:
            return _read_entry(name, catalog[name], dataset_dir)
        except UserError as error:
            raise UserError(f"{catalog_path}, entry {name}: {error}") from None
    for path in (Path(name).expanduser(), dataset_dir / name):
        if path.exists():
            return DatasetEntry(name=name, path=path)
    if not catalog_path.exists():
        raise UserError(f"The dataset {name} is not a file, and there is no {catalog_path}. Check dataset_dir.")
    raise UserError(
        f"The dataset {name} is neither a file nor an entry of {catalog_path}.{nearest_hint(name, catalog)}"
    )


def _read_entry(name: str, written: object, dataset_dir: Path) -> DatasetEntry:
    if not isinstance(written, dict):
        raise UserError('it must be an object such as {"file_name": "chats.jsonl"}.')
    _check_names(written, [*_FIELDS, *_OTHER_SOURCES, "file_sha1"], "field")
    entry = {key: read_value(key, written[key], kind) for key, kind in _FIELDS.items() if written.get(key) is not None}
    for key, allowed in (("columns", COLUMNS + MEDIA_COLUMNS), ("tags", TAGS)):
        _check_names(entry.get(key, {}), allowed, f"name under {key}")
        entry[key] = {role: value and read_value(role, value, str) for role, value in entry.get(key, {}).items()}
    if entry["columns"].get("audios"):
        raise UserError("it has audios, which cannot be trained on. Choose a dataset without sound.")
    file_name = entry.pop("file_name", None)
    if "hf_hub_url" not in entry:
        if file_name is None:
            others = "".join(f" {source} is not supported." for source in _OTHER_SOURCES if source in written)
            raise UserError(f"it needs a file_name or an hf_hub_url.{others}")
        entry["path"] = dataset_dir / Path(file_name).expanduser()
        if not entry["path"].exists():
            raise UserError(f"{entry['path']} does not exist. A relative file_name starts from dataset_dir.")
    return DatasetEntry(name=name, **{"formatting": "alpaca", **entry})


def _check_names(written: Iterable[str], allowed: Sequence[str], kind: str) -> None:
    for name in written:
        if name not in allowed:
            raise UserError(f"{name} is not a {kind}." + (nearest_hint(name, allowed) or f" Use {', '.join(allowed)}."))
