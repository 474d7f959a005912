"""`tokenized_path`: finished samples that users keep, in a format that every later release must open."""

import json
from collections.abc import Collection, Mapping
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import xxhash

from llamafactory_sp.config.files import read_json_object
from llamafactory_sp.config.options import DataOptions, ModelOptions, VisionOptions
from llamafactory_sp.data.media.processor import FAMILY_OPTIONS
from llamafactory_sp.data.reading.catalog import DatasetEntry
from llamafactory_sp.data.reading.report import LISTED_PROBLEMS, Report
from llamafactory_sp.data.reading.sources import MemorySource
from llamafactory_sp.data.samples.sample import SCHEMA, SampleFile, Samples, by_dataset, record_batch
from llamafactory_sp.data.storage.cache import TokenisedDataset
from llamafactory_sp.data.storage.folders import atomic_folder
from llamafactory_sp.data.templates.setup import Tokenisation
from llamafactory_sp.data.templates.table import TEMPLATES
from llamafactory_sp.errors import UserError, first_line, refuse

FORMAT_VERSION = 4
"""2 added trees, 3 a file for each evaluation dataset, and 4 weights. A folder states the first that can read it."""
MANIFEST = "llamafactory_sp.json"
_TOKENS_AT_A_TIME = 2**22
_ALWAYS_COMPARED = ("stage", "template", "cutoff_len", "vocabulary")
_COMPARED_IF_GIVEN = (
    *("dataset", "eval_dataset", "val_size", "max_samples", "mix_strategy", "interleave_probs", "overlong_samples"),
    *("train_on_prompt", "mask_history", "default_system", "enable_thinking", "preserve_thinking", "tool_format"),
    *("split_special_tokens", "image_max_pixels", "image_min_pixels", "video_max_pixels", "video_min_pixels"),
    *("video_fps", "video_maxlen", "split_turns", "sample_by", "eval_on_each_dataset"),
    *("weight_column", "ignored_columns"),
)
_PROBE = "  It's 1234567.89 o'clock,\tÀ\u0301 ﬁne DAY!\r\n\n你好，世界 snake_case(x) 🙂  "
"""Its tokens show how a tokenizer normalises, splits and merges. Folders store their digest: never change it."""


class Recipe(NamedTuple):
    """All that decides the samples. A folder records it, and is refused under another."""

    tokenisation: Tokenisation
    data: DataOptions
    model: ModelOptions
    vision: VisionOptions


def save_tokenized(folder: Path, splits: Mapping[str, Samples], recipe: Recipe) -> None:
    tokenisation = recipe.tokenisation
    with atomic_folder(folder, "Free some space, or choose another tokenized_path.") as draft:
        has_trees = recipe.data.split_turns
        has_weights = any(map(_has_weights, splits.values()))
        is_needed = {"tree": has_trees, "weights": has_weights}
        schema = pa.schema([field for field in SCHEMA if is_needed.get(field.name, True)])
        apart = by_dataset(splits["eval"]) if "eval" in splits and recipe.data.eval_on_each_dataset else {}
        for split, samples in splits.items():
            for stem, name in _files(split, list(apart)).items():
                _write_samples(draft / f"{stem}.arrow", apart[name] if name else samples, schema)
        manifest = {
            "format_version": _oldest_version(has_trees=has_trees, has_eval_files=bool(apart), has_weights=has_weights),
            "splits": list(splits),
            **({"eval_datasets": list(apart)} if apart else {}),
            "settings": _settings(recipe),
            "tokenizer_digests": _tokenizer_digests(recipe.data.template, tokenisation),
            # A model that trains on these tokens is saved with this template, which holds the run's defaults.
            "saved_digests": {"chat template": _digest(tokenisation.tokenizer.chat_template)},
        }
        (draft / MANIFEST).write_text(json.dumps(manifest, indent=2) + "\n")


def load_tokenized(folder: Path, recipe: Recipe, given: Collection[str]) -> dict[str, list[TokenisedDataset]]:
    """Open the folder's splits. Most options must match it only if they are among those `given` by the user."""
    manifest = read_json_object(folder / MANIFEST)
    if manifest.get("format_version") not in range(1, FORMAT_VERSION + 1):
        raise UserError(
            f"tokenized_path {folder} has format version {manifest.get('format_version')}, and this release reads "
            f"up to version {FORMAT_VERSION}. Upgrade llamafactory-sp, or choose a new folder."
        )
    stored = {"split_turns": False, "eval_on_each_dataset": False, "weight_column": None} | manifest["settings"]
    wanted = _settings(recipe)
    refuse(
        f"tokenized_path {folder} was written with {name}={stored[name]}, not {value}. "
        "Restore the setting, or choose a new folder."
        for name, value in wanted.items()
        if stored.get(name, value) != value and (name in given or name not in _COMPARED_IF_GIVEN + FAMILY_OPTIONS)
    )
    stored_digests = manifest.get("tokenizer_digests", {})  # early folders have none
    saved_digests = manifest.get("saved_digests", {})
    refuse(
        f"tokenized_path {folder} was written with another {name} than {recipe.model.model_name_or_path} now has. "
        "Restore it, or choose a new folder."
        for name, digest in _tokenizer_digests(recipe.data.template, recipe.tokenisation).items()
        if digest not in (stored_digests.get(name, digest), saved_digests.get(name))
    )
    return {
        split: [
            _open(folder.absolute() / f"{stem}.arrow", name or f"{folder}/{split}", recipe.tokenisation)
            for stem, name in _files(split, manifest.get("eval_datasets", [])).items()
        ]
        for split in manifest["splits"]
    }


