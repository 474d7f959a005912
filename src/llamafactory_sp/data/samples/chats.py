"""From the conversations of rows to samples: plain ones, preference pairs, and trees of turns."""

import re
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from typing import NamedTuple

from llamafactory_sp.config.options import DataOptions, VisionOptions
from llamafactory_sp.data.conversations import splitting
from llamafactory_sp.data.conversations.conversation import Conversation, InvalidRow, Pair, UnusableRow
from llamafactory_sp.data.conversations.thoughts import LEFT_OUT, has_thought
from llamafactory_sp.data.media.item import MediaItem
from llamafactory_sp.data.reading.media_cells import WrittenMedia
from llamafactory_sp.data.samples.cutting import outline_of
from llamafactory_sp.data.samples.labelling import label_dialogue, label_pair
from llamafactory_sp.data.samples.media_tagging import MediaMatcher, check_placeholders
from llamafactory_sp.data.samples.sample import IGNORED, Labelled
from llamafactory_sp.data.samples.trees import trees_within
from llamafactory_sp.data.samples.turns import mended
from llamafactory_sp.data.templates.interface import ChatFormat, Dialogue
from llamafactory_sp.data.templates.quoting import Quoter
from llamafactory_sp.data.templates.setup import Tokenisation
from llamafactory_sp.data.templates.text_encoder import joined


class Chat(NamedTuple):
    """A row's conversations once they are mended and protected, and ready for the template."""

    conversations: list[Conversation]
    """There are two for a preference pair, and under `split_turns` one for each answer."""
    media: Sequence[MediaItem]
    notes: set[str]
    is_dated: bool
    excused: set[str]
    """Notes that do not hold for the row, though they do for one of its conversations."""


