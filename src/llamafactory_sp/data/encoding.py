"""From rows to samples, a batch at a time, in one process or several."""

import gc
import multiprocessing
import os
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import Future, ProcessPoolExecutor
from contextlib import contextmanager
from functools import partial
from typing import NamedTuple, cast

import pyarrow as pa

from llamafactory_sp.config.options import DataOptions, VisionOptions
from llamafactory_sp.data.conversation import Conversation, InvalidRow, Pair, UnusableRow
from llamafactory_sp.data.labelling import label_dialogue, label_pair
from llamafactory_sp.data.media.item import MediaItem
from llamafactory_sp.data.media.tagging import MediaMatcher
from llamafactory_sp.data.pretokenised import unpack_token_row
from llamafactory_sp.data.reading.catalog import DatasetEntry
from llamafactory_sp.data.reading.layouts import Columns, TokenRow
from llamafactory_sp.data.reading.row import Row
from llamafactory_sp.data.report import Report, Skip
from llamafactory_sp.data.samples import Labelled, record_batch
from llamafactory_sp.data.templates.interface import Dialogue
from llamafactory_sp.data.templates.setup import Tokenisation
from llamafactory_sp.data.templates.text_encoder import joined
from llamafactory_sp.errors import UserError

_BATCH_CHARACTERS = 4 * 2**20
_SPECIAL_TOKENS_NOTE = (
    "hold special tokens, such as turn delimiters, inside their text; "
    "these act as real ones unless split_special_tokens is set"
)

Outcome = list[Labelled] | UnusableRow | InvalidRow


class EncodedBatch(NamedTuple):
    samples: pa.RecordBatch
    report: Report


class _Chat(NamedTuple):
    conversations: list[Conversation]
    """Two for a preference pair."""
    media: Sequence[MediaItem]
    notes: set[str]


