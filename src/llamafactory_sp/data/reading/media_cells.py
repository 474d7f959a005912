"""Collecting a row's images and videos, from its columns and from the typed parts of its messages."""

from collections.abc import Iterator, Sequence
from itertools import islice

from llamafactory_sp.data.conversations.conversation import InvalidRow
from llamafactory_sp.data.conversations.media_tags import media_tags
from llamafactory_sp.data.reading.cells import as_structure
from llamafactory_sp.sharding.blocks import consecutive

_KIND_OF_PART = {"image": "image", "image_url": "image", "input_image": "image", "video": "video", "video_url": "video"}

WrittenMedia = dict[str, list[object]]
"""By kind, in the order of their tags."""


def column_media(cells: dict[str, object]) -> WrittenMedia:
    if cells.get("audios"):
        raise InvalidRow("the row has audios, which cannot be trained on; to train without them, set ignored_columns")
    media = {}
    for kind in ("image", "video"):
        if value := cells.get(f"{kind}s"):
            value = as_structure(value, f"{kind}s") if isinstance(value, str) and value.startswith("[") else value
            if values := list(value) if isinstance(value, list | tuple) else [value]:
                media[kind] = values
    return media


def with_parts_as_tags(
    messages: list[dict[str, object]], columns: WrittenMedia
) -> tuple[list[dict[str, object]], WrittenMedia]:
    """A part with no file of its own takes the next from its column, as a tag in the text does."""
    if not any(isinstance(value, list) for message in messages for value in message.values()):
        return messages, columns
    pending: dict[str, Iterator[object]] = {kind: iter(columns.get(kind, ())) for kind in ("image", "video")}
    media: WrittenMedia = {kind: [] for kind in pending}

    tags = media_tags()

    def convert(part: object) -> object:
        if isinstance(part, list):
            return [convert(item) for item in part]
        if isinstance(part, dict) and (kind := _KIND_OF_PART.get(str(part.get("type")))):
            own = next(filter(None, map(part.get, (kind, f"{kind}_url", "url", "path"))), None)
            media[kind] += [own] if own else islice(pending[kind], 1)
            return {"type": "text", "text": tags[kind]}
        if isinstance(text := part.get("text") if isinstance(part, dict) else part, str):
            for kind, values in pending.items():
                media[kind] += islice(values, text.count(tags[kind]))
        return part

    messages = [{key: convert(value) for key, value in message.items()} for message in messages]
    return messages, {kind: values for kind in media if (values := [*media[kind], *pending[kind]])}


def rearranged(media: WrittenMedia, texts: Sequence[str], order: Sequence[int]) -> WrittenMedia:
    """For when only some of the texts are kept, or in another order. Media that do not match their tags stay."""
    result = dict(media)
    for kind, values in media.items():
        of_text = consecutive(text.count(media_tags()[kind]) for text in texts)
        if of_text[-1].stop == len(values):
            result[kind] = [values[place] for number in order for place in of_text[number]]
    return {kind: values for kind, values in result.items() if values}
