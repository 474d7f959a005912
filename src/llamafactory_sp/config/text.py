"""Open files that may be compressed, as bytes or as UTF-8 text."""

import io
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
    """Open a file for reading. It is decompressed as it is read, if its suffix names a compression."""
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
    """Open a file as UTF-8, with or without a byte order mark. No other encoding is read.

    Invalid bytes come through as lone surrogates. Callers check each row with `is_unicode`, and so can name its line.
    """
    # UTF-16 and UTF-32 can pass for valid UTF-8, with zero bytes between the letters, so decoding would not fail.
    with open_bytes(path) as raw:
        if b"\0" in raw.read(4096):
            raise UserError(
                f"{path} is not UTF-8 text: it holds zero bytes, as UTF-16, UTF-32 and binary files do. Save it as "
                "UTF-8 without them, for example with `iconv -f UTF-16 -t UTF-8 OLD > NEW`."
            )
    with open_bytes(path) as raw, io.TextIOWrapper(raw, "utf-8-sig", "surrogateescape", newline) as file:
        yield file


def is_unicode(text: str) -> bool:
    """Return whether the text is free of lone surrogates, which no tokenizer can take."""
    if text.isascii():
        return True
    try:
        text.encode()
    except UnicodeEncodeError:
        return False
    return True
