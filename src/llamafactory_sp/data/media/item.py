"""What a sample keeps of an image or a video."""

import json
from collections.abc import Iterator, Sequence
from typing import NamedTuple

Source = str | bytes
"""An absolute path, or the content of a file that was embedded in the data."""


class MediaItem(NamedTuple):
    kind: str
    """Either "image" or "video"."""
    sources: Sequence[Source]
    """There is one, except for a video that was given as a list of frames."""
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


_STORED_FIELDS = ("kind", "sources", "origin", "size", "frames", "frame_count", "frame_rate", "grid")
"""These are keys in every tokenized_path, so they must never change."""


def to_columns(media: Sequence[MediaItem]) -> tuple[str, list[bytes]]:
    """Return the items as JSON, and their embedded files. In the JSON, such a file is its index in that list."""
    blobs: list[bytes] = []
    described = []
    for item in media:
        sources: list[str | int] = []
        for source in item.sources:
            if isinstance(source, str):
                sources.append(source)
            else:
                sources.append(len(blobs))
                blobs.append(source)
        stored = {field: getattr(item, field) for field in _STORED_FIELDS}
        stored["sources"] = sources
        if item.rotation:
            stored["rotation"] = item.rotation
        described.append(stored)
    description = json.dumps(described) if media else ""
    return description, blobs


def from_columns(described: str, blobs: Sequence[bytes]) -> Iterator[MediaItem]:
    for stored in json.loads(described):
        stored["sources"] = [source if isinstance(source, str) else blobs[source] for source in stored["sources"]]
        fields = {field: stored[field] for field in _STORED_FIELDS}
        yield MediaItem(**fields, rotation=stored.get("rotation", 0))
