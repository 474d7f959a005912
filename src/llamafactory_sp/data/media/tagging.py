"""Matching a conversation's <image> and <video> tags with its media."""

import re
from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import Path

from llamafactory_sp.config.options import VisionOptions
from llamafactory_sp.data.conversation import MARKS, Conversation, InvalidRow
from llamafactory_sp.data.media.files import read_header
from llamafactory_sp.data.media.item import MediaItem
from llamafactory_sp.data.media.processor import MediaProcessor
from llamafactory_sp.errors import counted

TAGS = re.compile("<(image|video)>")


class MediaMatcher:
    def __init__(self, vision: MediaProcessor, options: VisionOptions, dataset_dir: str) -> None:
        self._vision, self._options = vision, options
        self._folder = Path(options.media_dir or dataset_dir).expanduser()
        frames = vision.processor.tokenizer.convert_tokens_to_ids(vision.frame_tokens)
        self._placeholder_ids, self._markup_ids = set(vision.placeholder_ids), {*vision.placeholder_ids, *frames}

    def read(self, conversation: Conversation, written: Mapping[str, list[object]], origin: str) -> list[MediaItem]:
        """In the order of their tags."""
        kinds = [kind for text in conversation.texts() for kind in TAGS.findall(text)]
        for kind in MARKS:
            tags, given = kinds.count(kind), len(written.get(kind, ()))
            if tags != given:
                raise InvalidRow(f"{counted(tags, f'<{kind}> tag')} but {counted(given, kind)}")
            if given and kind not in self._vision.kinds:
                raise InvalidRow(f"the row has a {kind}, which {self._vision.config.model_type} cannot be trained on")
        pending = {kind: iter(values) for kind, values in written.items()}
        return [
            self._vision.measured(read_header(kind, next(pending[kind]), self._folder, self._options, origin))
            for kind in kinds
        ]

    def marked(self, conversation: Conversation, media: Sequence[MediaItem]) -> Conversation:
        marked = conversation.with_texts(lambda text: TAGS.sub(lambda tag: MARKS[tag[1]], text))
        return marked._replace(markups=[self._vision.markup(item) for item in media])

    def count_markup(self, input_ids: Sequence[int]) -> int:
        counts = Counter(input_ids)
        return sum(counts[token] for token in self._markup_ids)

    def fits(self, input_ids: list[int], media: Sequence[MediaItem]) -> bool:
        needed = sum(item.grid[0] * self._vision.tokens_per_slice(item) for item in media)
        return sum(map(input_ids.count, self._placeholder_ids)) == needed
