"""Opening text files as people save them."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TextIO

from llamafactory_sp.errors import UserError

NOT_UNICODE = (
    "the text is not valid UTF-8, so it may be in a legacy encoding such as GBK or Windows-1252; save it as UTF-8"
)


@contextmanager
def open_text(path: Path, newline: str | None = None) -> Iterator[TextIO]:
    """Bytes that are not UTF-8 come through as lone surrogates, so that `is_unicode` can name the line."""
    try:
        with path.open("rb") as raw:
            encoding = _encoding(raw.read(4096))
        with path.open(encoding=encoding, errors="surrogateescape", newline=newline) as file:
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


def _encoding(head: bytes) -> str:
    if (marked := json.detect_encoding(head)) in ("utf-16", "utf-32"):
        return marked
    # Without a mark, UTF-16 shows in the zero byte beside every ASCII character, which need not come first.
    even, odd = head[0::2].count(0), head[1::2].count(0)
    is_wide = max(even, odd) > max(len(head) // 16, 4 * min(even, odd))
    return ("utf-16-be" if even > odd else "utf-16-le") if is_wide else "utf-8-sig"
