"""Finding media files, reading their headers, and decoding them."""

import base64
import binascii
import io
import math
import os
import re
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
from PIL import ExifTags, Image, ImageOps

from llamafactory_sp.config.limits import MAX_PIXELS
from llamafactory_sp.config.options import VisionOptions
from llamafactory_sp.data.conversations.conversation import InvalidRow
from llamafactory_sp.data.media.item import MediaItem, Source
from llamafactory_sp.data.reading.cells import describe
from llamafactory_sp.errors import first_line

if TYPE_CHECKING:
    import av

_QUARTER_TURNS = (5, 6, 7, 8)  # among the EXIF orientations
_ENDINGS = {"JPEG": b"\xff\xd9", "MPO": b"\xff\xd9", "PNG": b"IEND\xaeB`\x82", "GIF": b"\0;", "WEBP": b""}
"""By format. A WebP that is cut short does not open at all."""
_UNDECODABLE_FRAMES = 16
"""A clip that was cut without re-encoding holds up to this many packets that give no frame."""


def read_header(kind: str, written: object, folder: Path, options: VisionOptions, origin: str) -> MediaItem:
    if kind == "image":
        source = _locate(written, folder)
        return MediaItem(
            kind, [source], origin, _scaled(_image_size(source), options.image_min_pixels, options.image_max_pixels)
        )
    if isinstance(written, list) and written:
        sources = [_locate(frame, folder) for frame in written]
        size, *_ = [_image_size(source) for source in sources]
        count, rate, wanted = len(sources), options.video_fps, len(sources)
        rotation = 0
    else:
        sources = [_locate(written, folder)]
        size, count, seconds = _video_header(sources[0])
        rotation = _rotation(sources[0])
        if rotation in (90, 270):
            size = size[1], size[0]
        rate, wanted = count / seconds, max(math.floor(seconds * options.video_fps), 1)
    frames = np.linspace(0, count - 1, min(count, options.video_maxlen, wanted)).astype(int).tolist()
    size = _scaled(size, options.video_min_pixels, options.video_max_pixels)
    return MediaItem(kind, sources, origin, size, frames, count, rate, rotation=rotation)


def check_content(item: MediaItem, *, thoroughly: bool) -> None:
    """Decoding all media takes long, so that is otherwise done only to images that may be cut short."""
    if item.kind == "video" and len(item.sources) == 1:
        if thoroughly:
            decode_frames(item, item.frames)
        return
    for source in (item.sources[frame] for frame in item.frames or [0]):
        with _opened_image(source) as image:
            if thoroughly or not _ends_properly(source, image.format):
                image.draft(None, (1, 1))  # a JPEG is then still read to its end, but sooner
                image.load()


def decode_image(source: Source, size: Sequence[int]) -> Image.Image:
    with _opened_image(source) as image:
        turn, upright = _orientation(image), _on_white(image).copy()
        upright.info = {}  # or Pillow would rewrite the EXIF, and fail on the damaged tags of real photos
        upright.getexif()[ExifTags.Base.Orientation] = turn
        ImageOps.exif_transpose(upright, in_place=True)
        if upright.mode.startswith("I;16"):  # converting would clip it to white
            upright = Image.fromarray((np.asarray(upright) >> 8).astype(np.uint8))
        return upright.resize((size[0], size[1])).convert("RGB")


def decode_frames(video: MediaItem, frames: Sequence[int]) -> list[Image.Image]:
    if len(video.sources) == video.frame_count and _is_image(video.sources[0]):
        return [decode_image(video.sources[frame], video.size) for frame in frames]
    found, wanted, number = {}, set(frames), -1
    with _opened_video(video.sources[0]) as container:
        # From the start, as seeking cannot tell a frame's number.
        for number, frame in zip(range(max(frames) + 1), container.decode(video=0), strict=False):
            if number in wanted:
                found[number] = _picture(frame, video)
        if 0 <= number < max(frames) and video.frame_count - (number + 1) <= _UNDECODABLE_FRAMES:
            found |= dict.fromkeys(wanted - found.keys(), _picture(frame, video))
    if len(found) < len(wanted):
        raise InvalidRow(
            f"{_name(video.sources[0])} ends before the {video.frame_count} frames that its header promises"
        )
    return [found[number] for number in frames]


def _picture(frame: "av.VideoFrame", video: MediaItem) -> Image.Image:
    has_alpha = any(component.is_alpha for component in frame.format.components)
    image = _on_white(Image.fromarray(frame.to_ndarray(format="rgba"))) if has_alpha else frame.to_image()
    return image.rotate(video.rotation, expand=True).resize((video.size[0], video.size[1]))


def _on_white(image: Image.Image) -> Image.Image:
    """Transparent pixels mostly hold black, and would swallow black text and lines."""
    if not image.has_transparency_data or image.mode.startswith("I;16"):
        return image
    coloured = image.convert("RGBA")
    return Image.alpha_composite(Image.new("RGBA", coloured.size, "white"), coloured).convert("RGB")


