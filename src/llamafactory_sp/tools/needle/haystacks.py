"""Build long texts that hide one sentence and end with a question about it. Only the answer is labelled."""

import re
from collections.abc import Iterator, Sequence
from itertools import islice, product
from pathlib import Path
from typing import NamedTuple

import numpy as np

from llamafactory_sp.config.text import NOT_UNICODE, is_unicode, open_text
from llamafactory_sp.data.conversations.conversation import Conversation, Message, UnusableRow
from llamafactory_sp.data.samples.sample import IGNORED, Sample
from llamafactory_sp.data.templates.setup import Tokenisation
from llamafactory_sp.data.templates.text_encoder import joined
from llamafactory_sp.errors import UserError

_NEEDLE = "The secret number is {}."
_QUESTION = "What is the secret number?"
_SHORTEST_DEFAULT_LENGTH = 256
_MAX_DEFAULT_LENGTHS = 6
_WHO = ("The ferryman", "A neighbour", "The gardener", "An old sailor", "The baker", "A shepherd", "The teacher")
_DID = ("painted", "mended", "carried", "sold", "cleaned", "looked for", "borrowed", "put away", "admired")
_WHAT = ("a wooden chair", "the green boat", "a heavy ladder", "the lantern", "a basket of pears", "the wool coat")
_WHEN = ("before breakfast", "after the rain", "on market day", "in the evening", "during the harvest", "at dawn")
_SENTENCE_END = re.compile(r"[.!?]\s|[。！？\n]")
_SENTENCE_REACH = 400
"""The needle moves back by at most this many characters, so that it follows the end of a sentence."""
_ANSWER_REACH = 64
"""The answer is looked for in this many tokens at the end."""


class Cell(NamedTuple):
    length: int
    depth: float
    """How far into the text the needle lies, in percent."""


class Grid(NamedTuple):
    """The lengths and depths to test, and the number of trials for each pair of them."""

    lengths: Sequence[int]
    depths: Sequence[float]
    trials: int

    @property
    def cells(self) -> list[Cell]:
        return [Cell(length, depth) for length, depth in product(self.lengths, self.depths)]


