"""Matching a conversation's <image> and <video> tags with its media."""

import re
from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from llamafactory_sp.config.options import Options
from llamafactory_sp.data.conversation import MARKS, Conversation, InvalidRow
from llamafactory_sp.data.media.family import VisionFamily
from llamafactory_sp.data.media.files import read_header
from llamafactory_sp.data.media.medium import Medium
from llamafactory_sp.errors import counted

TAGS = re.compile("<(image|video)>")


class MediaMatcher:
    def __init__(self, family: VisionFamily, options: Options) -> None:
        self._family, self._options = family, options.vision
        self._folder = Path(options.vision.media_dir or options.data.dataset_dir).expanduser()
        frames = family.processor.tokenizer.convert_tokens_to_ids(family.frame_tokens)
        self._placeholder_ids, self._markup_ids = set(family.placeholder_ids), {*family.placeholder_ids, *frames}

    def read(self, conversation: Conversation, written: Mapping[str, list[Any]], origin: str) -> list[Medium]:
        """In the order of their tags."""
        kinds = [kind for text in conversation.texts() for kind in TAGS.findall(text)]
        for kind in MARKS:
            tags, given = kinds.count(kind), len(written.get(kind, ()))
            if tags != given:
                raise InvalidRow(f"{counted(tags, f'<{kind}> tag')} but {counted(given, kind)}")
            if given and kind not in self._family.kinds:
                raise InvalidRow(f"the row has a {kind}, which {self._family.config.model_type} cannot be trained on")
        pending = {kind: iter(values) for kind, values in written.items()}
        return [
            self._family.measured(read_header(kind, next(pending[kind]), self._folder, self._options, origin))
            for kind in kinds
        ]

    def marked(self, conversation: Conversation, media: Sequence[Medium]) -> Conversation:
        marked = conversation.with_texts(lambda text: TAGS.sub(lambda tag: MARKS[tag[1]], text))
        return marked._replace(markups=[self._family.markup(medium) for medium in media])

    def count_markup(self, input_ids: Sequence[int]) -> int:
        counts = Counter(input_ids)
        return sum(counts[token] for token in self._markup_ids)

    def fits(self, input_ids: list[int], media: Sequence[Medium]) -> bool:
        needed = sum(medium.grid[0] * self._family.tokens_per_slice(medium) for medium in media)
        return sum(map(input_ids.count, self._placeholder_ids)) == needed