def _ends_properly(source: Source, kind: str | None) -> bool:
    if (ending := _ENDINGS.get(kind or "")) is None:
        return False
    with Path(source).open("rb") if isinstance(source, str) else io.BytesIO(source) as file:
        file.seek(-len(ending), os.SEEK_END)
        return file.read() == ending


def _locate(written: object, folder: Path) -> Source:
    if isinstance(written, dict):
        written = next(filter(None, map(written.get, ("bytes", "path", "url"))), None)
    if isinstance(written, Image.Image):
        buffer = io.BytesIO()
        _on_white(ImageOps.exif_transpose(written)).save(buffer, "TIFF", compression="tiff_deflate")
        return buffer.getvalue()
    if isinstance(written, bytes | bytearray):
        return bytes(written)
    if not isinstance(written, str | Path) or not written:
        raise InvalidRow(f"an image or video is {describe(written)}, and not a path or a file's content")
    written = str(written).removeprefix("file://")
    if written.startswith("data:"):
        try:
            return base64.b64decode(written.partition(";base64,")[2])
        except (binascii.Error, ValueError):
            raise InvalidRow("a data: URL does not hold valid base64") from None
    if re.match(r"[A-Za-z][\w+.-]+://", written):
        raise InvalidRow(f"{written[:200]} is a remote URL, and those are never fetched; download it and give its path")
    for path in (folder / written, Path(written).expanduser()):
        if os.path.isfile(path):  # noqa: PTH113 (Path.is_file raises on a name that is too long)
            return str(path.absolute())
    raise InvalidRow(f"{written[:200]} does not exist, under {folder} or as written; check media_dir")


def _scaled(size: tuple[int, int], least: int, most: int) -> tuple[int, int]:
    area = size[0] * size[1]
    factor = math.sqrt(min(max(area, least), most) / area)
    return max(int(size[0] * factor), 1), max(int(size[1] * factor), 1)


def _image_size(source: Source) -> tuple[int, int]:
    with _opened_image(source) as image:
        return (image.height, image.width) if _orientation(image) in _QUARTER_TURNS else image.size


def _orientation(image: Image.Image) -> int:
    # Pillow turns a TIFF upright by itself, and its PNG reader would decode the pixels to look for EXIF.
    return 1 if image.format == "TIFF" else Image.Image.getexif(image).get(ExifTags.Base.Orientation, 1)


def _is_image(source: Source) -> bool:
    try:
        return bool(_image_size(source))
    except InvalidRow:
        return False


def _video_header(source: Source) -> tuple[tuple[int, int], int, float]:
    """Its size, its frames and its seconds."""
    with _opened_video(source) as container:
        stream = next(iter(container.streams.video), None)
        if stream is None or not stream.width:
            raise InvalidRow(f"{_name(source)} holds no video")
        size = stream.width, stream.height
        # Counted, since many containers do not state their frames, and trimmed ones state too many.
        count = sum(1 for packet in container.demux(stream) if packet.size and not packet.is_discard)
        seconds = float((stream.duration or 0) * (stream.time_base or 0) or count / (stream.average_rate or 1))
    if not count:
        raise InvalidRow(f"{_name(source)} holds no frames")
    return size, count, seconds


def _rotation(source: Source) -> int:
    """Phones store a video as their sensor saw it, and say how to turn it. PyAV tells that only with a frame."""
    with _opened_video(source) as container:
        frame = next(container.decode(video=0), None)
    return 90 * round(frame.rotation / 90) % 360 if frame else 0


@contextmanager
def _opened_image(source: Source) -> Iterator[Image.Image]:
    too_large = InvalidRow(f"{_name(source)} has more than the limit of {MAX_PIXELS:,} pixels; scale it down")
    try:
        with (
            warnings.catch_warnings(action="ignore"),
            Image.open(source if isinstance(source, str) else io.BytesIO(source)) as image,
        ):
            if image.width * image.height > MAX_PIXELS:
                raise too_large
            yield image
    except Image.DecompressionBombError:
        raise too_large from None
    except Image.UnidentifiedImageError:
        raise InvalidRow(f"{_name(source)} is not an image in a format that can be read") from None
    except (OSError, SyntaxError, ValueError) as error:
        raise InvalidRow(f"{_name(source)} cannot be read as an image: {first_line(error)}") from None


@contextmanager
def _opened_video(source: Source) -> Iterator["av.container.InputContainer"]:
    import av  # FFmpeg's libraries take 100 MB, and only videos need them

    try:
        # A playlist could otherwise make FFmpeg fetch what it names.
        with av.open(
            source if isinstance(source, str) else io.BytesIO(source),
            "r",
            options={"protocol_whitelist": "file"},
            metadata_errors="ignore",
        ) as container:
            yield container
    except (av.FFmpegError, OSError) as error:
        raise InvalidRow(f"{_name(source)} cannot be read as a video: {first_line(error)}") from None


def _name(source: Source) -> str:
    return source if isinstance(source, str) else "an embedded file"
