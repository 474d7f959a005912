"""CSV rows. Every cell stays text. The delimiter is the one that splits the header into columns that we know."""

import csv
import logging
import re
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import NamedTuple, TextIO

from llamafactory_sp.config.text import NOT_UNICODE, is_unicode, open_text
from llamafactory_sp.data.reading.row import MAX_ROW_CHARACTERS, TOO_LONG, Row
from llamafactory_sp.errors import UserError

logger = logging.getLogger(__name__)

_DELIMITERS = ",;\t|"
_LONGEST_HEADER = 2**16
_NO_CONTENT = re.compile(rf"[{_DELIMITERS} \r\n]*|sep=.\s*", re.IGNORECASE)  # the second is Excel's hint


class _Header(NamedTuple):
    line: int
    text: str
    delimiter: str


def read_csv(path: Path, known_columns: Collection[str]) -> Iterator[Row]:
    with open_text(path, newline="") as file:
        header = _find_header(file, path, {name.casefold() for name in known_columns})
    names = _names(header.text, header.delimiter)
    for line, cells in _records(path, header, is_quoted=_is_quoted(path, header)):
        if any(cell.strip(" \t\x1a") for cell in cells):
            cells = [cell.replace("\r\n", "\n") for cell in cells] if header.text.endswith("\r\n") else cells
            yield _row(cells, names, header.delimiter, line)


class _BadQuoting(UserError):
    def __init__(self, message: str, place: str = "") -> None:
        """A stream's worker pickles its errors, and unpickling passes the message alone."""
        super().__init__(message)
        self.place = place


def _is_quoted(path: Path, header: _Header) -> bool:
    """Spreadsheets quote tab-separated cells as in CSV. Plain TSV has no quoting, which shows only where it fails."""
    if header.delimiter == "\t" and '"' not in header.text:
        try:
            for _ in _records(path, header, is_quoted=True):
                pass
        except _BadQuoting as error:
            logger.warning("%s does not quote as CSV does, so all quotes in that file are kept as text.", error.place)
            return False
    return True


def _records(path: Path, header: _Header, *, is_quoted: bool) -> Iterator[tuple[int, list[str]]]:
    """Those below the header, each with its first line."""
    line, room = header.line + 1, MAX_ROW_CHARACTERS

    def lines(file: TextIO) -> Iterator[str]:
        nonlocal room
        for _ in range(header.line):
            file.readline(_LONGEST_HEADER)
        while text := file.readline(room + 1):
            if (room := room - len(text)) < 0:
                raise csv.Error(TOO_LONG)
            yield text

    with open_text(path, newline="") as file:
        reader = csv.reader(
            lines(file),
            delimiter=header.delimiter,
            skipinitialspace=0 < header.text.count(header.delimiter) == header.text.count(f"{header.delimiter} "),
            quoting=csv.QUOTE_MINIMAL if is_quoted else csv.QUOTE_NONE,
            strict=True,
        )
        while True:
            # The limit belongs to the process, and other files may be read between two rows of this one.
            previous_limit = csv.field_size_limit(MAX_ROW_CHARACTERS)
            try:
                cells = next(reader, None)
            except csv.Error as error:
                if room < 0 and header.line + reader.line_num < line:  # a single line, so no open quote is to blame
                    raise UserError(f"{path}:{line}: {TOO_LONG}.") from None
                remedy = "Put the cell in double quotes, and double those inside it."
                raise _BadQuoting(f"{path}:{line}: invalid CSV: {error}. {remedy}", f"{path}:{line}") from None
            finally:
                csv.field_size_limit(previous_limit)
            if cells is None:
                return
            yield line, cells
            line, room = header.line + reader.line_num + 1, MAX_ROW_CHARACTERS


def _row(cells: list[str], names: list[str], delimiter: str, line: int) -> Row:
    if not is_unicode(text := "".join(cells)):
        return Row(line=line, problem=NOT_UNICODE)
    if len(cells) < len(names) or any(cells[len(names) :]):
        remedy = f"quote cells that hold {delimiter!r} or a line break"
        return Row(line=line, problem=f"{len(cells)} cells under a header of {len(names)}; {remedy}")
    return Row(dict(zip(names, cells, strict=False)), line, len(text))


def _find_header(file: TextIO, path: Path, known: set[str]) -> _Header:
    title = None
    for number in range(1, 51):
        if _NO_CONTENT.fullmatch(text := file.readline(_LONGEST_HEADER)):
            continue
        used = {mark: [name for name in _names(text, mark) if name.casefold() in known] for mark in _DELIMITERS}
        delimiter, names = max(used.items(), key=lambda pair: len(pair[1]))
        if names and title:
            raise UserError(f"{path}:{title[0]}: a title stands above the header on line {number}. Remove the title.")
        if len(set(names)) < len(names):
            raise UserError(f"{path}:{number}: the header names a column twice: {', '.join(names)}. Rename one.")
        if names:
            return _Header(number, text, delimiter)
        title = title or (number, text.strip()[:200])
    if title:
        raise UserError(
            f"{path}:{title[0]}: the header {title[1]!r} has none of the columns {', '.join(sorted(known))}. "
            "Add a header, or name your columns under `columns` in dataset_info.json."
        )
    return _Header(number, "", ",")


def _names(line: str, delimiter: str) -> list[str]:
    names = [name.strip() for name in next(csv.reader([line], delimiter=delimiter, skipinitialspace=True))]
    while names and not names[-1]:
        names.pop()
    return names
