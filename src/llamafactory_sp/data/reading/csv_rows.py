"""Reading CSV and TSV rows. Every cell stays text.

The delimiter is the one that splits the header into columns that we know.
"""

import csv
import re
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import NamedTuple, TextIO

from llamafactory_sp.config.text import NOT_UNICODE, is_unicode, open_text
from llamafactory_sp.data.reading.row import MAX_ROW_CHARACTERS, TOO_LONG, Row
from llamafactory_sp.errors import UserError

_DELIMITERS = ",;\t|"
_MAX_HEADER_CHARACTERS = 2**16
_MAX_HEADER_LINE = 50
_NO_CONTENT = re.compile(rf"[{_DELIMITERS} \r\n]*|sep=.\s*", re.IGNORECASE)  # the second is Excel's hint
_NEEDS_QUOTES = re.compile(r'[\t\r\n",;]|^ | $|^$')
"""What makes a spreadsheet or a CSV library quote a tab-separated cell."""
_HOW_TO_QUOTE = "Put the cell in double quotes, and double those inside it"


class _Header(NamedTuple):
    line: int
    text: str
    delimiter: str


class _Record(NamedTuple):
    line: int
    cells: list[str]
    written_lines: list[str]
    """Its lines as they stand in the file, with their quotes."""


def read_csv(path: Path, known_columns: Collection[str]) -> Iterator[Row]:
    with open_text(path, newline="") as file:
        header = _find_header(file, path, {name.casefold() for name in known_columns})
        names = _column_names(header.text, header.delimiter)
        may_be_unquoted = header.delimiter == "\t" and '"' not in header.text
        for record in _records(file, path, header):
            if may_be_unquoted and _has_ambiguous_quotes(record):
                raise UserError(
                    f"{path}:{record.line}: a cell starts with a double quote, which may be text or CSV's quoting. "
                    f"{_HOW_TO_QUOTE}, if it is text. If it is quoting, put the header's names in double quotes too."
                )
            cells = record.cells
            if not any(cell.strip(" \t\x1a") for cell in cells):
                continue
            if header.text.endswith("\r\n"):
                cells = [cell.replace("\r\n", "\n") for cell in cells]
            yield _row(cells, names, header.delimiter, record.line)


def _has_ambiguous_quotes(record: _Record) -> bool:
    """Return whether a tab-separated record looks as if it came from a program that does not quote at all."""
    first_line, *later_lines = record.written_lines
    if later_lines:  # an open quote may have swallowed whole rows
        tab_counts = {line.count("\t") for line in record.written_lines if line.strip()}
        return len(record.cells) > 1 and tab_counts == {len(record.cells) - 1}
    if '"' not in first_line:
        return False
    written_cells = first_line.rstrip("\r\n").split("\t")
    return any(f'"{cell}"' in written_cells for cell in record.cells if not _NEEDS_QUOTES.search(cell))


def _records(file: TextIO, path: Path, header: _Header) -> Iterator[_Record]:
    """Yield the records of a file whose header has just been read."""
    line = header.line + 1
    written_lines: list[str] = []
    room = MAX_ROW_CHARACTERS

    def lines_within_limit() -> Iterator[str]:
        nonlocal room
        while text := file.readline(room + 1):
            room -= len(text)
            if room < 0:
                raise csv.Error(TOO_LONG)
            written_lines.append(text)
            yield text

    is_spaced = 0 < header.text.count(header.delimiter) == header.text.count(f"{header.delimiter} ")
    reader = csv.reader(lines_within_limit(), delimiter=header.delimiter, skipinitialspace=is_spaced, strict=True)
    while True:
        # The limit belongs to the process, and other files may be read between two rows of this one.
        previous_limit = csv.field_size_limit(MAX_ROW_CHARACTERS)
        try:
            cells = next(reader, None)
        except csv.Error as error:
            if room < 0 and not written_lines:  # it is a single line, so no open quote is to blame
                raise UserError(f"{path}:{line}: {TOO_LONG}.") from None
            cause = str(error).replace("\t", "\\t")
            raise UserError(
                f"{path}:{line}: invalid CSV: {cause}. A double quote that starts a cell is read as quoting. "
                f"{_HOW_TO_QUOTE}, or save the file as JSON lines."
            ) from None
        finally:
            csv.field_size_limit(previous_limit)
        if cells is None:
            return
        yield _Record(line, cells, written_lines)
        line += len(written_lines)
        written_lines = []
        room = MAX_ROW_CHARACTERS


def _row(cells: list[str], names: list[str], delimiter: str, line: int) -> Row:
    text = "".join(cells)
    if not is_unicode(text):
        return Row(line=line, problem=NOT_UNICODE)
    if len(cells) < len(names) or any(cells[len(names) :]):
        remedy = f"quote cells that hold {delimiter!r} or a line break"
        return Row(line=line, problem=f"{len(cells)} cells under a header of {len(names)}; {remedy}")
    return Row(dict(zip(names, cells, strict=False)), line, len(text))


def _find_header(file: TextIO, path: Path, known: set[str]) -> _Header:
    """Read up to the first line that names a known column. Only blank lines may come before it."""
    title = ""
    title_line = None
    for line in range(1, _MAX_HEADER_LINE + 1):
        text = file.readline(_MAX_HEADER_CHARACTERS)
        if _NO_CONTENT.fullmatch(text):
            continue
        delimiter, names = _best_delimiter(text, known)
        if names and title_line:
            raise UserError(f"{path}:{title_line}: a title stands above the header on line {line}. Remove the title.")
        if len(set(names)) < len(names):
            raise UserError(f"{path}:{line}: the header names a column twice: {', '.join(names)}. Rename one.")
        if names:
            return _Header(line, text, delimiter)
        if title_line is None:
            title = text.strip()[:200]
            title_line = line
    if title_line:
        raise UserError(
            f"{path}:{title_line}: the header {title!r} has none of the columns {', '.join(sorted(known))}. "
            "Add a header, or name your columns under `columns` in dataset_info.json."
        )
    return _Header(line, "", ",")


def _best_delimiter(text: str, known: set[str]) -> tuple[str, list[str]]:
    """Return the delimiter that splits the line into the most known columns, and those columns."""
    known_names = {}
    for delimiter in _DELIMITERS:
        known_names[delimiter] = [name for name in _column_names(text, delimiter) if name.casefold() in known]
    best = max(known_names, key=lambda delimiter: len(known_names[delimiter]))
    return best, known_names[best]


def _column_names(text: str, delimiter: str) -> list[str]:
    cells = next(csv.reader([text], delimiter=delimiter, skipinitialspace=True))
    names = [cell.strip() for cell in cells]
    while names and not names[-1]:
        names.pop()
    return names
