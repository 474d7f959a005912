"""Opening text files as people save them."""

import codecs
from pathlib import Path
from typing import TextIO

from llamafactory_sp.errors import UserError

# UTF-32 comes first, because its little-endian mark begins with that of UTF-16.
_BYTE_ORDER_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}
NOT_UNICODE = (
    "the text is not valid UTF-8, so it may be in a legacy encoding such as GBK or Windows-1252; save it as UTF-8"
)

DAMAGED = "the text is cut short or damaged; save it again as UTF-8"


def open_text(path: Path, newline: str | None = None) -> TextIO:
    """Bytes that are not UTF-8 come through as lone surrogates, so that `is_unicode` can name the line."""
    try:
        with path.open("rb") as file:
            head = file.read(4096)
        return path.open(encoding=_encoding(head), errors="surrogateescape", newline=newline)
    except OSError as error:
        raise UserError(f"{path}: {error.strerror}.") from None


def is_unicode(text: str) -> bool:
    try:
        return text.isascii() or bool(text.encode())
    except UnicodeEncodeError:
        return False


def read_small_text(path: Path, limit: int) -> str:
    with open_text(path) as file:
        try:
            text = file.read(limit + 1)
        except UnicodeError:
            raise UserError(f"{path}: {DAMAGED}.") from None
    if len(text) > limit:
        raise UserError(f"{path} is longer than the limit of {limit:,} characters. Is it the right file?")
    for number, line in enumerate(text.split("\n"), 1):
        if not is_unicode(line):
            raise UserError(f"{path}:{number}: {NOT_UNICODE}.")
    return text


def _encoding(head: bytes) -> str:
    for mark, encoding in _BYTE_ORDER_MARKS.items():
        if head.startswith(mark):
            return encoding
    # Without a mark, UTF-16 shows in the zero byte beside every ASCII character.
    even, odd = head[0::2].count(0), head[1::2].count(0)
    if max(even, odd) > max(len(head) // 16, 4 * min(even, odd)):
        return "utf-16-be" if even > odd else "utf-16-le"
    return "utf-8-sig"
