"""Collecting a row's images and videos, from its columns and from the typed parts of its messages."""

from collections.abc import Iterator, Sequence
from itertools import islice

from llamafactory_sp.data.conversations.conversation import InvalidRow
from llamafactory_sp.data.conversations.media_tags import media_tags
from llamafactory_sp.data.reading.cells import as_structure
from llamafactory_sp.sharding.blocks import consecutive

_KIND_OF_PART = {"image": "image", "image_url": "image", "input_image": "image", "video": "video", "video_url": "video"}

WrittenMedia = dict[str, list[object]]
"""A row's images and its videos, each in the order of their tags."""


def column_media(cells: dict[str, object]) -> WrittenMedia:
    """Return the media in the row's `images` and `videos` columns."""
    if cells.get("audios"):
        raise InvalidRow("the row has audios, which cannot be trained on; to train without them, set ignored_columns")
    media = {}
    for kind in ("image", "video"):
        cell = cells.get(f"{kind}s")
        if not cell:
            continue
        if isinstance(cell, str) and cell.startswith("["):
            cell = as_structure(cell, f"{kind}s")
        values = list(cell) if isinstance(cell, list | tuple) else [cell]
        if values:
            media[kind] = values
    return media


def with_parts_as_tags(
    messages: list[dict[str, object]], columns: WrittenMedia
) -> tuple[list[dict[str, object]], WrittenMedia]:
    """Replace each typed image or video part with its tag. Return those messages, and all media in the tags' order.

    A part with no file of its own takes the next from its column, as a tag in the text does.
    """
    if not any(isinstance(value, list) for message in messages for value in message.values()):
        return messages, columns
    pending: dict[str, Iterator[object]] = {kind: iter(columns.get(kind, ())) for kind in ("image", "video")}
    media: WrittenMedia = {kind: [] for kind in pending}
    tags = media_tags()

    def convert(part: object) -> object:
        if isinstance(part, list):
            return [convert(item) for item in part]
        text = part
        if isinstance(part, dict):
            kind = _KIND_OF_PART.get(str(part.get("type")))
            if kind:
                own_file = part.get(kind) or part.get(f"{kind}_url") or part.get("url") or part.get("path")
                media[kind] += [own_file] if own_file else islice(pending[kind], 1)
                return {"type": "text", "text": tags[kind]}
            text = part.get("text")
        if isinstance(text, str):
            for kind, values in pending.items():
                media[kind] += islice(values, text.count(tags[kind]))
        return part

    messages = [{key: convert(value) for key, value in message.items()} for message in messages]
    for kind, left_over in pending.items():
        media[kind] += left_over
    return messages, {kind: values for kind, values in media.items() if values}


def rearranged(media: WrittenMedia, texts: Sequence[str], order: Sequence[int]) -> WrittenMedia:
    """Return the media of the texts that `order` lists, in that order. Media that do not match their tags stay."""
    result = dict(media)
    for kind, values in media.items():
        of_text = consecutive(text.count(media_tags()[kind]) for text in texts)
        if of_text[-1].stop == len(values):
            result[kind] = [values[place] for number in order for place in of_text[number]]
    return {kind: values for kind, values in result.items() if values}