def default_lengths(cutoff_len: int) -> list[int]:
    """Return `cutoff_len`, its half, its quarter and so on."""
    fractions = [cutoff_len // 2**halvings for halvings in range(1, _MAX_DEFAULT_LENGTHS)]
    return [cutoff_len] + [length for length in fractions if length >= _SHORTEST_DEFAULT_LENGTH]


class Haystacks:
    """The trials of each cell in turn, as samples. A sample is built on demand, and is the same on every rank."""

    def __init__(self, grid: Grid, tokenisation: Tokenisation, file: Path | None, seed: int) -> None:
        self._cells = grid.cells
        self._trials = grid.trials
        self._tokenisation = tokenisation
        self._seed = seed
        self.lengths = np.repeat([cell.length for cell in self._cells], grid.trials)
        self._text, self._token_starts = _filler(file, max(grid.lengths), tokenisation, seed)
        self._overhead = len(self._encode(text="", depth=0, answer="9999999"))
        if self._overhead >= min(grid.lengths):
            raise UserError(
                f"A length of {min(grid.lengths)} leaves no room for text, as the needle and the question take "
                f"{self._overhead} tokens. Raise --lengths, or cutoff_len."
            )

    def origin(self, index: int) -> tuple[str, int]:
        return "haystacks", index + 1

    def answer(self, index: int) -> str:
        """Return the sample's secret number, which has seven digits."""
        cell = self._cells[index // self._trials]
        trial = index % self._trials
        random = np.random.default_rng([self._seed, cell.length, round(100 * cell.depth), trial])
        return str(random.integers(10**6, 10**7))

    def __getitem__(self, index: int) -> Sample:
        cell = self._cells[index // self._trials]
        answer = self.answer(index)
        filler_tokens = cell.length - self._overhead
        while True:  # tokens merge where texts are joined, so the first count may be slightly off
            text = self._text[: self._token_starts[max(filler_tokens, 0)]]
            input_ids = self._encode(text, cell.depth, answer)
            excess = len(input_ids) - cell.length
            if excess <= 0 or filler_tokens <= 0:
                break
            filler_tokens -= excess
        answer_start = self._answer_span(input_ids, answer).start
        labels = np.full_like(input_ids, IGNORED)
        labels[answer_start:] = input_ids[answer_start:]
        return Sample(input_ids, labels)

    def _encode(self, text: str, depth: float, answer: str) -> np.ndarray:
        """Return the tokens of the text with its needle, the question and the reply, up to the end of the answer."""
        tokenisation = self._tokenisation
        needle = _NEEDLE.format(answer)
        position = _needle_position(text, depth)
        prompt = f"{text[:position]}{needle} {text[position:]}\n\n{_QUESTION}"
        if tokenisation.chat_format:
            conversation = Conversation(
                [Message("user", tokenisation.encoder.protect(prompt)), Message("assistant", needle)]
            )
            (dialogue,) = tokenisation.chat_format.encode([conversation], tokenisation.day)
            if isinstance(dialogue, UnusableRow):
                raise UserError(f"The template cannot encode the haystack: {dialogue}.")
            ids = joined([side for turn in dialogue.turns for side in (turn.source, turn.target)])
        else:
            plain = tokenisation.text_ends[0] + tokenisation.encoder.protect(f"{prompt}\n{needle}")
            ids = tokenisation.encoder.encode([plain])[plain]
        input_ids = np.array(ids, np.int64)
        return input_ids[: self._answer_span(input_ids, answer).stop]

    def _answer_span(self, input_ids: np.ndarray, answer: str) -> range:
        """Find the shortest run of tokens near the end that spells the answer."""
        decode = self._tokenisation.tokenizer.decode
        length = len(input_ids)
        for start in range(length - 1, max(length - _ANSWER_REACH, 0), -1):
            if answer not in decode(input_ids[start:]):
                continue
            for stop in range(start + 1, length + 1):
                if answer in decode(input_ids[start:stop]):
                    return range(start, stop)
        raise UserError(
            "The tokenizer does not give the needle's number back as it was written, so it cannot be scored."
        )


def _needle_position(text: str, depth: float) -> int:
    """Return the index of the character before which the needle goes."""
    position = round(len(text) * depth / 100)
    sentence_ends = list(_SENTENCE_END.finditer(text, max(position - _SENTENCE_REACH, 0), position))
    if sentence_ends:
        return sentence_ends[-1].end()
    if position < _SENTENCE_REACH:
        return 0
    return position


def _filler(file: Path | None, num_tokens: int, tokenisation: Tokenisation, seed: int) -> tuple[str, np.ndarray]:
    """Return a text of more than `num_tokens` tokens, and the index of the character at which each token starts."""
    pieces = _passages(file) if file else _sentences(seed)
    text = ""
    while True:
        wanted_size = max(2 * len(text), 5 * num_tokens)
        parts = [text]
        size = len(text)
        while size < wanted_size:
            parts.append(next(pieces))
            size += len(parts[-1])
        text = "".join(parts)
        offsets = tokenisation.tokenizer.backend_tokenizer.encode(text, add_special_tokens=False).offsets
        if len(offsets) > num_tokens:
            return text, np.array([start for start, _ in islice(offsets, num_tokens + 1)])


def _sentences(seed: int) -> Iterator[str]:
    """Yield random sentences without end, 64 at a time."""
    random = np.random.default_rng(seed)
    while True:
        columns = [random.choice(phrases, 64) for phrases in (_WHO, _DID, _WHAT, _WHEN)]
        yield "".join(f"{who} {did} {what} {when}. " for who, did, what, when in zip(*columns, strict=True))


def _passages(path: Path) -> Iterator[str]:
    """Yield the file's text in pieces, and start again whenever it ends."""
    while True:
        has_text = False
        with open_text(path) as file:
            while passage := file.read(2**16):
                if not is_unicode(passage):
                    raise UserError(f"{path}: {NOT_UNICODE}.")
                if not passage.isspace():
                    has_text = True
                yield passage
        if not has_text:
            raise UserError(f"--haystack {path} is empty. Give a file of plain text.")
        yield "\n\n"
