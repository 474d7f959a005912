"""Which of a folder's files belong to the split that a dataset asks for."""

import logging
import os
import re
from collections.abc import Sequence
from pathlib import Path
from tempfile import TemporaryDirectory

from llamafactory_sp.config.files import read_json_object
from llamafactory_sp.data.reading.catalog import DatasetEntry
from llamafactory_sp.errors import UserError, first_line

logger = logging.getLogger(__name__)

Splits = dict[str, list[Path]]

_CARD_WITH_CONFIGS = re.compile(rb"\s*---\s*\n(?:(?!---).*\n)*?configs:")
_LISTED_FILES = 5


def split_files(entry: DatasetEntry, folder: Path, files: list[Path]) -> list[Path]:
    is_flat = all(file.parent == folder for file in files)
    declared = _declared_splits(entry, folder, files, is_flat=is_flat)
    splits = declared or _named_splits(folder, files, entry.split)
    # One file that happens to be called train does not make the rest of a folder something else.
    if entry.split in splits and (declared or entry.split != "train" or len(splits) > 1):
        chosen = splits[entry.split]
        if others := sorted(set(files) - set(chosen)):
            names = some_of([str(file.relative_to(folder)) for file in others])
            logger.warning("%s: left out, as not in the split %s: %s.", folder, entry.split, names)
        return chosen
    # A folder that holds just the shards of another split is how people name an evaluation set.
    is_all_split = not is_flat and (declared or set(files) == {file for part in splits.values() for file in part})
    if splits and entry.split not in splits and (entry.split != "train" or is_all_split):
        raise UserError(
            f"{folder} has no split {entry.split}, only {', '.join(splits)}. "
            "Set `split` in its entry of dataset_info.json, or name its files with a glob."
        )
    warn_of_mixed_splits(folder, files)
    return files


def warn_of_mixed_splits(where: Path, files: list[Path]) -> None:
    splits = _named_splits(Path(os.path.commonpath([file.absolute() for file in files])), files, "train")
    held_out = [file.name for name, part in splits.items() if name != "train" and part != files for file in part]
    if held_out:
        logger.warning("%s: read with the rest, though named like held-out data: %s.", where, some_of(held_out))


def some_of(names: Sequence[str]) -> str:
    more = f" and {len(names) - _LISTED_FILES:,} more" if len(names) > _LISTED_FILES else ""
    return ", ".join(names[:_LISTED_FILES]) + more


def _declared_splits(entry: DatasetEntry, folder: Path, files: list[Path], *, is_flat: bool) -> Splits:
    """Those of a saved DatasetDict, or of a repository that is laid out for the hub."""
    from datasets import load_dataset_builder
    from datasets.data_files import SPLIT_PATTERN_SHARDED

    if (listed := folder / "dataset_dict.json").is_file():
        names = read_json_object(listed).get("splits", ())
        return {name: [file for file in files if file.parent == folder / name] for name in names}
    has_card = (card := folder / "README.md").is_file() and _CARD_WITH_CONFIGS.match(card.read_bytes())
    has_shards = any(folder.glob(SPLIT_PATTERN_SHARDED.format(split="*")))
    if not (has_card or has_shards or (entry.subset and not is_flat)):
        return {}
    try:
        with TemporaryDirectory() as scratch:
            found = load_dataset_builder(str(folder.absolute()), entry.subset, cache_dir=scratch).config.data_files
    except Exception as error:  # the library has no common base for what can be wrong with a repository
        if is_flat and not entry.subset:  # such as several subsets, of which none is the default
            return {}
        raise UserError(
            f"{folder} cannot be read as a hub dataset: {' '.join(str(error).splitlines()[:2]) or first_line(error)}\n"
            "Set `subset` in its entry of dataset_info.json, or name its files with a glob."
        ) from None
    targets = {str(name): {Path(path).resolve() for path in paths} for name, paths in found.items()}
    return {name: [file for file in files if file.resolve() in paths] for name, paths in targets.items()}


def _named_splits(folder: Path, files: list[Path], wanted: str) -> Splits:
    """By the words that the hub looks for, in a file's outermost folder that has one, or else in its name."""
    from datasets.data_files import NON_WORDS_CHARS, SPLIT_KEYWORDS

    words = {word: str(split) for split, keywords in SPLIT_KEYWORDS.items() for word in keywords}
    if wanted not in words.values():  # such as dev or train_sft
        words = {wanted.lower(): wanted} | {word: split for word, split in words.items() if word != wanted}
    pattern = re.compile(rf"(?:^|[{NON_WORDS_CHARS}/])({'|'.join(map(re.escape, words))})[{NON_WORDS_CHARS}/]")
    splits: Splits = {}
    for file in files:
        if found := pattern.search(file.absolute().relative_to(folder.absolute()).as_posix().lower()):
            splits.setdefault(words[found[1]], []).append(file)
    return splits
