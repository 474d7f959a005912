"""JSON rows: one a line, in one array, or as indented objects one after another. The content tells which."""

import json
import re
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import Self

from llamafactory_sp.config.files import MAX_DEPTH, explain_json_error, is_too_deep
from llamafactory_sp.config.text import NOT_UNICODE, is_unicode, open_text
from llamafactory_sp.data.reading.lines import read_lines
from llamafactory_sp.data.reading.row import MAX_ROW_CHARACTERS, TOO_LONG, Row
from llamafactory_sp.errors import UserError

_TOO_DEEP = f"the row is nested deeper than the limit of {MAX_DEPTH} levels"
_SYMBOL = re.compile(r"[^\s\x1a]")


class WrittenNumber(float):
    """Remembers its spelling, so that an answer of 3.10 is not learned as 3.1."""

    text: str

    def __new__(cls, text: str) -> Self:
        number = super().__new__(cls, text)
        number.text = str(text)
        return number


# Not strict: a raw tab inside a string has only one meaning.
_DECODER = json.JSONDecoder(parse_float=WrittenNumber, strict=False)


def read_json(path: Path) -> Iterator[Row]:
    if not _has_a_row_on_each_line(path):
        yield from _read_document(path)
        return
    for row in read_lines(path):
        yield row if row.problem else parse_json(row.value, row.line)


def parse_json(text: str, line: int | None = None) -> Row:
    try:
        return _within_limits(_DECODER.decode(text), text, line)
    except (ValueError, RecursionError) as error:
        return Row(line=line, problem=_explain(error))


def _has_a_row_on_each_line(path: Path) -> bool:
    with open_text(path) as file:
        opening = file.read(4096).lstrip()
    if opening.startswith("["):
        return False
    lines = [(row.value or "{").strip() for row in islice(read_lines(path), 2)]
    # An indented object goes on with a key. In JSON lines the next line opens an object, even after a broken one.
    return len(lines) < 2 or not lines[0].startswith("{") or not lines[1].startswith('"') or lines[0].endswith("}")


def _read_document(path: Path) -> Iterator[Row]:
    with open_text(path) as file:
        text = file.read()

    start = _next_symbol(text, 0)
    in_array = text.startswith("[", start)
    start, counted, line = _next_symbol(text, start + in_array), 0, 1
    try:
        while not (text.startswith("]", start) if in_array else start == len(text)):
            line, counted = line + text.count("\n", counted, start), start
            value, end = _DECODER.raw_decode(text, start)
            yield _within_limits(value, text[start:end], line)
            start = _next_symbol(text, end)
            if text.startswith(",", start):
                start = _next_symbol(text, start + 1)
            elif in_array and not text.startswith("]", start):
                raise json.JSONDecodeError("Expecting ',' or ']'", text, start)
        if in_array and (end := _next_symbol(text, start + 1)) < len(text):
            raise json.JSONDecodeError("Text after the end of the array", text, end)
    except (ValueError, RecursionError) as error:
        # Where the next row begins is unknown, so skipping would lose an untold number of rows.
        raise UserError(
            f"{path}:{getattr(error, 'lineno', line)}: {_explain(error)}. Nothing after it can be read, so mend it; "
            "only JSON lines, an object a line, can skip a broken row."
        ) from None


def _next_symbol(text: str, position: int) -> int:
    return symbol.start() if (symbol := _SYMBOL.search(text, position)) else len(text)


def _within_limits(value: object, text: str, line: int | None) -> Row:
    if len(text) > MAX_ROW_CHARACTERS:
        return Row(line=line, problem=TOO_LONG)
    if not is_unicode(text):
        return Row(line=line, problem=NOT_UNICODE)
    if text.count("[") + text.count("{") >= MAX_DEPTH and is_too_deep(value):
        return Row(line=line, problem=_TOO_DEEP)
    return Row(value, line, len(text))


def _explain(error: Exception) -> str:
    if isinstance(error, RecursionError):
        return _TOO_DEEP
    return f"invalid JSON: {explain_json_error(error) if isinstance(error, json.JSONDecodeError) else error}"