def _oldest_version(*, has_trees: bool, has_eval_files: bool, has_weights: bool) -> int:
    """Return the first version of the format that can hold such a folder, so that older releases open it too."""
    if has_weights:
        return 4
    if has_eval_files:
        return 3
    if has_trees:
        return 2
    return 1


def _files(split: str, eval_datasets: list[str]) -> dict[str, str | None]:
    """Return the stems of a split's files, each with the name of its dataset if it holds only that."""
    if split == "eval" and eval_datasets:
        return {f"eval-{number}": name for number, name in enumerate(eval_datasets)}
    return {split: None}


def _open(path: Path, name: str, tokenisation: Tokenisation) -> TokenisedDataset:
    try:
        file = SampleFile(path, name)
    except (pa.ArrowException, OSError) as error:
        raise UserError(f"{path} is damaged: {first_line(error)} Delete the folder to write it again.") from None
    if tokenisation.vision is None:
        with_media = (f"{origin} has media, but {tokenisation.media_refusal}." for origin, _ in file.media_files())
        refuse(islice(with_media, 1))
    missing = (
        f"{origin}: {media} no longer exists. Restore it."
        for origin, media in file.media_files()
        if not Path(media).is_file()
    )
    refuse(islice(missing, LISTED_PROBLEMS))
    return TokenisedDataset(name, path, Report(rows=len(file.lengths), samples=len(file.lengths)))


def upstream_sources(folder: Path) -> dict[str, list[MemorySource]]:
    """Return the splits of a folder that LLaMA-Factory wrote, as rows of token ids."""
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
        own_name = name.partition("validation_")[2]  # under eval_on_each_dataset
        source = MemorySource(DatasetEntry(name=own_name or f"{folder}/{name}"), dataset, files)
        sources.setdefault("train" if name == "train" else "eval", []).append(source)
    return sources


def _settings(recipe: Recipe) -> dict[str, Any]:
    """Return the options that decide the samples, as they read back from JSON."""
    tokenisation = recipe.tokenisation
    vocabulary = json.dumps(sorted(tokenisation.tokenizer.get_vocab().items())).encode()
    values = vars(recipe.data) | vars(recipe.model) | vars(recipe.vision)
    values |= {"stage": tokenisation.stage.name, "vocabulary": xxhash.xxh3_64_hexdigest(vocabulary)}
    of_family = tokenisation.vision.own_options if tokenisation.vision else ()
    settings = {name: values[name] for name in _ALWAYS_COMPARED + _COMPARED_IF_GIVEN + of_family}
    if not tokenisation.stage.takes_chats:  # here packing shapes the samples themselves
        settings |= {"packing": tokenisation.stage.packs(recipe.data), "neat_packing": recipe.data.neat_packing}
    return json.loads(json.dumps(settings))


def _tokenizer_digests(template: str | None, tokenisation: Tokenisation) -> dict[str, str]:
    """Return a digest of each thing in the model's files that decides the tokens, besides the vocabulary."""
    tokenizer = tokenisation.tokenizer
    parts: dict[str, object] = {"tokenizer": tokenizer.backend_tokenizer.encode(_PROBE, add_special_tokens=False).ids}
    end_tokens = {"bos_token": tokenizer.bos_token, "eos_token": tokenizer.eos_token}
    if not tokenisation.stage.takes_chats:
        parts["start or end token"] = tokenisation.text_ends
    elif template in TEMPLATES:
        parts["start or end token"] = end_tokens
    else:
        source = str(tokenisation.own_chat_template)
        parts["chat template"] = tokenisation.own_chat_template
        parts["start or end token"] = {name: token for name, token in end_tokens.items() if name in source}
    return {name: _digest(part) for name, part in parts.items()}


def _digest(part: object) -> str:
    return xxhash.xxh3_64_hexdigest(json.dumps(part, sort_keys=True).encode())


def _has_weights(samples: Samples) -> bool:
    return any(samples[index].is_weighted for index in range(len(samples.lengths)))


def _write_samples(path: Path, samples: Samples, schema: pa.Schema) -> None:
    batch_of_sample = np.cumsum(samples.lengths) // _TOKENS_AT_A_TIME
    cuts = np.flatnonzero(np.diff(batch_of_sample)) + 1
    with pa.ipc.new_file(str(path), schema) as writer:
        for indices in np.split(np.arange(len(samples.lengths)), cuts):
            batch = [samples[index] for index in indices.tolist()]
            writer.write_batch(record_batch((indices + 1).tolist(), batch).select(schema.names))
