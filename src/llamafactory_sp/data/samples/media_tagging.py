"""Matching a conversation's image and video tags with its media."""

from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np
from numpy.typing import ArrayLike

from llamafactory_sp.config.options import DataOptions, VisionOptions
from llamafactory_sp.data.conversations.conversation import MARKS, Conversation, InvalidRow, UnusableRow
from llamafactory_sp.data.conversations.media_tags import VARIABLES, media_tags, tag_pattern
from llamafactory_sp.data.media.files import check_content, read_header
from llamafactory_sp.data.media.item import MediaItem
from llamafactory_sp.data.media.processor import MediaProcessor, Sizing
from llamafactory_sp.data.samples.sample import IGNORED
from llamafactory_sp.data.templates.table import TEMPLATES
from llamafactory_sp.errors import counted


class MediaMatcher:
    def __init__(self, vision: MediaProcessor, options: VisionOptions, data: DataOptions) -> None:
        self._vision = vision
        self._options = options
        self.tags = tag_pattern()
        self._folder = Path(options.media_dir or data.dataset_dir).expanduser()
        self._decodes = data.skip_invalid_samples  # once it is in a pack, a sample can no longer be skipped
        self._sizing = Sizing(data.template in TEMPLATES, options.crop_to_patches, options.image_do_pan_and_scan)
        frames = vision.processor.tokenizer.convert_tokens_to_ids(vision.frame_tokens)
        self._placeholder_ids = set(vision.placeholder_ids)
        self._markup_ids = self._placeholder_ids.union(frames)

    def read(self, conversation: Conversation, written: Mapping[str, list[object]], origin: str) -> list[MediaItem]:
        """Read the headers of a row's media, and return the items in the order of their tags."""
        kinds = [str(tag.lastgroup) for text in conversation.texts() for tag in self.tags.finditer(text)]
        for kind in MARKS:
            num_tags = kinds.count(kind)
            num_given = len(written.get(kind, ()))
            if num_tags != num_given:
                problem = f"{counted(num_tags, f'{media_tags()[kind]} tag')} but {counted(num_given, kind)}"
                if num_tags > num_given:
                    problem += f"; if it is meant as text, set {VARIABLES[kind]} to another tag"
                raise InvalidRow(problem)
            if num_given and kind not in self._vision.kinds:
                raise InvalidRow(f"the row has a {kind}, which {self._vision.config.model_type} cannot be trained on")
        pending = {kind: iter(values) for kind, values in written.items()}
        media = [read_header(kind, next(pending[kind]), self._folder, self._options, origin) for kind in kinds]
        for item in media:
            check_content(item, thoroughly=self._decodes)
        return [self._vision.measured(item, self._sizing) for item in media]

    def marked(self, conversation: Conversation, media: Sequence[MediaItem]) -> Conversation:
        """Replace each tag with its kind's mark, and attach the markup that the template is going to put there."""
        marked = conversation.with_texts(lambda text: self.tags.sub(lambda tag: MARKS[str(tag.lastgroup)], text))
        return marked._replace(markups=[self._vision.markup(item) for item in media])

    def without_placeholders(self, labels: list[int]) -> list[int]:
        """Remove the labels of placeholders. Features take their place, so there is nothing to predict."""
        return [IGNORED if label in self._placeholder_ids else label for label in labels]

    def count_markup(self, input_ids: ArrayLike) -> int:
        return int(np.isin(input_ids, list(self._markup_ids)).sum())


def check_placeholders(vision: MediaProcessor, input_ids: ArrayLike, media: Sequence[MediaItem]) -> None:
    """Skip a row whose tokens hold another number of placeholders than its media have features."""
    needed = sum(item.grid[0] * vision.tokens_per_slice(item) for item in media)
    if np.isin(input_ids, vision.placeholder_ids).sum() != needed:
        raise UnusableRow("its text holds the model's own image, video or audio token; use a tag")
