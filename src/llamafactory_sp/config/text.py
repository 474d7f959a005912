"""Opening text files as people save them."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TextIO

import chardet

from llamafactory_sp.errors import UserError

# A legacy encoding could only be guessed, and a wrong guess would train on garbled text.
_ENCODINGS = ("utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32")
NOT_UNICODE = (
    "the text is not valid UTF-8, so it may be in a legacy encoding such as GBK or Windows-1252; save it as UTF-8"
)


@contextmanager
def open_text(path: Path, newline: str | None = None) -> Iterator[TextIO]:
    """Bytes that are not UTF-8 come through as lone surrogates, so that `is_unicode` can name the line."""
    try:
        with path.open("rb") as raw:
            found = chardet.detect(raw.read(4096), include_encodings=_ENCODINGS, no_match_encoding="utf-8")
        with path.open(encoding=found["encoding"] or "utf-8", errors="surrogateescape", newline=newline) as file:
            yield file
    except OSError as error:
        raise UserError(f"{path}: {error.strerror}.") from None
    except UnicodeError:
        raise UserError(f"{path}: the text is cut short or damaged; save it again as UTF-8.") from None


def is_unicode(text: str) -> bool:
    try:
        return text.isascii() or bool(text.encode())
    except UnicodeEncodeError:
        return False
