"""What a sample keeps of an image or a video."""

import json
from collections.abc import Iterator, Sequence
from typing import NamedTuple

Source = str | bytes
"""An absolute path, or the content of a file that was embedded in the data."""


class MediaItem(NamedTuple):
    kind: str
    """image or video."""
    sources: Sequence[Source]
    """One, except for a video that was given as a list of frames."""
    origin: str
    """The file and row that named it."""
    size: Sequence[int]
    """The width and height at which it reaches the model's processor."""
    frames: Sequence[int] = ()
    """Which of a video's frames are used."""
    frame_count: int = 1
    frame_rate: float = 1.0
    grid: Sequence[int] = ()
    """How the model cuts it up, in its family's terms. The first number counts the slices in time."""
    rotation: int = 0
    """The degrees, counter-clockwise, that turn a video's frames upright."""


# From the keys in every tokenized_path to the fields.
_KEYS = {key: key for key in ("kind", "sources", "origin", "size", "frames", "frame_count", "frame_rate", "grid")}


def to_columns(media: Sequence[MediaItem]) -> tuple[str, list[bytes]]:
    """JSON, in which a number stands for that one of the embedded files."""
    blobs: list[bytes] = []
    described = []
    for item in media:
        sources: list[str | int] = []
        for source in item.sources:
            sources.append(source if isinstance(source, str) else len(blobs))
            blobs += [source] if isinstance(source, bytes) else []
        stored = {key: getattr(item, field) for key, field in _KEYS.items()} | {"sources": sources}
        if item.rotation:
            stored["rotation"] = item.rotation
        described.append(stored)
    return json.dumps(described) if media else "", blobs


def from_columns(described: str, blobs: Sequence[bytes]) -> Iterator[MediaItem]:
    for stored in json.loads(described):
        stored["sources"] = [source if isinstance(source, str) else blobs[source] for source in stored["sources"]]
        yield MediaItem(**{field: stored[key] for key, field in _KEYS.items()}, rotation=stored.get("rotation", 0))
