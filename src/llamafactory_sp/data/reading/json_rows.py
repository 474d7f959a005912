"""JSON rows: one a line, in one array, or as indented objects one after another. The content tells which."""

import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Self, TextIO

from llamafactory_sp.config.files import MAX_DEPTH, explain_json_error, is_too_deep
from llamafactory_sp.config.text import NOT_UNICODE, is_unicode, open_text
from llamafactory_sp.data.reading.lines import read_lines
from llamafactory_sp.data.reading.row import MAX_ROW_CHARACTERS, TOO_LONG, Row, too_long
from llamafactory_sp.errors import UserError

_TOO_DEEP = f"the row is nested deeper than the limit of {MAX_DEPTH} levels"
_SYMBOL = re.compile(r"[^\s\x1a]")
_CHARACTERS_AT_A_TIME = 2**20
_MARGIN = 16
"""This near the end of what has been read, a number, a word or an escape may just be cut."""


class WrittenNumber(float):
    """A float that remembers its spelling, so that an answer of 3.10 is not learned as 3.1."""

    text: str

    def __new__(cls, text: str) -> Self:
        number = super().__new__(cls, text)
        number.text = str(text)
        return number


# Not strict: a raw tab inside a string has only one meaning.
_DECODER = json.JSONDecoder(parse_float=WrittenNumber, strict=False)


def read_json(path: Path) -> Iterator[Row]:
    if not _has_a_row_on_each_line(path):
        yield from _read_values(path)
        return
    for row in read_lines(path):
        yield row if row.problem else parse_json(str(row.value), row.line)


def parse_json(text: str, line: int | None = None) -> Row:
    """Parse one value. If that fails, the returned row says why."""
    try:
        return _within_limits(_DECODER.decode(text), text, line)
    except (ValueError, RecursionError) as error:
        return Row(line=line, problem=_explain(error))


def _has_a_row_on_each_line(path: Path) -> bool:
    with open_text(path) as file:
        opening = file.read(4096).lstrip()
    if opening.startswith("["):
        return False
    lines = map(_text_or_stand_in, read_lines(path))
    first = next(lines, "")
    # An indented object goes on with a key. In JSON lines the next line opens an object, even after a broken one.
    return not first.startswith("{") or first.endswith("}") or not next(lines, "").startswith('"')


def _text_or_stand_in(line: Row) -> str:
    """Return a line's text. One that is too long counts as a whole row, and one that is unreadable as its start."""
    if line.problem == TOO_LONG:
        return "}"
    return str(line.value or "{").strip()


class _Cursor:
    """Moves through a file of JSON values, and holds little more than the one that it stands on."""

    def __init__(self, file: TextIO) -> None:
        self.line = 1
        self._file = file
        self._text = ""
        self._position = 0
        self._columns_dropped = 0

    def symbol(self) -> str:
        """Move to the next character that is not blank, and return it. At the end of the file, return ""."""
        while not (found := _SYMBOL.search(self._text, self._position)):
            self._move_to(len(self._text))
            if not self._read_more():
                return ""
        self._move_to(found.start())
        return found[0]

    def take(self, symbol: str) -> bool:
        """Move past the symbol if it is next, and return whether it was."""
        if self.symbol() != symbol:
            return False
        self._position += 1
        return True

    def row(self) -> Row:
        """Parse the next value, reading on for as long as it may be cut by the end of what has been read."""
        while True:
            try:
                value, end = _DECODER.raw_decode(self._text, self._position)
            except json.JSONDecodeError as error:
                may_be_cut = error.msg.startswith("Unterminated") or error.pos + _MARGIN > len(self._text)
                if not (may_be_cut and self._read_more()):
                    raise self.error(error.msg, error.pos) from None
            else:
                if end + _MARGIN <= len(self._text) or not self._read_more():
                    row = _within_limits(value, self._text[self._position : end], self.line)
                    self._move_to(end)
                    return row

    def error(self, message: str, position: int | None = None) -> json.JSONDecodeError:
        """Return an error with the line and column that the position has in the whole file."""
        error = json.JSONDecodeError(message, self._text, position or self._position)
        if error.lineno == 1:
            error.colno += self._columns_dropped
        error.lineno = self.line + self._text.count("\n", self._position, error.pos)
        return error

    def _move_to(self, position: int) -> None:
        self.line += self._text.count("\n", self._position, position)
        self._position = position

    def _read_more(self) -> bool:
        """Drop the text before the position, and append more. Return False at the end of the file."""
        held = len(self._text) - self._position
        room = MAX_ROW_CHARACTERS + _MARGIN - held
        if room <= 0:
            raise ValueError(TOO_LONG)
        # Doubling keeps the repeated parsing of a long row linear.
        more = self._file.read(min(max(held, _CHARACTERS_AT_A_TIME), room))
        if not more:
            return False
        line_start = self._text.rfind("\n", 0, self._position) + 1
        if line_start:
            self._columns_dropped = 0
        self._columns_dropped += self._position - line_start
        self._text = self._text[self._position :] + more
        self._position = 0
        return True


def _read_values(path: Path) -> Iterator[Row]:
    with open_text(path) as file:
        cursor = _Cursor(file)
        try:
            in_array = cursor.take("[")
            end = "]" if in_array else ""
            while cursor.symbol() != end:
                yield cursor.row()
                if not cursor.take(",") and in_array and cursor.symbol() != "]":
                    raise cursor.error("Expecting ',' or ']'")
            if cursor.take("]") and cursor.symbol():
                raise cursor.error("Text after the end of the array")
        except (ValueError, RecursionError) as error:
            # Where the next row begins is unknown, so skipping would lose an untold number of rows.
            raise UserError(
                f"{path}:{getattr(error, 'lineno', cursor.line)}: {_explain(error)}. Nothing after it can be read, "
                "so mend it; only JSON lines, an object a line, can skip a broken row."
            ) from None


def _within_limits(value: object, text: str, line: int | None) -> Row:
    if len(text) > MAX_ROW_CHARACTERS:
        return too_long(line)
    if not is_unicode(text):
        return Row(line=line, problem=NOT_UNICODE)
    if text.count("[") + text.count("{") >= MAX_DEPTH and is_too_deep(value):
        return Row(line=line, problem=_TOO_DEEP)
    return Row(value, line, len(text))


def _explain(error: Exception) -> str:
    if isinstance(error, json.JSONDecodeError):
        return f"invalid JSON: {explain_json_error(error)}"
    return _TOO_DEEP if isinstance(error, RecursionError) else str(error)
