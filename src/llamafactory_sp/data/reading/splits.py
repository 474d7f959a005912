"""Which of a dataset's files belong to the split that it asks for, and which are held out from training."""

import logging
import os
import re
from collections.abc import Sequence
from functools import cache
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple

from llamafactory_sp.config.files import read_json_object
from llamafactory_sp.config.text import COMPRESSIONS
from llamafactory_sp.data.reading.catalog import DatasetEntry
from llamafactory_sp.data.reading.suffixes import TABLE_FORMATS, format_of
from llamafactory_sp.errors import UserError

logger = logging.getLogger(__name__)

Splits = dict[str, list[Path]]

_CARD_WITH_CONFIGS = re.compile(rb"(?:\xef\xbb\xbf)?\s*---\s*\n(?:(?!---).*\n)*?configs:")
_SEPARATOR = "[-._ 0-9]"
_SHARD_NUMBER = re.compile(rf"(?:{_SEPARATOR}|(?<=\d-)of)+$")
_CAMEL_CASE_BOUNDARY = re.compile(r"(?<=[a-z])(?=[A-Z])|(?<=[A-Z])(?=[A-Z][a-z])")
_MORE_TEST_WORDS = ("heldout", "held_out", "held-out", "holdout", "hold_out", "hold-out")
_DATA_SUFFIXES = (*TABLE_FORMATS, ".txt")
_LISTED_FILES = 5


class Listing(NamedTuple):
    files: list[Path]
    left_out: Sequence[Path] = ()
    """Held-out files that lie among those of the training split."""


def of_folder(entry: DatasetEntry, folder: Path, files: list[Path]) -> Listing:
    """Choose among a folder's files, by the splits that it declares or else by their names."""
    declared = _declared_splits(entry, folder, files)
    if declared:
        chosen = _of_split(entry, folder, files, declared)
        # The card may take whole folders. It is overruled only for a file that has no other name than `test`.
        return _without(entry, folder, chosen, [file for file in chosen if _is_plainly_held_out(file)])
    if entry.subset:
        raise UserError(
            f"{folder} has no subset {entry.subset}: it has neither a README.md that declares subsets, nor a "
            "subfolder of that name. Correct `subset` in its entry of dataset_info.json, or remove it."
        )
    named = _named_splits(folder, files, entry.split)
    if entry.split == "train" and _is_laid_out_in_splits(entry, folder, files, named):
        return Listing(_of_split(entry, folder, files, named))
    return of_files(entry, folder, files)


def of_files(entry: DatasetEntry, where: Path, files: list[Path]) -> Listing:
    """Choose by their names alone, among the files of a glob, of a plain folder, or of a path that is one file."""
    root = Path(os.path.commonpath([file.absolute().parent for file in files]))
    if entry.split != "train":
        # The folder that holds them all may carry the name, as in test/part-0.jsonl.
        named = _named_splits(root, files, entry.split) or _named_splits(root.parent, files, entry.split)
        return Listing(_of_split(entry, where, files, named))
    named = _named_splits(root, files, "train")
    held_out = [file for split, own in named.items() if split != "train" for file in own]
    if entry.sample_by == "document" and sum(map(len, named.values())) < len(files):
        held_out = [file for file in held_out if format_of(file) in _DATA_SUFFIXES]  # test.py is source code
    return _without(entry, where, files, held_out)


def of_hub(entry: DatasetEntry, urls: Sequence[str]) -> list[str]:
    """Leave the held-out files out of those that `datasets` has put into a hub dataset's training split.

    It knows fewer words for them than we do. Where it takes a file in spite of a word that it knows, the dataset's
    card has asked for that, and is overruled only as in `of_folder`.
    """
    files = list(map(Path, urls))
    names = _short_names(files, files)
    held_out = []
    for file, name in zip(files, names, strict=True):
        is_named = _split_of(Path(name), "train") not in (None, "train")
        if _is_plainly_held_out(file) or (is_named and not _has_hub_word(name)):
            held_out.append(file)
    kept = set(_without(entry, Path(entry.name), files, held_out).files)
    return [url for url, file in zip(urls, files, strict=True) if file in kept]


def _has_hub_word(name: str) -> bool:
    """Return whether the name has a word by which `datasets` itself knows a held-out file."""
    from datasets.data_files import SPLIT_KEYWORDS

    words = set(re.split(f"/|{_SEPARATOR}", name))
    return any(words.intersection(keywords) for split, keywords in SPLIT_KEYWORDS.items() if split != "train")


def without_evaluated(entry: DatasetEntry, listing: Listing, evaluated: Sequence[Path]) -> Listing:
    """Leave out the files that `eval_dataset` names, whatever they are called, unless they are called train."""
    targets = {file.resolve() for file in evaluated if _split_of(Path(file.name), "train") != "train"}
    held_out = [file for file in listing.files if file.resolve() in targets] if targets else []
    files, left_out = _without(entry, Path(entry.name), listing.files, held_out)
    return Listing(files, [*listing.left_out, *left_out])


def some_of(names: Sequence[str]) -> str:
    """List the first few names, and count the rest."""
    more = f" and {len(names) - _LISTED_FILES:,} more" if len(names) > _LISTED_FILES else ""
    return ", ".join(names[:_LISTED_FILES]) + more


def _without(entry: DatasetEntry, where: Path, files: list[Path], held_out: list[Path]) -> Listing:
    """Leave out the held-out files, with a warning. If all are held out, they were named on purpose, and are read."""
    if entry.split != "train" or entry.is_only_evaluated or len(held_out) in (0, len(files)):
        return Listing(files)
    names = some_of(_short_names(files, held_out))
    logger.warning("%s: left out, as held-out data: %s. To train on such a file, name it by itself.", where, names)
    excluded = set(held_out)
    return Listing([file for file in files if file not in excluded], sorted(held_out))


