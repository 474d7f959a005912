"""`tokenized_path`: finished samples that users keep, in a format that every later release must open."""

import json
from collections.abc import Mapping
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import xxhash

from llamafactory_sp.config.files import read_json_object
from llamafactory_sp.config.options import Options
from llamafactory_sp.data.cache import TokenisedDataset
from llamafactory_sp.data.folders import atomic_folder
from llamafactory_sp.data.media.processor import FAMILY_OPTIONS
from llamafactory_sp.data.reading.catalog import DatasetEntry
from llamafactory_sp.data.reading.sources import MemorySource
from llamafactory_sp.data.report import LISTED_PROBLEMS, Report
from llamafactory_sp.data.samples import SCHEMA, SampleFile, Samples, record_batch
from llamafactory_sp.data.templates.setup import Tokenisation
from llamafactory_sp.errors import UserError, first_line, refuse

FORMAT_VERSION = 2
_VERSION_WITHOUT_TREES = 1
"""Releases that read only this one would take a tree's tokens for one sequence."""
MANIFEST = "llamafactory_sp.json"
_TOKENS_AT_A_TIME = 2**22
_ALWAYS_COMPARED = ("stage", "template", "cutoff_len", "vocabulary")
_COMPARED_IF_GIVEN = (
    *("dataset", "eval_dataset", "val_size", "max_samples", "mix_strategy", "interleave_probs", "overlong_samples"),
    *("train_on_prompt", "mask_history", "default_system", "enable_thinking", "preserve_thinking", "tool_format"),
    *("split_special_tokens", "image_max_pixels", "image_min_pixels", "video_max_pixels", "video_min_pixels"),
    *("video_fps", "video_maxlen", "split_turns", "sample_by"),
)


def save_tokenized(folder: Path, splits: Mapping[str, Samples], options: Options, tokenisation: Tokenisation) -> None:
    with atomic_folder(folder, "Free some space, or choose another tokenized_path.") as draft:
        has_trees = options.data.split_turns
        schema = SCHEMA if has_trees else SCHEMA.remove(SCHEMA.get_field_index("tree"))
        for split, samples in splits.items():
            _write_samples(draft / f"{split}.arrow", samples, schema)
        manifest = {
            "format_version": FORMAT_VERSION if has_trees else _VERSION_WITHOUT_TREES,
            "splits": list(splits),
            "settings": _settings(options, tokenisation),
        }
        (draft / MANIFEST).write_text(json.dumps(manifest, indent=2) + "\n")


def load_tokenized(folder: Path, options: Options, tokenisation: Tokenisation) -> dict[str, TokenisedDataset]:
    manifest = read_json_object(folder / MANIFEST)
    if manifest.get("format_version") not in (_VERSION_WITHOUT_TREES, FORMAT_VERSION):
        raise UserError(
            f"tokenized_path {folder} has format version {manifest.get('format_version')}, and this release reads "
            f"up to version {FORMAT_VERSION}. Upgrade llamafactory-sp, or choose a new folder."
        )
    stored, wanted = {"split_turns": False} | manifest["settings"], _settings(options, tokenisation)
    refuse(
        f"tokenized_path {folder} was written with {name}={stored[name]}, not {value}. "
        "Restore the setting, or choose a new folder."
        for name, value in wanted.items()
        if stored.get(name, value) != value
        and (name in options.given or name not in _COMPARED_IF_GIVEN + FAMILY_OPTIONS)
    )
    datasets = {}
    for split in manifest["splits"]:
        path = folder.absolute() / f"{split}.arrow"
        try:
            file = SampleFile(path, split)
        except (pa.ArrowException, OSError) as error:
            raise UserError(f"{path} is damaged: {first_line(error)} Delete the folder to write it again.") from None
        missing = (
            f"{origin}: {name} no longer exists. Restore it."
            for origin, name in file.media_files()
            if not Path(name).is_file()
        )
        refuse(islice(missing, LISTED_PROBLEMS))
        count = len(file.lengths)
        datasets[split] = TokenisedDataset(f"{folder}/{split}", path, Report(rows=count, samples=count))
    return datasets


def upstream_sources(folder: Path) -> dict[str, list[MemorySource]]:
    """The splits of a folder that LLaMA-Factory wrote, as rows of token ids."""
    from datasets import DatasetDict, load_from_disk

    try:
        stored = load_from_disk(str(folder))
    except (OSError, pa.ArrowException):
        raise UserError(
            f"tokenized_path {folder} exists, but holds no tokenised data. Choose a new or an empty folder."
        ) from None
    sources: dict[str, list[MemorySource]] = {}
    for name, dataset in (stored if isinstance(stored, DatasetDict) else {"train": stored}).items():
        files = tuple(Path(file["filename"]) for file in dataset.cache_files)
        source = MemorySource(DatasetEntry(name=f"{folder}/{name}"), dataset, files)
        sources.setdefault("train" if name == "train" else "eval", []).append(source)
    return sources


def _settings(options: Options, tokenisation: Tokenisation) -> dict[str, Any]:
    vocabulary = json.dumps(sorted(tokenisation.tokenizer.get_vocab().items())).encode()
    values = options.by_name() | {"vocabulary": xxhash.xxh3_64_hexdigest(vocabulary)}
    of_family = tokenisation.vision.own_options if tokenisation.vision else ()
    settings = {name: values[name] for name in _ALWAYS_COMPARED + _COMPARED_IF_GIVEN + of_family}
    if not tokenisation.stage.takes_chats:  # here packing shapes the samples themselves
        settings |= {"packing": tokenisation.stage.packs(options.data), "neat_packing": options.data.neat_packing}
    return json.loads(json.dumps(settings))


def _write_samples(path: Path, samples: Samples, schema: pa.Schema) -> None:
    cuts = np.flatnonzero(np.diff(np.cumsum(samples.lengths) // _TOKENS_AT_A_TIME)) + 1
    with pa.ipc.new_file(str(path), schema) as writer:
        for indices in np.split(np.arange(len(samples.lengths)), cuts):
            batch = [samples[index] for index in indices.tolist()]
            writer.write_batch(record_batch((indices + 1).tolist(), batch).select(schema.names))
