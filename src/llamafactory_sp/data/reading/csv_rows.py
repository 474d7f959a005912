"""CSV rows. Every cell stays text. The delimiter is the one that splits the header into columns that we know."""

import csv
import re
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import TextIO

from llamafactory_sp.config.text import NOT_UNICODE, is_unicode, open_text
from llamafactory_sp.data.reading.row import MAX_ROW_CHARACTERS, Row
from llamafactory_sp.errors import UserError

_DELIMITERS = ",;\t|"
_NO_CONTENT = re.compile(rf"[{_DELIMITERS} \r\n]*|sep=.\s*", re.IGNORECASE)  # the second is Excel's hint


def read_csv(path: Path, known_columns: Collection[str]) -> Iterator[Row]:
    with open_text(path, newline="") as file:
        first, header, delimiter = _find_header(file, path, {name.casefold() for name in known_columns})
        names, line = _names(header, delimiter), first + 1
        is_spaced = 0 < header.count(delimiter) == header.count(f"{delimiter} ")
        reader = csv.reader(file, delimiter=delimiter, skipinitialspace=is_spaced, strict=True)
        previous_limit = csv.field_size_limit(MAX_ROW_CHARACTERS)
        try:
            for cells in reader:
                if any(cell.strip(" \t\x1a") for cell in cells):
                    cells = [cell.replace("\r\n", "\n") for cell in cells] if header.endswith("\r\n") else cells
                    yield _row(cells, names, delimiter, line)
                line = first + reader.line_num + 1
        except csv.Error as error:
            raise UserError(
                f"{path}:{line}: invalid CSV: {error}. Put the cell in double quotes, and double the quotes inside it."
            ) from None
        finally:
            csv.field_size_limit(previous_limit)


def _row(cells: list[str], names: list[str], delimiter: str, line: int) -> Row:
    if not is_unicode(text := "".join(cells)):
        return Row(line=line, problem=NOT_UNICODE)
    if len(cells) < len(names) or any(cells[len(names) :]):
        remedy = f"quote cells that hold {delimiter!r} or a line break"
        return Row(line=line, problem=f"{len(cells)} cells under a header of {len(names)}; {remedy}")
    return Row(dict(zip(names, cells, strict=False)), line, len(text))


def _find_header(file: TextIO, path: Path, known: set[str]) -> tuple[int, str, str]:
    """Its line's number, its text and its delimiter."""
    title = None
    for number in range(1, 51):
        if _NO_CONTENT.fullmatch(text := file.readline(2**16)):
            continue
        used = {mark: [name for name in _names(text, mark) if name.casefold() in known] for mark in _DELIMITERS}
        delimiter, names = max(used.items(), key=lambda pair: len(pair[1]))
        if names and title:
            raise UserError(f"{path}:{title[0]}: a title stands above the header on line {number}. Remove the title.")
        if len(set(names)) < len(names):
            raise UserError(f"{path}:{number}: the header names a column twice: {', '.join(names)}. Rename one.")
        if names:
            return number, text, delimiter
        title = title or (number, text.strip()[:200])
    if title:
        raise UserError(
            f"{path}:{title[0]}: the header {title[1]!r} has none of the columns {', '.join(sorted(known))}. "
            "Add a header, or name your columns under `columns` in dataset_info.json."
        )
    return number, "", ","


def _names(line: str, delimiter: str) -> list[str]:
    names = [name.strip() for name in next(csv.reader([line], delimiter=delimiter, skipinitialspace=True))]
    while names and not names[-1]:
        names.pop()
    return names
