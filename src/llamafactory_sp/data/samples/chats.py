"""From the conversations of rows to samples: plain ones, preference pairs, and trees of turns."""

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
        self._format = chat_format
        self._tokenisation = tokenisation
        self._options = options
        self._media = tokenisation.vision and MediaMatcher(tokenisation.vision, vision, options)
        self._quoter = Quoter(tokenisation.encoder, chat_format.syntax.thought_markers)
        self._splits = options.split_turns and not options.mask_history

    def read(self, content: Conversation | Pair, written: WrittenMedia, origin: str, notes: set[str]) -> Chat:
        is_pair = isinstance(content, Pair)
        sides = list(content) if isinstance(content, Pair) else [content]
        if variables := sides[0].template_kwargs:
            _check_switches(variables)
        if self._format.syntax.markup:
            sides = [mended(side, self._format.syntax) for side in sides]
        if self._options.mask_history and not is_pair:
            sides = [sides[0].trained_from(-1)]
        if not all(any(one.is_trained and one.role == "assistant" for one in side.messages) for side in sides):
            raise UnusableRow("its loss flags and weights leave no answer to train")

        # The check refuses surrogates, so it precedes the marks of media. A tag may look like a guarded token, so the
        # protection follows them.
        quoting = [self._quoter.holds_quotes(side) for side in sides]
        media: Sequence[MediaItem] = ()
        if self._media:
            judged = (one for side in sides for one in side.messages if one.is_trained and is_pair)
            if any(self._media.tags.search(one.thought + one.text) for one in judged):
                raise InvalidRow("the chosen or the rejected answer holds a media tag, which only the prompt may")
            media = self._media.read(sides[0], written, origin)
            sides = [self._media.marked(side, media) for side in sides]
        if any(quoting):
            sides = [self._quoter.protected(side) for side in sides]

        excused = set()
        first = sides[0]
        if self._splits:
            untrained = (one for one in first.messages if not one.is_trained)
            excused = set() if any(one.thought or has_thought(one.text) for one in untrained) else {LEFT_OUT}
            sides = splitting.one_for_each_answer(first)
        elif first.thinks and not is_pair and self._options.enable_thinking is not False:
            is_advised = splitting.sees_forgotten_thoughts(first, self._format.forgets_thoughts_at)
            notes |= {splitting.ADVICE} if is_advised else set()
        return Chat(sides, media, notes, self._format.prints_date(first), excused)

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
        return self._trees(dialogues, chat) if self._splits else [self._sample(dialogues, chat)]

    def _sample(self, dialogues: list[Dialogue], chat: Chat) -> Labelled:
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
        """Each path is cut, or dropped, as a sample of its own would be."""
        options = self._options
        longest = max(dialogue.length for dialogue in dialogues)
        if longest > options.cutoff_len and options.overlong_samples == "error":
            return [label_dialogue(dialogues[0], options)._replace(uncut_length=longest)]  # to be reported as overlong
        paths = map(partial(self._path, media=chat.media), chat.conversations, dialogues)
        trees = list(trees_within(filter(None, paths), options.cutoff_len, self._tokenisation.vision))
        if not trees:
            raise UnusableRow(f"none of its answers lies within cutoff_len={options.cutoff_len}")
        if sum(len(sample.tree.last_segments) if sample.tree else 1 for sample in trees) < len(dialogues):
            chat.notes.add("have answers that lie beyond cutoff_len, and are not trained")
        if options.overlong_samples == "truncate":  # the report counts the cut once for the row
            trees = [sample._replace(uncut_length=min(sample.uncut_length, options.cutoff_len)) for sample in trees]
            trees[-1] = trees[-1]._replace(uncut_length=longest)
        return trees

    def _path(self, conversation: Conversation, dialogue: Dialogue, media: Sequence[MediaItem]) -> Labelled | None:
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


def _check_switches(variables: Mapping[str, object]) -> None:
    """A template would take the text "false" for true."""
    for name in ("enable_thinking", "preserve_thinking"):
        if not isinstance(variables.get(name, False), bool):
            raise InvalidRow(f"chat_template_kwargs has {name}: {variables[name]!r}, which must be true or false")
