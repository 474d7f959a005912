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

_CARD_WITH_CONFIGS = re.compile(rb"(?:\xef\xbb\xbf)?\s*---\s*\n(?:(?!---).*\n)*?configs:")
_LISTED_FILES = 5


def split_files(entry: DatasetEntry, folder: Path, files: list[Path]) -> list[Path]:
    is_flat = all(file.parent == folder for file in files)
    splits = _declared_splits(entry, folder, files, is_flat=is_flat)
    if not splits:
        splits = _named_splits(folder, files, entry.split)
        if not _names_count(entry, splits, len(files), is_flat=is_flat):
            warn_of_unsplit(entry, folder, files)
            return files
        _warn_of_subset(entry, folder)
    if not (chosen := splits.get(entry.split)):
        raise UserError(
            f"{folder} has no data in the split {entry.split}. Its splits are {', '.join(splits)}. "
            "Set `split` in its entry of dataset_info.json, or name its files with a glob."
        )
    if others := sorted(set(files) - set(chosen)):
        names = some_of([str(file.relative_to(folder)) for file in others])
        logger.warning("%s: left out, as not in the split %s: %s.", folder, entry.split, names)
    return chosen


def _names_count(entry: DatasetEntry, splits: Splits, file_count: int, *, is_flat: bool) -> bool:
    """Whether words such as train and test in the names of a folder's files are meant as splits."""
    is_all_named = sum(map(len, splits.values())) == file_count
    if entry.split != "train":
        return bool(splits)
    if "train" in splits:
        # One file that happens to be called train says nothing of the rest, nor does train.py beside test.py.
        return is_all_named or (len(splits) > 1 and entry.sample_by != "document")
    return is_all_named and not is_flat  # a folder of just the test shards is how people name an evaluation set


def warn_of_unsplit(entry: DatasetEntry, where: Path, files: list[Path]) -> None:
    """For files that are all read, whatever their names and the entry say."""
    if entry.split != "train":
        logger.warning("%s is read whole, so split: %s is without effect.", where, entry.split)
    _warn_of_subset(entry, where)
    root = Path(os.path.commonpath([file.absolute() for file in files]))
    splits = _named_splits(root, files, "train")
    if held_out := [file for name, part in splits.items() if name != "train" and part != files for file in part]:
        names = some_of([str(file.absolute().relative_to(root)) for file in held_out])
        logger.warning("%s: read with the rest, though named like held-out data: %s.", where, names)


def _warn_of_subset(entry: DatasetEntry, where: Path) -> None:
    if entry.subset:
        logger.warning("%s has no README.md that declares subsets, so `subset` is without effect. Use `folder`.", where)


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
    if not (has_card or has_shards):
        return {}
    try:
        with TemporaryDirectory() as scratch:
            found = load_dataset_builder(str(folder.absolute()), entry.subset, cache_dir=scratch).config.data_files
    except Exception as error:  # the library has no common base for what can be wrong with a repository
        if is_flat and not entry.subset:  # such as several subsets, of which none is the default
            logger.warning("%s: its README.md is passed over: %s Set `subset` to read one.", folder, first_line(error))
            return {}
        raise UserError(
            f"{folder} cannot be read as a hub dataset: {' '.join(str(error).splitlines()[:2])}\n"
            "Set `subset` in its entry of dataset_info.json, or name its files with a glob."
        ) from None
    targets = {str(name): {Path(path).resolve() for path in paths} for name, paths in found.items()}
    return {name: [file for file in files if file.resolve() in paths] for name, paths in targets.items()}


def _named_splits(folder: Path, files: list[Path], wanted: str) -> Splits:
    """By the words that the hub looks for, in a file's outermost folder that has one, or else in its name."""
    from datasets.data_files import NON_WORDS_CHARS, SPLIT_KEYWORDS

    words = {word: str(split) for split, keywords in SPLIT_KEYWORDS.items() for word in keywords}
    words |= {f"{word}set": split for word, split in words.items()} | dict.fromkeys(("heldout", "holdout"), "test")
    if wanted not in words.values():  # such as dev or train_sft
        words = {wanted.lower(): wanted} | {word: split for word, split in words.items() if word != wanted}
    pattern = re.compile(rf"(?:^|[{NON_WORDS_CHARS}/])({'|'.join(map(re.escape, words))})[{NON_WORDS_CHARS}/]")
    splits: Splits = {}
    for file in files:
        if found := pattern.search(file.absolute().relative_to(folder.absolute()).as_posix().lower()):
            splits.setdefault(words[found[1]], []).append(file)
    return splits