class ChatEncoder:
    def __init__(
        self, chat_format: ChatFormat, tokenisation: Tokenisation, options: DataOptions, vision: VisionOptions
    ) -> None:
        self._format = chat_format
        self._tokenisation = tokenisation
        self._options = options
        self._media = tokenisation.vision and MediaMatcher(tokenisation.vision, vision, options)
        self._quoter = Quoter(tokenisation.encoder, chat_format.syntax.thought_markers)
        self._splits = options.split_turns and not options.mask_history

    def read(self, content: Conversation | Pair, written: WrittenMedia, origin: str, notes: set[str]) -> Chat:
        """Check one row's conversation or pair, and prepare it for the template."""
        is_pair = isinstance(content, Pair)
        sides = list(content) if isinstance(content, Pair) else [content]
        if sides[0].template_kwargs:
            _check_switches(sides[0].template_kwargs)
        if self._format.syntax.markup:
            sides = [mended(side, self._format.syntax) for side in sides]
        if self._options.mask_history and not is_pair:
            sides = [sides[0].trained_from(-1)]
        if not all(map(_has_trained_answer, sides)):
            raise UnusableRow("its loss flags and weights leave no answer to train")

        # The check refuses surrogates, so it precedes the marks of media. A tag may look like a guarded token, so the
        # protection follows them.
        holds_quotes = [self._quoter.holds_quotes(side) for side in sides]
        media: Sequence[MediaItem] = ()
        if self._media:
            if is_pair:
                _refuse_media_in_answers(sides, self._media.tags)
            media = self._media.read(sides[0], written, origin)
            sides = [self._media.marked(side, media) for side in sides]
        if any(holds_quotes):
            sides = [self._quoter.protected(side) for side in sides]

        excused = set()
        first = sides[0]
        if self._splits:
            if not _has_untrained_thought(first):
                excused.add(LEFT_OUT)  # each thought is trained on the path that ends with its answer
            sides = splitting.one_for_each_answer(first)
        elif not is_pair and self._would_gain_from_splitting(first):
            notes.add(splitting.ADVICE)
        return Chat(sides, media, notes, self._format.prints_date(first), excused)

    def _would_gain_from_splitting(self, conversation: Conversation) -> bool:
        if not conversation.thinks or self._options.enable_thinking is False:
            return False
        return splitting.sees_forgotten_thoughts(conversation, self._format.forgets_thoughts_at)

    def encode(self, chats: Sequence[Chat]) -> Iterator[list[Labelled] | UnusableRow]:
        """Yield the samples of each chat, or the reason that it has none. This adds to their notes."""
        sides = [side for chat in chats for side in chat.conversations]
        dialogues = iter(self._format.encode(sides, self._tokenisation.day))
        for chat in chats:
            try:
                yield self._samples([next(dialogues) for _ in chat.conversations], chat)
            except UnusableRow as problem:
                yield problem

    def _samples(self, encoded: list[Dialogue | UnusableRow], chat: Chat) -> list[Labelled]:
        dialogues = []
        for dialogue in encoded:
            if isinstance(dialogue, UnusableRow):
                raise dialogue
            dialogues.append(dialogue)
            if dialogue.notes:
                chat.notes.update({*dialogue.notes} - chat.excused)
        if self._splits:
            return self._trees(dialogues, chat)
        return [self._sample(dialogues, chat)]

    def _sample(self, dialogues: list[Dialogue], chat: Chat) -> Labelled:
        """Cut and label one dialogue, or the two of a preference pair."""
        options = self._options
        first, *rejected = dialogues
        is_overlong = any(dialogue.length > options.cutoff_len for dialogue in dialogues)
        outline = self._outline(chat.conversations[0], first) if is_overlong else None
        if rejected:
            sample = label_pair(first, rejected[0], options.cutoff_len, outline)
        else:
            sample = label_dialogue(first, options, outline)
        if sample.uncut_length > options.cutoff_len and options.overlong_samples != "truncate":
            return sample  # to be reported as overlong
        if is_overlong and sample.labels.count(IGNORED) == len(sample.labels):
            raise UnusableRow(f"none of the answers to be trained lies within cutoff_len={options.cutoff_len}")
        if self._lost_media(sample, dialogues, chat.media):
            raise UnusableRow(
                f"cutting its {sample.uncut_length:,} tokens to cutoff_len={options.cutoff_len} would touch an image "
                "or video; raise cutoff_len, or lower the pixel limits"
            )
        return self._with_media(sample, chat.media, copies=len(dialogues))

    def _outline(self, conversation: Conversation, dialogue: Dialogue) -> Dialogue | None:
        """Return the markup of a dialogue that is going to be cut."""
        if self._options.overlong_samples != "truncate":
            return None
        emptied = outline_of(conversation, self._format.syntax.thought_markers)
        (outline,) = self._format.encode([emptied], self._tokenisation.day)
        if isinstance(outline, UnusableRow) or len(outline.turns) != len(dialogue.turns):
            raise UnusableRow("the template's markup depends on its text, so it cannot be cut; raise cutoff_len")
        return outline

    def _trees(self, dialogues: list[Dialogue], chat: Chat) -> list[Labelled]:
        """Join the paths of a conversation into trees. Each is cut, or dropped, as a sample of its own would be."""
        options = self._options
        longest = max(dialogue.length for dialogue in dialogues)
        if longest > options.cutoff_len and options.overlong_samples == "error":
            return [label_dialogue(dialogues[0], options)._replace(uncut_length=longest)]  # to be reported as overlong
        paths = map(partial(self._path, media=chat.media), chat.conversations, dialogues)
        trees = list(trees_within(filter(None, paths), options.cutoff_len, self._tokenisation.vision))
        if not trees:
            raise UnusableRow(f"none of its answers lies within cutoff_len={options.cutoff_len}")
        num_paths = sum(len(sample.tree.last_segments) if sample.tree else 1 for sample in trees)
        if num_paths < len(dialogues):
            chat.notes.add("have answers that lie beyond cutoff_len, and are not trained")
        if options.overlong_samples == "truncate":  # the report counts the cut once for the row
            trees = [sample._replace(uncut_length=min(sample.uncut_length, options.cutoff_len)) for sample in trees]
            trees[-1] = trees[-1]._replace(uncut_length=longest)
        return trees

    def _path(self, conversation: Conversation, dialogue: Dialogue, media: Sequence[MediaItem]) -> Labelled | None:
        """Cut and label the path of one answer, or return None if it has to be dropped."""
        options = self._options
        outline = None
        if dialogue.length > options.cutoff_len:
            history = sum(len(turn.source) + len(turn.target) for turn in dialogue.turns[:-1])
            if options.overlong_samples == "drop" or history >= options.cutoff_len:
                return None
            outline = self._outline(conversation, dialogue)
        path = label_dialogue(dialogue, options, outline)
        media = media[: len(conversation.markups)]
        if path.labels.count(IGNORED) == len(path.labels) or self._lost_media(path, [dialogue], media):
            return None
        return self._with_media(path, media)

    def _lost_media(self, sample: Labelled, dialogues: list[Dialogue], media: Sequence[MediaItem]) -> bool:
        """Return whether cutting the sample has taken tokens of an image or a video."""
        if not (self._media and media and sample.uncut_length > self._options.cutoff_len):
            return False
        uncut = joined([part for dialogue in dialogues for part in dialogue.sources_and_targets()])
        return self._media.count_markup(sample.input_ids) < self._media.count_markup(uncut)

    def _with_media(self, sample: Labelled, media: Sequence[MediaItem], copies: int = 1) -> Labelled:
        vision = self._tokenisation.vision
        if vision:
            check_placeholders(vision, sample.input_ids, [*media] * copies)
        if not (self._media and media):
            return sample
        return sample._replace(media=media, labels=self._media.without_placeholders(sample.labels))


def _has_trained_answer(conversation: Conversation) -> bool:
    return any(message.is_trained and message.role == "assistant" for message in conversation.messages)


def _has_untrained_thought(conversation: Conversation) -> bool:
    untrained = (message for message in conversation.messages if not message.is_trained)
    return any(message.thought or has_thought(message.text) for message in untrained)


def _refuse_media_in_answers(sides: list[Conversation], tags: re.Pattern[str]) -> None:
    """The two sides of a pair share one list of media, so only their common prompt can hold any."""
    for side in sides:
        for message in side.messages:
            if message.is_trained and tags.search(message.thought + message.text):
                raise InvalidRow("the chosen or the rejected answer holds a media tag, which only the prompt may")


def _check_switches(variables: Mapping[str, object]) -> None:
    """Refuse a switch that is no boolean. A template would take the text "false" for true."""
    for name in ("enable_thinking", "preserve_thinking"):
        if not isinstance(variables.get(name, False), bool):
            raise InvalidRow(f"chat_template_kwargs has {name}: {variables[name]!r}, which must be true or false")
