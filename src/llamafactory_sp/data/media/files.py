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
"""The last bytes of a whole file in each format. A WebP that is cut short does not open at all."""
_UNDECODABLE_FRAMES = 16
"""A clip that was cut without re-encoding holds up to this many packets that give no frame."""


def read_header(kind: str, written: object, folder: Path, options: VisionOptions, origin: str) -> MediaItem:
    """Find an image or a video, and choose its size and its frames from its header."""
    if kind == "image":
        source = _locate(written, folder)
        size = _scaled(_image_size(source), options.image_min_pixels, options.image_max_pixels)
        return MediaItem(kind, [source], origin, size)

    if isinstance(written, list) and written:  # a video as a list of frames
        sources = [_locate(frame, folder) for frame in written]
        frame_sizes = [_image_size(source) for source in sources]  # this also checks that each can be opened
        size = frame_sizes[0]
        frame_count = len(sources)
        frame_rate = options.video_fps
        num_wanted = frame_count
        rotation = 0
    else:
        sources = [_locate(written, folder)]
        size, frame_count, seconds = _video_header(sources[0])
        rotation = _rotation(sources[0])
        if rotation in (90, 270):
            size = (size[1], size[0])
        frame_rate = frame_count / seconds
        num_wanted = max(math.floor(seconds * options.video_fps), 1)
    num_used = min(frame_count, options.video_maxlen, num_wanted)
    frames = np.linspace(0, frame_count - 1, num_used).astype(int).tolist()
    size = _scaled(size, options.video_min_pixels, options.video_max_pixels)
    return MediaItem(kind, sources, origin, size, frames, frame_count, frame_rate, rotation=rotation)


def check_content(item: MediaItem, *, thoroughly: bool) -> None:
    """Refuse a damaged file. Decoding takes long, so unless `thoroughly`, only images that look cut short are read."""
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
    """Return the image upright, in RGB, and resized to that width and height."""
    with _opened_image(source) as image:
        orientation = _orientation(image)
        upright = _on_white(image).copy()
        upright.info = {}  # or Pillow would rewrite the EXIF, and fail on the damaged tags of real photos
        upright.getexif()[ExifTags.Base.Orientation] = orientation
        ImageOps.exif_transpose(upright, in_place=True)
        if upright.mode.startswith("I;16"):  # converting would clip it to white
            upright = Image.fromarray((np.asarray(upright) >> 8).astype(np.uint8))
        return upright.resize((size[0], size[1])).convert("RGB")


def decode_frames(video: MediaItem, frames: Sequence[int]) -> list[Image.Image]:
    if len(video.sources) == video.frame_count and _is_image(video.sources[0]):
        return [decode_image(video.sources[frame], video.size) for frame in frames]
    found = {}
    wanted = set(frames)
    number = -1
    with _opened_video(video.sources[0]) as container:
        # From the start, as seeking cannot tell a frame's number.
        for number, frame in zip(range(max(frames) + 1), container.decode(video=0), strict=False):
            if number in wanted:
                found[number] = _picture(frame, video)
        num_missing = video.frame_count - (number + 1)
        if 0 <= number < max(frames) and num_missing <= _UNDECODABLE_FRAMES:  # the last frame stands in for them
            found |= dict.fromkeys(wanted - found.keys(), _picture(frame, video))
    if len(found) < len(wanted):
        raise InvalidRow(
            f"{_name(video.sources[0])} ends before the {video.frame_count} frames that its header promises"
        )
    return [found[number] for number in frames]


def _picture(frame: "av.VideoFrame", video: MediaItem) -> Image.Image:
    if any(component.is_alpha for component in frame.format.components):
        image = _on_white(Image.fromarray(frame.to_ndarray(format="rgba")))
    else:
        image = frame.to_image()
    return image.rotate(video.rotation, expand=True).resize((video.size[0], video.size[1]))


def _on_white(image: Image.Image) -> Image.Image:
    """Put the image on white. Transparent pixels mostly hold black, and would swallow black text and lines."""
    if not image.has_transparency_data or image.mode.startswith("I;16"):
        return image
    coloured = image.convert("RGBA")
    return Image.alpha_composite(Image.new("RGBA", coloured.size, "white"), coloured).convert("RGB")


def _ends_properly(source: Source, kind: str | None) -> bool:
    ending = _ENDINGS.get(kind or "")
    if ending is None:
        return False
    with Path(source).open("rb") if isinstance(source, str) else io.BytesIO(source) as file:
        file.seek(-len(ending), os.SEEK_END)
        return file.read() == ending


def _locate(written: object, folder: Path) -> Source:
    """Return the absolute path of the file that a cell names, or the content that it embeds."""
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


def _scaled(size: tuple[int, int], min_pixels: int, max_pixels: int) -> tuple[int, int]:
    """Scale a width and height so that their area lies within the limits."""
    area = size[0] * size[1]
    factor = math.sqrt(min(max(area, min_pixels), max_pixels) / area)
    return max(int(size[0] * factor), 1), max(int(size[1] * factor), 1)


def _image_size(source: Source) -> tuple[int, int]:
    with _opened_image(source) as image:
        if _orientation(image) in _QUARTER_TURNS:
            return image.height, image.width
        return image.size


def _orientation(image: Image.Image) -> int:
    # Pillow turns a TIFF upright by itself, and its PNG reader would decode the pixels to look for EXIF.
    return 1 if image.format == "TIFF" else Image.Image.getexif(image).get(ExifTags.Base.Orientation, 1)


def _is_image(source: Source) -> bool:
    try:
        return bool(_image_size(source))
    except InvalidRow:
        return False


def _video_header(source: Source) -> tuple[tuple[int, int], int, float]:
    """Return a video's width and height, its number of frames, and its length in seconds."""
    with _opened_video(source) as container:
        stream = next(iter(container.streams.video), None)
        if stream is None or not stream.width:
            raise InvalidRow(f"{_name(source)} holds no video")
        size = stream.width, stream.height
        # Counted, since many containers do not state their frames, and trimmed ones state too many.
        count = sum(1 for packet in container.demux(stream) if packet.size and not packet.is_discard)
        stated_seconds = (stream.duration or 0) * (stream.time_base or 0)
        seconds = float(stated_seconds or count / (stream.average_rate or 1))
    if not count:
        raise InvalidRow(f"{_name(source)} holds no frames")
    return size, count, seconds


def _rotation(source: Source) -> int:
    """Return the degrees that turn a video upright.

    Phones store it as their sensor saw it, and PyAV tells the angle only with a frame.
    """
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
