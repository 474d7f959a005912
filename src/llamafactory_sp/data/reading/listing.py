"""Which files a path or a glob stands for."""

import codecs
import logging
import re
from collections.abc import Iterable, Iterator
from pathlib import Path

from llamafactory_sp.config.files import read_json_object
from llamafactory_sp.config.text import COMPRESSIONS, open_bytes
from llamafactory_sp.data.reading.catalog import DatasetEntry, matches
from llamafactory_sp.data.reading.splits import some_of, split_files, warn_of_mixed_splits
from llamafactory_sp.errors import UserError

logger = logging.getLogger(__name__)

_TEXT_FORMATS = (".json", ".jsonl", ".ndjson", ".csv", ".tsv", ".txt")
_BINARY_FORMATS = (".parquet", ".arrow")
_FORMATS_HINT = (
    f"Use {', '.join(_BINARY_FORMATS + _TEXT_FORMATS)}; text may be compressed as {', '.join(COMPRESSIONS)}. "
    "Save a spreadsheet as CSV. For other text files, set sample_by: document."
)
_PAPERWORK = re.compile(
    r"(dataset_(infos?|dict)|state)\.json|(readme|licen[cs]e)(\.(md|rst|txt))?|_success", re.IGNORECASE
)


def format_of(path: Path) -> str:
    """Its suffix in lower case, under any compression."""
    return (path.with_suffix("") if path.suffix.lower() in COMPRESSIONS else path).suffix.lower()


def data_files(entry: DatasetEntry, path: Path) -> list[Path]:
    """In reading order. Whatever else lies there is named in a warning."""
    if path.exists() and not path.is_dir():
        if not _is_readable(path, entry):
            raise UserError(f"{path} is not a kind of file that can be read. {_FORMATS_HINT}")
        files = [path]
    elif path.is_dir():
        folder = path / entry.folder if entry.folder and (path / entry.folder).is_dir() else path
        files = split_files(entry, folder, _readable(_walk([folder]), entry, folder))
    else:
        files = _readable(dict.fromkeys(_walk(matches(path))), entry, path)
        warn_of_mixed_splits(path, files)
    for file in files:
        _refuse_pointer(file)
    return files


def _walk(paths: Iterable[Path]) -> Iterator[Path]:
    for path in paths:
        if not path.is_dir():
            if not _PAPERWORK.fullmatch(path.name):
                yield path
        elif saved := _saved_files(path):
            yield from saved
        elif not (path.is_symlink() and path.parent.resolve().is_relative_to(path.resolve())):  # a loop
            yield from _walk(_children(path))


def _children(folder: Path) -> list[Path]:
    try:
        return sorted(child for child in folder.iterdir() if not child.name.startswith("."))
    except OSError as error:
        raise UserError(f"{folder}: {error.strerror}.") from None


def _saved_files(folder: Path) -> list[Path]:
    """Those that `save_to_disk` wrote. A later `map` leaves its own Arrow files beside them."""
    if not ((folder / "state.json").is_file() and any(folder.glob("*.arrow"))):
        return []
    return [folder / file["filename"] for file in read_json_object(folder / "state.json").get("_data_files", ())]


def _readable(found: Iterable[Path], entry: DatasetEntry, where: Path) -> list[Path]:
    files: list[Path] = []
    others: list[Path] = []
    for file in found:
        # Spark and its like mark their own files with an underscore, but so do the authors of source code.
        is_marked = file.name.startswith("_") and entry.sample_by != "document"
        (files if not is_marked and _is_readable(file, entry) else others).append(file)
    names = some_of([file.name for file in others])
    if not files:
        raise UserError(f"{where} holds no data file{f', only {names}' if others else ''}. {_FORMATS_HINT}")
    if others:
        logger.warning("%s: left out, as not data: %s.", where, names)
    return files


def _is_readable(file: Path, entry: DatasetEntry) -> bool:
    if format_of(file) in _TEXT_FORMATS or file.suffix.lower() in _BINARY_FORMATS:
        return True
    if entry.sample_by != "document" or not file.is_file():
        return False
    with open_bytes(file) as content:
        head = content.read(8000)
    return b"\0" not in head or head.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))  # much as git tells text


def _refuse_pointer(file: Path) -> None:
    try:
        if file.stat().st_size < 200 and file.read_bytes().startswith(b"version https://git-lfs"):
            raise UserError(f"{file} is a Git LFS pointer, and not the data. Run `git lfs pull` in its repository.")
    except OSError as error:
        raise UserError(f"{file}: {error.strerror}.") from None