@contextmanager
def _collector_paused() -> Iterator[None]:
    """A batch's many lists die with it. Looking for cycles among them would take a seventh of the time."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


class RowEncoder:
    def __init__(
        self, entry: DatasetEntry, tokenisation: Tokenisation, data: DataOptions, vision: VisionOptions
    ) -> None:
        stage = tokenisation.stage
        if entry.formatting and entry.ranking != stage.takes_pairs:
            holds = (
                "preference pairs (ranking: true)" if entry.ranking else "no preference pairs (it lacks ranking: true)"
            )
            raise UserError(
                f"The dataset {entry.name} holds {holds}, but stage is {stage.name}. "
                f"Set stage: {'dpo' if entry.ranking else 'sft'}, or choose another."
            )
        self._columns = Columns(entry, stage.name, holds_chats=stage.takes_chats)
        self._tokenisation, self._options = tokenisation, data
        self._vocabulary_size, self._keeps_texts_whole = len(tokenisation.tokenizer), stage.joins_texts(data)
        self._media = tokenisation.vision and MediaMatcher(tokenisation.vision, vision, data.dataset_dir)

    @_collector_paused()
    def __call__(self, rows: list[Row]) -> EncodedBatch:
        report = Report(rows=len(rows))
        numbers, samples = [], []
        for row, outcome in zip(rows, self._outcomes(rows, report), strict=True):
            if isinstance(outcome, Exception):
                is_fatal = isinstance(outcome, InvalidRow) and not self._options.skip_invalid_samples
                (report.fatal if is_fatal else report.skipped).append(Skip.of(row, str(outcome)))
                continue
            for sample in outcome:
                if self._accept(sample, row, report):
                    limit = None if self._keeps_texts_whole or sample.rejected_from else self._options.cutoff_len
                    numbers.append(row.number)
                    samples.append(sample._replace(input_ids=sample.input_ids[:limit], labels=sample.labels[:limit]))
        report.samples = len(numbers)
        return EncodedBatch(record_batch(numbers, samples), report)

    def _outcomes(self, rows: list[Row], report: Report) -> list[Outcome]:
        encoder, chat_format = self._tokenisation.encoder, self._tokenisation.chat_format
        outcomes: dict[int, Outcome] = {}
        chats: dict[int, _Chat] = {}
        texts: dict[int, str] = {}
        for place, row in enumerate(rows):
            try:
                content = self._read(row, report)
                if isinstance(content, TokenRow):
                    outcomes[place] = unpack_token_row(content, self._vocabulary_size)
                elif isinstance(content, str):
                    texts[place] = encoder.protect(content).join(self._tokenisation.text_ends)
                else:
                    chats[place] = content
            except (UnusableRow, InvalidRow) as problem:
                outcomes[place] = problem

        encoded = encoder.encode(texts.values())
        for place, text in texts.items():
            ids = cast(list[int], encoded[text])  # a long text's array does as well
            outcomes[place] = [Labelled(ids, ids, len(ids))]
        if chat_format is not None:
            sides = [side for chat in chats.values() for side in chat.conversations]
            dialogues = iter(chat_format.encode(sides, self._tokenisation.day))
            for place, chat in chats.items():
                try:
                    outcomes[place] = [self._label([next(dialogues) for _ in chat.conversations], chat, report)]
                except UnusableRow as problem:
                    outcomes[place] = problem
        return [outcomes[place] for place in range(len(rows))]

    def _read(self, row: Row, report: Report) -> _Chat | TokenRow | str:
        if row.problem:
            raise InvalidRow(row.problem)
        cells = self._columns.cells(row.value)
        content, written = self._tokenisation.stage.read(cells), cells.media
        if written and not (self._media and isinstance(content, Conversation | Pair)):
            holder = "only conversations can hold those" if self._media else "the model takes text only"
            raise InvalidRow(f"the row has {next(iter(written))}s, but {holder}")
        if isinstance(content, TokenRow | str):
            self._note_special_tokens([content] if isinstance(content, str) else [], report)
            report.notes.update(sorted(cells.notes))
            return content
        if isinstance(content, Conversation) and self._options.mask_history:
            content = content.trained_from(-1)
        conversations = list(content) if isinstance(content, Pair) else [content]
        if not all(any(one.is_trained and one.role == "assistant" for one in side.messages) for side in conversations):
            raise UnusableRow("its loss flags and weights leave no answer to train")
        if not (matcher := self._media):
            self._note_special_tokens(conversations, report)
            return _Chat(conversations, (), cells.notes)
        self._note_special_tokens([side.with_texts(partial(matcher.tags.sub, " ")) for side in conversations], report)
        own = (one for side in conversations for one in side.messages if one.is_trained and isinstance(content, Pair))
        if any(matcher.tags.search(one.thought + one.text) for one in own):
            raise InvalidRow("the chosen or the rejected answer holds a media tag, which only the prompt may")
        media = matcher.read(conversations[0], written, Skip.of(row, "").place)
        return _Chat([matcher.marked(side, media) for side in conversations], media, cells.notes)

    def _note_special_tokens(self, contents: Sequence[Conversation | str], report: Report) -> None:
        encoder = self._tokenisation.encoder
        if sum(map(encoder.holds_special_token, contents)) and not encoder.splits_special_tokens:
            report.notes[_SPECIAL_TOKENS_NOTE] += 1

    def _label(self, encoded: list[Dialogue | UnusableRow], chat: _Chat, report: Report) -> Labelled:
        dialogues = []
        for dialogue in encoded:
            if isinstance(dialogue, UnusableRow):
                raise dialogue
            dialogues.append(dialogue)
        report.notes.update(sorted(chat.notes.union(*(dialogue.notes for dialogue in dialogues))))
        cutoff, media = self._options.cutoff_len, chat.media
        first, *rejected = dialogues
        sample = label_pair(first, rejected[0], cutoff) if rejected else label_dialogue(first, self._options)
        if self._media and media and sample.uncut_length > cutoff and self._options.overlong_samples == "truncate":
            uncut = joined([side for dialogue in dialogues for turn in dialogue.turns for side in turn[:2]])
            if self._media.count_markup(sample.input_ids) < self._media.count_markup(uncut):
                raise UnusableRow(
                    f"cutting its {sample.uncut_length:,} tokens to cutoff_len={cutoff} would touch an image or video; "
                    "raise cutoff_len, or lower the pixel limits"
                )
        if self._media and media:
            return sample._replace(media=media, labels=self._media.without_placeholders(sample.labels))
        return sample

    def _accept(self, sample: Labelled, row: Row, report: Report) -> bool:
        cutoff, policy = self._options.cutoff_len, self._options.overlong_samples
        if not len(sample.input_ids):
            report.skipped.append(Skip.of(row, "the row has no tokens"))
            return False
        is_kept = sample.uncut_length <= cutoff or policy == "truncate"
        if (stray := self._tokenisation.first_stray_token) and (last := max(sample.input_ids)) >= stray:
            token = self._tokenisation.tokenizer.convert_ids_to_tokens(last)
            report.skipped.append(Skip.of(row, f"the model has no embedding for {token}; set resize_vocab: true"))
            return False
        copies = 2 if sample.rejected_from else 1  # of the prompt
        if self._media and is_kept and not self._media.fits(sample.input_ids, [*sample.media] * copies):
            report.skipped.append(Skip.of(row, "its text holds the model's own image or video token; use a tag"))
            return False
        if sample.uncut_length <= cutoff or self._keeps_texts_whole:
            return True
        if policy == "truncate":
            report.truncated += 1
            report.tokens_cut += sample.uncut_length - cutoff
            return True
        reason = f"{sample.uncut_length:,} tokens exceed cutoff_len={cutoff} under overlong_samples: {policy}"
        (report.fatal if policy == "error" else report.skipped).append(Skip.of(row, reason))
        return False


def encode_rows(rows: Iterable[Row], encoder: RowEncoder, batch_size: int, workers: int) -> Iterator[EncodedBatch]:
    """In the rows' order. Only a few batches are in memory at a time."""
    batches = _batches(rows, batch_size)
    if workers <= 1:
        yield from map(encoder, batches)
        return
    # Forked workers inherit the encoder, so the tokenizer is never pickled.
    with ProcessPoolExecutor(workers, multiprocessing.get_context("fork"), _adopt, (encoder,)) as pool:
        pending: deque[Future[EncodedBatch]] = deque()
        for batch in batches:
            pending.append(pool.submit(_encode_in_worker, batch))
            if len(pending) > 2 * workers:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()


def _batches(rows: Iterable[Row], batch_size: int) -> Iterator[list[Row]]:
    batch, characters = [], 0
    for row in rows:
        batch.append(row)
        characters += row.size
        if len(batch) == batch_size or characters >= _BATCH_CHARACTERS:
            yield batch
            batch, characters = [], 0
    if batch:
        yield batch


_worker_encoder: RowEncoder


def _adopt(encoder: RowEncoder) -> None:
    global _worker_encoder
    _worker_encoder = encoder
    os.environ["TOKENIZERS_PARALLELISM"] = "false"  # the tokenizer's threads do not survive a fork


def _encode_in_worker(rows: list[Row]) -> EncodedBatch:
    return _worker_encoder(rows)
