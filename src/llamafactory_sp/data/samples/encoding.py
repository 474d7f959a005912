"""From rows to samples, a batch at a time, in one process or several."""

import gc
import os
from collections import deque
from collections.abc import Iterable, Iterator
from concurrent.futures import BrokenExecutor, Future
from contextlib import contextmanager
from typing import NamedTuple, cast

import numpy as np
import pyarrow as pa

from llamafactory_sp.config.options import DataOptions, VisionOptions
from llamafactory_sp.data.conversations.conversation import Conversation, InvalidRow, Pair, UnusableRow
from llamafactory_sp.data.reading.catalog import DatasetEntry
from llamafactory_sp.data.reading.layouts import Cells, RowReader, TokenRow
from llamafactory_sp.data.reading.report import Report, Skip
from llamafactory_sp.data.reading.row import Row
from llamafactory_sp.data.samples.chats import Chat, ChatEncoder
from llamafactory_sp.data.samples.media_tagging import check_placeholders
from llamafactory_sp.data.samples.pretokenised import unpack_token_row
from llamafactory_sp.data.samples.sample import Labelled, record_batch
from llamafactory_sp.data.templates.setup import Tokenisation
from llamafactory_sp.data.templates.text_encoder import check_unicode
from llamafactory_sp.distributed.workers import WorkerPool
from llamafactory_sp.errors import UserError

_BATCH_CHARACTERS = 4 * 2**20

Outcome = list[Labelled] | UnusableRow | InvalidRow


class EncodedBatch(NamedTuple):
    samples: pa.RecordBatch
    report: Report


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
        self._reader = RowReader(entry, data, stage.name, holds_chats=stage.takes_chats)
        self._tokenisation, self._options = tokenisation, data
        self._vocabulary_size, self._keeps_texts_whole = len(tokenisation.tokenizer), stage.joins_texts(data)
        chat_format = tokenisation.chat_format
        self._chats = chat_format and ChatEncoder(chat_format, tokenisation, data, vision)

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
                    stays_whole = self._keeps_texts_whole or sample.rejected_from or sample.tree
                    limit = None if stays_whole else self._options.cutoff_len
                    numbers.append(row.number)
                    samples.append(sample._replace(input_ids=sample.input_ids[:limit], labels=sample.labels[:limit]))
        report.samples = len(numbers)
        return EncodedBatch(record_batch(numbers, samples), report)

    def _outcomes(self, rows: list[Row], report: Report) -> list[Outcome]:
        encoder = self._tokenisation.encoder
        outcomes: dict[int, Outcome] = {}
        chats: dict[int, Chat] = {}
        texts: dict[int, str] = {}
        cells: dict[int, Cells] = {}
        weights: dict[int, float | None] = {}
        for place, row in enumerate(rows):
            try:
                if row.problem:
                    raise InvalidRow(row.problem)
                cells[place] = self._reader.cells(row.value)
                weights[place] = cells[place].weight()
                content = self._read(row, cells[place])
                if isinstance(content, TokenRow):
                    outcomes[place] = self._without_media(unpack_token_row(content, self._vocabulary_size))
                elif isinstance(content, str):
                    texts[place] = encoder.protect(content).join(self._tokenisation.text_ends)
                else:
                    chats[place] = content
            except (UnusableRow, InvalidRow) as problem:
                outcomes[place] = problem

        encoded = encoder.encode(texts.values())
        for place, text in texts.items():
            ids = cast(list[int], encoded[text])  # a long text's array does as well
            outcomes[place] = self._without_media([Labelled(ids, ids, len(ids))])
        for place, outcome in zip(chats, self._chats.encode([*chats.values()]) if self._chats else (), strict=True):
            outcomes[place] = outcome
        report.dated = sum(chat.is_dated for chat in chats.values())
        for place, weight in weights.items():
            if isinstance(samples := outcomes[place], list):
                outcomes[place] = _weighted(samples, weight, cells[place], report)
                report.notes.update(sorted(cells[place].notes))
        return [outcomes[place] for place in range(len(rows))]

    def _read(self, row: Row, cells: Cells) -> Chat | TokenRow | str:
        vision = self._tokenisation.vision
        content, written = self._tokenisation.stage.read(cells), cells.media
        if written and not (vision and isinstance(content, Conversation | Pair)):
            holder = "only conversations can hold those" if vision else "the model takes text only"
            raise InvalidRow(
                f"the row has {next(iter(written))}s, but {holder}; ignored_columns can leave a column out"
            )
        if isinstance(content, str):
            check_unicode(content)
        if isinstance(content, TokenRow | str):
            return content
        assert self._chats
        return self._chats.read(content, written, Skip.of(row, "").place, cells.notes)

    def _without_media(self, samples: list[Labelled]) -> Outcome:
        try:
            if vision := self._tokenisation.vision:
                check_placeholders(vision, np.concatenate([[], *(one.input_ids for one in samples)]), ())
        except UnusableRow as problem:
            return problem
        return samples

    def _accept(self, sample: Labelled, row: Row, report: Report) -> bool:
        cutoff, policy = self._options.cutoff_len, self._options.overlong_samples
        if not len(sample.input_ids):
            report.skipped.append(Skip.of(row, "the row has no tokens"))
            return False
        if (stray := self._tokenisation.first_stray_token) and (last := max(sample.input_ids)) >= stray:
            token = self._tokenisation.tokenizer.convert_ids_to_tokens(last)
            report.skipped.append(Skip.of(row, f"the model has no embedding for {token}; set resize_vocab: true"))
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


def _weighted(samples: list[Labelled], weight: float | None, cells: Cells, report: Report) -> list[Labelled]:
    """Give a row's samples its weight. Without one, count its scores, which may have been meant as weights."""
    if weight is None:
        for column, is_positive in cells.score_signs().items():
            (report.positive_scores if is_positive else report.other_scores)[column] += 1
    if weight is None or weight == 1:
        return samples
    report.weighted += 1
    return [sample._replace(weight=weight) for sample in samples]


def encode_rows(rows: Iterable[Row], encoder: RowEncoder, batch_size: int, workers: int) -> Iterator[EncodedBatch]:
    """In the rows' order. Only a few batches are in memory at a time."""
    batches = _batches(rows, batch_size)
    if workers <= 1:
        yield from map(encoder, batches)
        return
    try:
        yield from _encode_in_pool(batches, encoder, workers)
    except BrokenExecutor:
        raise UserError(
            f"One of the {workers} tokenising processes has died, which usually means that the machine ran out of "
            "memory. Lower preprocessing_num_workers."
        ) from None


def _encode_in_pool(batches: Iterable[list[Row]], encoder: RowEncoder, workers: int) -> Iterator[EncodedBatch]:
    with WorkerPool(workers, _adopt, (encoder,)) as pool:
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
