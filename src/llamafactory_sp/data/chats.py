"""From the conversations of rows to samples: plain ones, preference pairs, and trees of turns."""

from collections.abc import Iterator, Sequence
from functools import partial
from itertools import chain
from typing import NamedTuple

from llamafactory_sp.config.options import DataOptions, VisionOptions
from llamafactory_sp.data import splitting
from llamafactory_sp.data.conversation import Conversation, InvalidRow, Pair, UnusableRow
from llamafactory_sp.data.labelling import label_dialogue, label_pair
from llamafactory_sp.data.media.item import MediaItem
from llamafactory_sp.data.media.tagging import MediaMatcher, check_placeholders
from llamafactory_sp.data.reading.media_cells import WrittenMedia
from llamafactory_sp.data.samples import IGNORED, Labelled
from llamafactory_sp.data.templates.interface import ChatFormat, Dialogue
from llamafactory_sp.data.templates.setup import Tokenisation
from llamafactory_sp.data.templates.text_encoder import joined
from llamafactory_sp.data.templates.thoughts import LEFT_OUT, has_thought
from llamafactory_sp.data.trees import join_paths


class Chat(NamedTuple):
    conversations: list[Conversation]
    """Two for a preference pair, and under `split_turns` one for each answer."""
    media: Sequence[MediaItem]
    notes: set[str]
    is_dated: bool
    excused: set[str]
    """Notes that do not hold for the row, though they do for one of its conversations."""


class ChatEncoder:
    def __init__(
        self, chat_format: ChatFormat, tokenisation: Tokenisation, options: DataOptions, vision: VisionOptions
    ) -> None:
        self._format, self._tokenisation, self._options = chat_format, tokenisation, options
        self._media = tokenisation.vision and MediaMatcher(tokenisation.vision, vision, options)
        self._splits = options.split_turns and not options.mask_history

    def read(self, content: Conversation | Pair, written: WrittenMedia, origin: str, notes: set[str]) -> Chat:
        if isinstance(content, Conversation) and self._options.mask_history:
            content = content.trained_from(-1)
        sides, media = list(content) if isinstance(content, Pair) else [content], list[MediaItem]()
        if not all(any(one.is_trained and one.role == "assistant" for one in side.messages) for side in sides):
            raise UnusableRow("its loss flags and weights leave no answer to train")
        matcher = self._media
        for side in sides:
            untagged = side.with_texts(partial(matcher.tags.sub, " ")) if matcher else side
            self._tokenisation.encoder.check(untagged, notes)
        if matcher:
            own = (one for side in sides for one in side.messages if one.is_trained and len(sides) > 1)
            if any(matcher.tags.search(one.thought + one.text) for one in own):
                raise InvalidRow("the chosen or the rejected answer holds a media tag, which only the prompt may")
            media = matcher.read(sides[0], written, origin)
            sides = [matcher.marked(side, media) for side in sides]
        excused = set()
        if self._splits:
            untrained = (one for one in sides[0].messages if not one.is_trained)
            excused = set() if any(one.thought or has_thought(one.text) for one in untrained) else {LEFT_OUT}
            sides = splitting.one_for_each_answer(sides[0])
        elif isinstance(content, Conversation) and content.thinks and self._options.enable_thinking is not False:
            is_advised = splitting.sees_forgotten_thoughts(content, self._format.forgets_thoughts_at)
            notes |= {splitting.ADVICE} if is_advised else set()
        return Chat(sides, media, notes, self._format.prints_date(sides[0]), excused)

    def encode(self, chats: Sequence[Chat]) -> Iterator[list[Labelled] | UnusableRow]:
        """Yield the samples of each chat, or the reason that it has none. This adds to their notes."""
        sides = [side for chat in chats for side in chat.conversations]
        dialogues = iter(self._format.encode(sides, self._tokenisation.day))
        for chat in chats:
            try:
                yield [self._sample([next(dialogues) for _ in chat.conversations], chat)]
            except UnusableRow as problem:
                yield problem

    def _sample(self, encoded: list[Dialogue | UnusableRow], chat: Chat) -> Labelled:
        dialogues = []
        for dialogue in encoded:
            if isinstance(dialogue, UnusableRow):
                raise dialogue
            dialogues.append(dialogue)
            chat.notes.update({*dialogue.notes} - chat.excused)
        if self._splits:
            return self._tree(dialogues, chat)
        first, *rejected = dialogues
        options = self._options
        sample = label_pair(first, rejected[0], options.cutoff_len) if rejected else label_dialogue(first, options)
        if sample.uncut_length > options.cutoff_len and options.overlong_samples != "truncate":
            return sample  # to be reported as overlong
        if self._lost_media(sample, dialogues, chat.media):
            raise UnusableRow(
                f"cutting its {sample.uncut_length:,} tokens to cutoff_len={options.cutoff_len} would touch an image "
                "or video; raise cutoff_len, or lower the pixel limits"
            )
        return self._with_media(sample, chat.media, copies=len(dialogues))

    def _tree(self, dialogues: list[Dialogue], chat: Chat) -> Labelled:
        """Each path is cut, or dropped, as a sample of its own would be."""
        options, longest = self._options, max(dialogue.length for dialogue in dialogues)
        if longest > options.cutoff_len and options.overlong_samples == "error":
            return label_dialogue(dialogues[0], options)._replace(uncut_length=longest)  # to be reported as overlong
        both = list(zip(chat.conversations, dialogues, strict=True))
        if options.overlong_samples == "drop":
            both = [(side, dialogue) for side, dialogue in both if dialogue.length <= options.cutoff_len]
        paths = (self._path(dialogue, chat.media[: len(side.markups)]) for side, dialogue in both)
        kept = filter(None, paths)
        if (first := next(kept, None)) is None:
            raise UnusableRow(f"none of its answers lies within cutoff_len={options.cutoff_len}")
        sample = join_paths(chain([first], kept), self._tokenisation.vision)
        if (len(sample.tree.last_segments) if sample.tree else 1) < len(dialogues):
            chat.notes.add("have answers that lie beyond cutoff_len, and are not trained")
        if len(sample.input_ids) > options.cutoff_len:
            chat.notes.add("have turns that together exceed cutoff_len, and take that much memory as one tree")
        return sample if options.overlong_samples == "drop" else sample._replace(uncut_length=longest)

    def _path(self, dialogue: Dialogue, media: Sequence[MediaItem]) -> Labelled | None:
        path = label_dialogue(dialogue, self._options)
        if path.labels.count(IGNORED) == len(path.labels) or self._lost_media(path, [dialogue], media):
            return None
        return self._with_media(path, media)

    def _lost_media(self, sample: Labelled, dialogues: list[Dialogue], media: Sequence[MediaItem]) -> bool:
        if not (self._media and media and sample.uncut_length > self._options.cutoff_len):
            return False
        uncut = joined([side for dialogue in dialogues for turn in dialogue.turns for side in turn[:2]])
        return self._media.count_markup(sample.input_ids) < self._media.count_markup(uncut)

    def _with_media(self, sample: Labelled, media: Sequence[MediaItem], copies: int = 1) -> Labelled:
        if vision := self._tokenisation.vision:
            check_placeholders(vision, sample.input_ids, [*media] * copies)
        if not (self._media and media):
            return sample
        return sample._replace(media=media, labels=self._media.without_placeholders(sample.labels))