def _of_split(entry: DatasetEntry, where: Path, files: list[Path], splits: Splits) -> list[Path]:
    chosen = splits.get(entry.split)
    if not chosen:
        known = f"Its splits are {', '.join(splits)}" if splits else "No file is named as a split"
        raise UserError(
            f"{where} has no data in the split {entry.split}. {known}. "
            "Change or remove `split` in its entry of dataset_info.json, or name its files with a glob."
        )
    others = sorted(set(files) - set(chosen))
    if others:
        names = some_of(_short_names(files, others))
        logger.warning("%s: left out, as not in the split %s: %s.", where, entry.split, names)
    return chosen


def _short_names(files: list[Path], some: list[Path]) -> list[str]:
    root = os.path.commonpath([file.absolute().parent for file in files])
    return [str(file.absolute().relative_to(root)) for file in some]


def _is_laid_out_in_splits(entry: DatasetEntry, folder: Path, files: list[Path], named: Splits) -> bool:
    """Return whether only the files that are called train are for training."""
    is_all_named = sum(map(len, named.values())) == len(files)
    if "train" in named:
        # One file that happens to be called train says nothing of the rest, nor does train.py beside test.py.
        return is_all_named or (len(named) > 1 and entry.sample_by != "document")
    # A folder of just the test shards is how people name an evaluation set.
    is_one_set = len(named) == 1 and all(file.parent == folder for file in files)
    return is_all_named and not is_one_set and not entry.is_only_evaluated


def _declared_splits(entry: DatasetEntry, folder: Path, files: list[Path]) -> Splits:
    """Return the splits of a saved DatasetDict, or of a repository that is laid out for the hub."""
    from datasets import load_dataset_builder
    from datasets.data_files import SPLIT_PATTERN_SHARDED

    listed = folder / "dataset_dict.json"
    if listed.is_file():
        names = read_json_object(listed).get("splits", ())
        return {name: [file for file in files if file.parent == folder / name] for name in names}
    has_shards = any(folder.glob(SPLIT_PATTERN_SHARDED.format(split="*")))
    if not (declares_subsets(folder) or has_shards):
        return {}
    try:
        with TemporaryDirectory() as scratch:
            found = load_dataset_builder(str(folder.absolute()), entry.subset, cache_dir=scratch).config.data_files
    except Exception as error:  # the library has no common base for what can be wrong with a repository
        raise UserError(
            f"{folder} cannot be read as a hub dataset: {' '.join(str(error).splitlines()[:2])}\n"
            "Set `subset` in its entry of dataset_info.json, or name its files with a glob."
        ) from None
    targets = {str(name): {Path(path).resolve() for path in paths} for name, paths in found.items()}
    return {name: [file for file in files if file.resolve() in paths] for name, paths in targets.items()}


def declares_subsets(folder: Path) -> bool:
    card = folder / "README.md"
    return card.is_file() and bool(_CARD_WITH_CONFIGS.match(card.read_bytes()))


def _named_splits(folder: Path, files: list[Path], wanted: str) -> Splits:
    splits: Splits = {}
    for file in files:
        split = _split_of(file.absolute().relative_to(folder.absolute()), wanted)
        if split:
            splits.setdefault(split, []).append(file)
    return splits


def _split_of(path: Path, wanted: str) -> str | None:
    """Return the split that a path is named for, if any.

    The outermost folder that has a split's word decides, or else the file's name. In one name the last word counts, as
    in training_data_dev and dev_tools_train.
    """
    words, pattern = _split_words(wanted)
    if _is_plainly_held_out(path):  # also in train/val.jsonl
        return words[_bare_name(path)]
    for name in path.parts:
        found = pattern.findall(name.lower()) + pattern.findall(_last_camel_case_word(name))
        if wanted != "train" and wanted.lower() in found:
            return wanted
        if found:
            return words[found[-1]]
    return None


def _last_camel_case_word(name: str) -> str:
    """Return `test` for mathTest and for testData. An earlier word, as in DevOps, names the subject and no split."""
    in_snake_case = _CAMEL_CASE_BOUNDARY.sub("_", name)
    if in_snake_case == name:
        return ""
    words = _bare_name(Path(in_snake_case)).removesuffix("_data").removesuffix("_set")
    return words.rpartition("_")[2]


def _is_plainly_held_out(file: Path) -> bool:
    """Return whether the file's whole name is a word such as `test`."""
    words, _ = _split_words("train")
    return words.get(_bare_name(file), "train") != "train"


def _bare_name(file: Path) -> str:
    """Return the name without its suffixes and its shard's number."""
    name = file.name.lower()
    while Path(name).suffix in (*_DATA_SUFFIXES, *COMPRESSIONS):
        name = Path(name).stem
    return _SHARD_NUMBER.sub("", name)


@cache
def _split_words(wanted: str) -> tuple[dict[str, str], re.Pattern[str]]:
    """Return the split of each word that the hub looks for, and a pattern that finds those words in a name."""
    from datasets.data_files import SPLIT_KEYWORDS

    words = {word: str(split) for split, keywords in SPLIT_KEYWORDS.items() for word in keywords}
    words |= {f"{word}set": split for word, split in words.items()}
    words |= dict.fromkeys(_MORE_TEST_WORDS, "test")
    if wanted not in words.values():  # such as dev or train_sft
        words[wanted.lower()] = wanted
    choices = "|".join(map(re.escape, sorted(words, key=len, reverse=True)))
    return words, re.compile(rf"(?:^|(?<={_SEPARATOR}))({choices})(?={_SEPARATOR}|$)")
