"""CSV rows. Every cell stays text, and the header tells the delimiter."""

import csv
import re
from collections.abc import Collection, Iterator
from itertools import islice
from pathlib import Path
from typing import NamedTuple

from llamafactory_sp.config.text import NOT_UNICODE, is_unicode, open_text
from llamafactory_sp.data.reading.row import MAX_ROW_CHARACTERS, Record
from llamafactory_sp.errors import UserError

_DELIMITERS = ",;\t|"
_EXCEL_HINT = re.compile(r"sep=.\s*$", re.IGNORECASE)


class _Header(NamedTuple):
    line: int
    names: list[str]
    delimiter: str
    uses_crlf: bool
    is_spaced: bool
    """Every delimiter is followed by a space, which is then no part of a cell."""


def read_csv(path: Path, known_columns: Collection[str]) -> Iterator[Record]:
    header = _find_header(path, {name.casefold() for name in known_columns})
    if header is None:
        return
    previous_limit = csv.field_size_limit(MAX_ROW_CHARACTERS)
    with open_text(path, newline="") as file:
        lines = islice(file, header.line, None)
        reader = csv.reader(lines, delimiter=header.delimiter, skipinitialspace=header.is_spaced, strict=True)
        line = header.line + 1
        try:
            for cells in reader:
                if any(cell.strip(" \t\x1a") for cell in cells):
                    yield _record(cells, header, line)
                line = header.line + reader.line_num + 1
        except csv.Error as error:
            raise UserError(
                f"{path}:{line}: invalid CSV: {error}. Put the cell in double quotes, and double the quotes inside it."
            ) from None
        finally:
            csv.field_size_limit(previous_limit)


def _record(cells: list[str], header: _Header, line: int) -> Record:
    text, width = "".join(cells), len(header.names)
    if not is_unicode(text):
        return Record(line=line, problem=NOT_UNICODE)
    if len(cells) < width or any(cells[width:]):
        remedy = f"quote cells that hold {header.delimiter!r} or a line break"
        return Record(line=line, problem=f"{len(cells)} cells under a header of {width}; {remedy}")
    if header.uses_crlf:
        cells = [cell.replace("\r\n", "\n") for cell in cells]
    return Record(dict(zip(header.names, cells, strict=False)), line, len(text))


def _find_header(path: Path, known: set[str]) -> _Header | None:
    with open_text(path, newline="") as file:
        opening = [(number, file.readline(2**16)) for number in range(1, 51)]
    lines = [
        (number, text) for number, text in opening if text.strip(_DELIMITERS + " \r\n") and not _EXCEL_HINT.match(text)
    ]
    if not lines:
        return None
    for number, text in lines:
        splits = {delimiter: _names(text, delimiter) for delimiter in _DELIMITERS}
        delimiter = max(splits, key=lambda delimiter: sum(name.casefold() in known for name in splits[delimiter]))
        names = splits[delimiter]
        used = [name for name in names if name.casefold() in known]
        if used and number != lines[0][0]:
            raise UserError(
                f"{path}:{lines[0][0]}: a title stands above the header on line {number}. Remove the title."
            )
        if len(set(used)) < len(used):
            raise UserError(f"{path}:{number}: the header names a column twice: {', '.join(used)}. Rename one.")
        if used:
            while not names[-1]:
                names.pop()
            is_spaced = 0 < text.count(delimiter) == text.count(f"{delimiter} ")
            return _Header(number, names, delimiter, text.endswith("\r\n"), is_spaced)
    number, text = lines[0]
    raise UserError(
        f"{path}:{number}: the header {text.strip()[:200]!r} has none of the columns {', '.join(sorted(known))}. "
        "Add a header, or name your columns under `columns` in dataset_info.json."
    )


def _names(line: str, delimiter: str) -> list[str]:
    names = next(csv.reader([line.rstrip("\r\n")], delimiter=delimiter, skipinitialspace=True))
    return [name.strip() for name in names]
