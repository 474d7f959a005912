"""Opening text files as people save them."""

import io
import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO, TextIO

from llamafactory_sp.errors import UserError, first_line

COMPRESSIONS = {".gz": "gzip", ".zst": "zstd", ".bz2": "bz2", ".xz": "xz"}
NOT_UNICODE = (
    "the text is not valid UTF-8, so it may be in a legacy encoding such as GBK or Windows-1252; save it as UTF-8"
)


@contextmanager
def open_bytes(path: Path) -> Iterator[BinaryIO]:
    """Unpacked as it is read, if its suffix names a compression."""
    try:
        with path.open("rb") as file, unpacking(file, path) as unpacked:
            yield unpacked
    except OSError as error:
        raise UserError(f"{path}: {error.strerror}.") from None


@contextmanager
def unpacking(file: BinaryIO, path: Path) -> Iterator[BinaryIO]:
    """Yield the content of an open file. Its `path` tells whether it is compressed."""
    compression = COMPRESSIONS.get(path.suffix.lower())
    if compression is None:
        yield file
        return
    from fsspec.compression import compr

    try:
        with compr[compression](file, mode="rb") as unpacked:
            yield unpacked
    except (UserError, MemoryError):
        raise
    except Exception as error:  # the codecs' errors have no common base
        raise UserError(
            f"{path} is cut short or damaged, or is not in {compression}: {first_line(error)}. Copy it again."
        ) from None


@contextmanager
def open_text(path: Path, newline: str | None = None) -> Iterator[TextIO]:
    """Bytes that are not UTF-8 come through as lone surrogates, so that `is_unicode` can name the line."""
    with open_bytes(path) as raw:
        encoding = _encoding(raw.read(4096))
    with open_bytes(path) as raw, io.TextIOWrapper(raw, encoding, "surrogateescape", newline) as file:
        try:
            yield file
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
