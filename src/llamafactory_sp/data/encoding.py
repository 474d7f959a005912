"""From rows to samples, a batch at a time, in one process or several."""

import multiprocessing
import os
from collections import deque
from collections.abc import Iterable, Iterator
from concurrent.futures import Future, ProcessPoolExecutor
from typing import NamedTuple

import pyarrow as pa

from llamafactory_sp.config.options import Options
from llamafactory_sp.data.conversation import Conversation, InvalidRow, UnusableRow
from llamafactory_sp.data.labelling import Labelled, label_dialogue
from llamafactory_sp.data.pretokenised import unpack_token_row
from llamafactory_sp.data.reading.catalog import DatasetEntry
from llamafactory_sp.data.reading.layouts import RowReader, TokenRow
from llamafactory_sp.data.reading.row import Row
from llamafactory_sp.data.report import Report, Skip
from llamafactory_sp.data.samples import record_batch
from llamafactory_sp.data.templates.setup import Tokenisation

_BATCH_CHARACTERS = 4 * 2**20
_SPECIAL_TOKENS_NOTE = (
    "hold special tokens, such as turn delimiters, inside their text; "
    "these act as real ones unless split_special_tokens is set"
)

Outcome = list[Labelled] | UnusableRow | InvalidRow


class EncodedBatch(NamedTuple):
    samples: pa.RecordBatch
    report: Report


class RowEncoder:
    def __init__(self, entry: DatasetEntry, tokenisation: Tokenisation, options: Options) -> None:
        self._reader = RowReader(entry, options.run.stage)
        self._tokenisation, self._options = tokenisation, options.data
        self._vocabulary_size = len(tokenisation.tokenizer)
        self._text_end = "<|end_of_text|>" if options.data.template == "llama3" else tokenisation.tokenizer.eos_token
        # Packed pre-training texts stay whole here. They are cut into blocks after mixing.
        self._keeps_texts_whole = options.run.stage == "pt" and options.packs

    def __call__(self, rows: list[Row]) -> EncodedBatch:
        report = Report(rows=len(rows))
        numbers, input_ids, labels = [], [], []
        for row, outcome in zip(rows, self._outcomes(rows, report), strict=True):
            if isinstance(outcome, Exception):
                is_fatal = isinstance(outcome, InvalidRow) and not self._options.skip_invalid_samples
                (report.fatal if is_fatal else report.skipped).append(Skip.of(row, str(outcome)))
                continue
            for sample in outcome:
                if self._accept(sample, row, report):
                    limit = None if self._keeps_texts_whole else self._options.cutoff_len
                    numbers.append(row.number)
                    input_ids.append(sample.input_ids[:limit])
                    labels.append(sample.labels[:limit])
        report.samples = len(numbers)
        return EncodedBatch(record_batch(numbers, input_ids, labels), report)

    def _outcomes(self, rows: list[Row], report: Report) -> list[Outcome]:
        _, encoder, chat_format = self._tokenisation
        outcomes: dict[int, Outcome] = {}
        conversations: dict[int, Conversation] = {}
        texts: dict[int, str] = {}
        for place, row in enumerate(rows):
            try:
                if row.record.problem:
                    raise InvalidRow(row.record.problem)
                content = self._reader.read(row.record.value, report.notes)
                if isinstance(content, TokenRow):
                    outcomes[place] = unpack_token_row(content, self._vocabulary_size)
                    continue
                if encoder.holds_special_token(content) and not encoder.splits_special_tokens:
                    report.notes[_SPECIAL_TOKENS_NOTE] += 1
                if isinstance(content, str):
                    texts[place] = encoder.protect(content) + self._text_end
                else:
                    conversations[place] = content
            except (UnusableRow, InvalidRow) as problem:
                outcomes[place] = problem

        encoded = encoder.encode(texts.values())
        for place, text in texts.items():
            ids = encoded[text]
            outcomes[place] = [Labelled(ids, ids, len(ids))]
        if chat_format is not None:
            for place, dialogue in zip(conversations, chat_format.encode(list(conversations.values())), strict=True):
                if isinstance(dialogue, UnusableRow):
                    outcomes[place] = dialogue
                else:
                    outcomes[place] = [label_dialogue(dialogue, self._options)]
        return [outcomes[place] for place in range(len(rows))]

    def _accept(self, sample: Labelled, row: Row, report: Report) -> bool:
        cutoff, policy = self._options.cutoff_len, self._options.overlong_samples
        if not sample.input_ids:
            report.skipped.append(Skip.of(row, "the row has no tokens"))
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
        characters += row.record.size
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
