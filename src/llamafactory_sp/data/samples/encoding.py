"""From rows to samples, a batch at a time, in one process or several."""

import gc
import multiprocessing
import os
from collections import deque
from collections.abc import Iterable, Iterator
from concurrent.futures import BrokenExecutor, Future
from contextlib import contextmanager
from itertools import chain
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
from llamafactory_sp.distributed.cores import usable_cpus
from llamafactory_sp.distributed.workers import WorkerPool
from llamafactory_sp.errors import UserError

_BATCH_CHARACTERS = 4 * 2**20
_CHARACTERS_WORTH_WORKERS = 8 * 2**20
_MAX_AUTOMATIC_WORKERS = 16  # one process reads the rows, and cannot feed many more

Outcome = list[Labelled] | UnusableRow | InvalidRow


class EncodedBatch(NamedTuple):
    samples: pa.RecordBatch
    report: Report
    tokens_cut: dict[int, int]
    """How many tokens each row that was cut has lost, by its number."""


@contextmanager
def _collector_paused() -> Iterator[None]:
    """Pause the garbage collector.

    A batch's many lists die with it, and looking for cycles among them would take a seventh of the time.
    """
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


class RowEncoder:
    """Turns a batch of one dataset's rows into samples, with a report of what was cut or skipped."""

    def __init__(
        self,
        entry: DatasetEntry,
        tokenisation: Tokenisation,
        data: DataOptions,
        vision: VisionOptions,
        *,
        heeds_verdicts: bool = True,
    ) -> None:
        """Unless it `heeds_verdicts`, rows have no weights, and those that are not to be learned are encoded too."""
        stage = tokenisation.stage
        if entry.formatting and entry.ranking != stage.takes_pairs:
            raise _wrong_stage(entry, stage.name)
        self._reader = RowReader(entry, data, stage.name, holds_chats=stage.takes_chats)
        self._tokenisation = tokenisation
        self._options = data
        self._heeds_verdicts = heeds_verdicts
        self._vocabulary_size = len(tokenisation.tokenizer)
        self._keeps_texts_whole = stage.joins_texts(data)
        chat_format = tokenisation.chat_format
        self._chats = chat_format and ChatEncoder(chat_format, tokenisation, data, vision)

    @_collector_paused()
    def __call__(self, rows: list[Row]) -> EncodedBatch:
        report = Report(rows=len(rows))
        numbers = []
        samples = []
        tokens_cut = {}
        for row, outcome in zip(rows, self._outcomes(rows, report), strict=True):
            if isinstance(outcome, Exception):
                is_fatal = isinstance(outcome, InvalidRow) and not self._options.skip_invalid_samples
                report.add_problem(row, str(outcome), is_fatal=is_fatal)
                continue
            cut_before = report.tokens_cut
            for sample in outcome:
                if self._accept(sample, row, report):
                    stays_whole = self._keeps_texts_whole or sample.rejected_from or sample.tree
                    limit = None if stays_whole else self._options.cutoff_len
                    numbers.append(row.number)
                    samples.append(sample._replace(input_ids=sample.input_ids[:limit], labels=sample.labels[:limit]))
            if report.tokens_cut > cut_before:
                tokens_cut[row.number] = report.tokens_cut - cut_before
        report.samples = len(numbers)
        return EncodedBatch(record_batch(numbers, samples), report, tokens_cut)

    def _outcomes(self, rows: list[Row], report: Report) -> list[Outcome]:
        """Return each row's samples, or its problem. All rows are read first, so that one call tokenises them."""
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
                weights[place] = cells[place].weight() if self._heeds_verdicts else 1.0
                content = self._read(row, cells[place])
                if isinstance(content, TokenRow):
                    outcomes[place] = self._without_media(unpack_token_row(content, self._vocabulary_size))
                elif isinstance(content, str):
                    opening, closing = self._tokenisation.text_ends
                    texts[place] = opening + encoder.protect(content) + closing
                else:
                    chats[place] = content
            except (UnusableRow, InvalidRow) as problem:
                outcomes[place] = problem

        encoded = encoder.encode(texts.values())
        for place, text in texts.items():
            ids = cast(list[int], encoded[text])  # a long text's array does as well
            outcomes[place] = self._without_media([Labelled(ids, ids, len(ids))])
        if self._chats:
            outcomes.update(zip(chats, self._chats.encode(list(chats.values())), strict=True))
        report.dated = sum(chat.is_dated for chat in chats.values())
        for place, weight in weights.items():
            samples = outcomes[place]
            if isinstance(samples, list):
                outcomes[place] = _weighted(samples, weight, cells[place], report)
                report.notes.update(sorted(cells[place].notes))
        return [outcomes[place] for place in range(len(rows))]

    def _read(self, row: Row, cells: Cells) -> Chat | TokenRow | str:
        vision = self._tokenisation.vision
        content = self._tokenisation.stage.read(cells)
        written = cells.media
        if written and not (vision and isinstance(content, Conversation | Pair)):
            holder = "only conversations can hold those" if vision else self._tokenisation.media_refusal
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
        """Return the samples, or a problem if they hold placeholders, for which they have no media."""
        vision = self._tokenisation.vision
        if vision:
            input_ids = np.concatenate([[], *(sample.input_ids for sample in samples)])
            try:
                check_placeholders(vision, input_ids, ())
            except UnusableRow as problem:
                return problem
        return samples

    def _accept(self, sample: Labelled, row: Row, report: Report) -> bool:
        """Return whether the sample is kept, and note in the report what happens to it."""
        cutoff = self._options.cutoff_len
        policy = self._options.overlong_samples
        if not len(sample.input_ids):
            report.add_problem(row, "the row has no tokens")
            return False
        first_stray_token = self._tokenisation.first_stray_token
        if first_stray_token and max(sample.input_ids) >= first_stray_token:
            token = self._tokenisation.tokenizer.convert_ids_to_tokens(max(sample.input_ids))
            report.add_problem(row, f"the model has no embedding for {token}; set resize_vocab: true")
            return False
        if sample.uncut_length <= cutoff or self._keeps_texts_whole:
            return True
        if policy == "truncate":
            report.truncated += 1
            report.tokens_cut += sample.uncut_length - cutoff
            return True
        reason = f"{sample.uncut_length:,} tokens exceed cutoff_len={cutoff} under overlong_samples: {policy}"
        report.add_problem(row, reason, is_fatal=policy == "error")
        return False


