"""Which files a path or a glob stands for."""

import codecs
import logging
import os
import re
from collections.abc import Iterable, Iterator
from dataclasses import replace
from pathlib import Path

from llamafactory_sp.config.files import read_json_object
from llamafactory_sp.config.text import COMPRESSIONS, open_bytes
from llamafactory_sp.data.reading.catalog import DatasetEntry, matches
from llamafactory_sp.data.reading.splits import Listing, declares_subsets, of_files, of_folder, some_of
from llamafactory_sp.data.reading.suffixes import BINARY_FORMATS, TABLE_FORMATS, format_of
from llamafactory_sp.errors import UserError

logger = logging.getLogger(__name__)

_FORMATS_HINT = (
    f"Use {', '.join(TABLE_FORMATS)} or .txt; text may be compressed as {', '.join(COMPRESSIONS)}. "
    "Save a spreadsheet as CSV. For other text files, set sample_by: document."
)
_METADATA = re.compile(r"(dataset_(infos?|dict)|state)\.json|_success", re.IGNORECASE)
_PAPERWORK = re.compile(r"(readme|licen[cs]e)(\.(md|rst|txt))?", re.IGNORECASE)


def data_files(entry: DatasetEntry, path: Path) -> Listing:
    """Return the data files of a file, a folder or a glob, in reading order. Any others are named in a warning."""
    if "[" in entry.split:
        raise UserError(
            f"The dataset {entry.name} has split: {entry.split}, and only a hub dataset can be sliced. "
            "Use num_samples, max_samples or val_size."
        )
    if path.is_dir():
        folder, entry = _chosen_folder(entry, path)
        files = _only_data(_contents(folder, entry), entry, folder)
        listing = of_folder(entry, folder, files)
    elif not path.exists():
        if entry.folder or entry.subset:
            raise UserError(f"{path} is a glob, to which `folder` and `subset` cannot apply. Put them in the glob.")
        found = dict.fromkeys(_walk(matches(path), entry))  # `**` matches both a folder and its files
        listing = of_files(entry, path, _only_data(found, entry, path))
    elif _is_readable(path, entry):
        listing = of_files(entry, path, [path])
    else:
        raise UserError(f"{path} is not a kind of file that can be read. {_FORMATS_HINT}")
    for file in listing.files:
        _refuse_lfs_pointer(file)
    return listing


def _chosen_folder(entry: DatasetEntry, path: Path) -> tuple[Path, DatasetEntry]:
    """Follow the entry's `folder`, and its `subset` if that is a plain subfolder. Return what is left to choose."""
    if entry.folder:
        if not (path / entry.folder).is_dir():
            raise UserError(f"{path} has no folder {entry.folder}. Correct `folder` in its entry, or remove it.")
        path /= entry.folder
    if entry.subset and (path / entry.subset).is_dir() and not declares_subsets(path):
        return path / entry.subset, replace(entry, subset=None)
    return path, entry


def _walk(paths: Iterable[Path], entry: DatasetEntry) -> Iterator[Path]:
    for path in paths:
        if not path.is_dir() or _is_internal(path, entry):
            yield path
        elif not _leads_back(path):
            yield from _contents(path, entry)


def _leads_back(folder: Path) -> bool:
    """Return whether this is a link to a folder above it, which would be followed without end."""
    above = Path(os.path.abspath(folder)).parents  # noqa: PTH100 (resolving would hide the links that led here)
    return folder.is_symlink() and folder.resolve() in map(Path.resolve, above)


def _contents(folder: Path, entry: DatasetEntry) -> Iterable[Path]:
    try:
        children = sorted(child for child in folder.iterdir() if not child.name.startswith("."))
    except OSError as error:
        raise UserError(f"{folder}: {error.strerror}.") from None
    return _saved_files(folder) or _walk(children, entry)


def _saved_files(folder: Path) -> list[Path]:
    """Return the files that `save_to_disk` wrote here, if any. A later `map` leaves other Arrow files beside them."""
    state = folder / "state.json"
    if not state.is_file() or not any(folder.glob("*.arrow")):
        return []
    try:
        return [folder / file["filename"] for file in read_json_object(state).get("_data_files", ())]
    except (KeyError, TypeError):
        raise UserError(f"{state} does not list its files as `save_to_disk` does. Save the dataset again.") from None


def _only_data(found: Iterable[Path], entry: DatasetEntry, where: Path) -> list[Path]:
    """Return the data files among those found. Metadata and a README are ignored, and the rest named in a warning."""
    files: list[Path] = []
    others: list[str] = []
    for file in found:
        is_paperwork = _PAPERWORK.fullmatch(file.name) and (entry.sample_by == "line" or file.parent == where)
        is_leftover = file.name.startswith("cache-") and file not in (_saved_files(file.parent) or [file])
        if _METADATA.fullmatch(file.name) or (is_paperwork and entry.sample_by == "line" and file.suffix != ".txt"):
            continue
        if is_paperwork or is_leftover or _is_internal(file, entry) or not _is_readable(file, entry):
            others.append(file.name)
        else:
            files.append(file)
    if not files:
        instead = f", only {some_of(others)}" if others else ""
        raise UserError(f"{where} holds no data file{instead}. {_FORMATS_HINT}")
    if others:
        logger.warning("%s: left out, as not data: %s.", where, some_of(others))
    return files


def _is_internal(path: Path, entry: DatasetEntry) -> bool:
    """Return whether an underscore marks this as a file of Spark's own. In source code it means something else."""
    return path.name.startswith("_") and entry.sample_by != "document"


def _is_readable(file: Path, entry: DatasetEntry) -> bool:
    if format_of(file) in (*TABLE_FORMATS, ".txt"):
        return format_of(file) not in BINARY_FORMATS or file.suffix.lower() not in COMPRESSIONS
    if entry.sample_by != "document" or not file.is_file():
        return False
    with open_bytes(file) as content:
        head = content.read(8000)
    return b"\0" not in head or head.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))  # much as git tells text


def _refuse_lfs_pointer(file: Path) -> None:
    try:
        if file.stat().st_size < 200 and file.read_bytes().startswith(b"version https://git-lfs"):
            raise UserError(f"{file} is a Git LFS pointer, and not the data. Run `git lfs pull` in its repository.")
    except OSError as error:
        raise UserError(f"{file}: {error.strerror}.") from None