def _wrong_stage(entry: DatasetEntry, stage: str) -> UserError:
    if entry.ranking:
        holds = "preference pairs (ranking: true)"
        fitting_stage = "dpo"
    else:
        holds = "no preference pairs (it lacks ranking: true)"
        fitting_stage = "sft"
    return UserError(
        f"The dataset {entry.name} holds {holds}, but stage is {stage}. Set stage: {fitting_stage}, or choose another."
    )


def _weighted(samples: list[Labelled], weight: float | None, cells: Cells, report: Report) -> list[Labelled]:
    """Give a row's samples its weight. Without one, count its scores, which may have been meant as weights."""
    if weight is None:
        for column, is_positive in cells.score_signs().items():
            counts = report.positive_scores if is_positive else report.other_scores
            counts[column] += 1
    if weight is None or weight == 1:
        return samples
    report.weighted += 1
    if weight == 0:
        cells.notes.add("have a weight of 0, so they take time and teach nothing; `train: false` leaves a row out")
    return [sample._replace(weight=weight) for sample in samples]


def encode_rows(
    rows: Iterable[Row], encoder: RowEncoder, batch_size: int, workers: int | None
) -> Iterator[EncodedBatch]:
    """Yield the encoded batches in the rows' order. Only a few are in memory at a time.

    If `workers` is None, large data gets a process for each CPU. The tokenizer's own threads would leave the rest of
    the work, which is in Python, to one of them.
    """
    batches = _batches(rows, batch_size)
    if workers is None:
        is_large, batches = _look_ahead(batches)
        workers = _automatic_workers() if is_large else 1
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


def _look_ahead(batches: Iterator[list[Row]]) -> tuple[bool, Iterator[list[Row]]]:
    """Return whether the batches hold enough text to repay starting workers, and all of the batches again."""
    seen = []
    characters = 0
    for batch in batches:
        seen.append(batch)
        characters += sum(row.size for row in batch)
        if characters >= _CHARACTERS_WORTH_WORKERS:
            return True, chain(seen, batches)
    return False, iter(seen)


def _automatic_workers() -> int:
    if multiprocessing.current_process().daemon:  # which may have no children
        return 1
    return min(usable_cpus(), _MAX_AUTOMATIC_WORKERS)


def _encode_in_pool(batches: Iterable[list[Row]], encoder: RowEncoder, workers: int) -> Iterator[EncodedBatch]:
    with WorkerPool(workers, _start_worker, (encoder,)) as pool:
        pending: deque[Future[EncodedBatch]] = deque()
        for batch in batches:
            pending.append(pool.submit(_encode_in_worker, batch))
            if len(pending) > 2 * workers:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()


def _batches(rows: Iterable[Row], batch_size: int) -> Iterator[list[Row]]:
    batch = []
    characters = 0
    for row in rows:
        batch.append(row)
        characters += row.size
        if len(batch) == batch_size or characters >= _BATCH_CHARACTERS:
            yield batch
            batch = []
            characters = 0
    if batch:
        yield batch


_worker_encoder: RowEncoder


def _start_worker(encoder: RowEncoder) -> None:
    global _worker_encoder
    _worker_encoder = encoder
    os.environ["TOKENIZERS_PARALLELISM"] = "false"  # the tokenizer's threads do not survive a fork


def _encode_in_worker(rows: list[Row]) -> EncodedBatch:
    return _worker_encoder(rows)
