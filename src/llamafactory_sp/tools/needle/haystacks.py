"""Long texts with one sentence hidden in them, and a question about it whose answer alone is labelled."""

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

_NEEDLE, _QUESTION = "The secret number is {}.", "What is the secret number?"
_SHORTEST_DEFAULT, _DEFAULT_LENGTHS = 256, 6
_WHO = ("The ferryman", "A neighbour", "The gardener", "An old sailor", "The baker", "A shepherd", "The teacher")
_DID = ("painted", "mended", "carried", "sold", "cleaned", "looked for", "borrowed", "put away", "admired")
_WHAT = ("a wooden chair", "the green boat", "a heavy ladder", "the lantern", "a basket of pears", "the wool coat")
_WHEN = ("before breakfast", "after the rain", "on market day", "in the evening", "during the harvest", "at dawn")
_SENTENCE_END = re.compile(r"[.!?]\s|[。！？\n]")
_SENTENCE_REACH = 400
"""In characters. The needle goes after the last sentence that ends so near to its place."""
_ANSWER_REACH = 64
"""In tokens from the end."""


class Cell(NamedTuple):
    length: int
    depth: float
    """In percent of the text, from its start."""


class Grid(NamedTuple):
    lengths: Sequence[int]
    depths: Sequence[float]
    trials: int

    @property
    def cells(self) -> list[Cell]:
        return [Cell(*pair) for pair in product(self.lengths, self.depths)]


def default_lengths(cutoff_len: int) -> list[int]:
    halves = (cutoff_len >> shift for shift in range(1, _DEFAULT_LENGTHS))
    return [cutoff_len, *(length for length in halves if length >= _SHORTEST_DEFAULT)]


class Haystacks:
    """Each cell's trials, one after the other. They are made when they are asked for, the same on every rank."""

    def __init__(self, grid: Grid, tokenisation: Tokenisation, file: Path | None, seed: int) -> None:
        self._grid, self._tokenisation, self._seed, self._cells = grid, tokenisation, seed, grid.cells
        self.lengths = np.repeat([cell.length for cell in self._cells], grid.trials)
        self._text, self._token_starts = _filler(file, max(grid.lengths), tokenisation, seed)
        if (least := len(self._encoded("", 0, "9" * 7))) >= min(grid.lengths):
            raise UserError(
                f"A length of {min(grid.lengths)} leaves no room for text, as the needle and the question take "
                f"{least} tokens. Raise --lengths, or cutoff_len."
            )
        self._overhead = least

    def origin(self, index: int) -> tuple[str, int]:
        """Each counts as a dataset, so that it is scored on its own."""
        return str(index), 1

    def answer(self, index: int) -> str:
        cell, trial = self._cells[index // self._grid.trials], index % self._grid.trials
        random = np.random.default_rng([self._seed, cell.length, round(100 * cell.depth), trial])
        return str(random.integers(10**6, 10**7))

    def __getitem__(self, index: int) -> Sample:
        (length, depth), answer = self._cells[index // self._grid.trials], self.answer(index)
        count = length - self._overhead
        while True:  # tokens merge at the joins, so the count is only nearly known
            input_ids = self._encoded(self._text[: self._token_starts[max(count, 0)]], depth, answer)
            if len(input_ids) <= length or count <= 0:
                break
            count -= len(input_ids) - length
        labels, start = np.full_like(input_ids, IGNORED), self._span(input_ids, answer).start
        labels[start:] = input_ids[start:]
        return Sample(input_ids, labels)

    def _encoded(self, text: str, depth: float, answer: str) -> np.ndarray:
        """Up to the answer's last token."""
        tokenisation, needle, place = self._tokenisation, _NEEDLE.format(answer), round(len(text) * depth / 100)
        ends = [end.end() for end in _SENTENCE_END.finditer(text, max(place - _SENTENCE_REACH, 0), place)]
        place = ends[-1] if ends else 0 if place < _SENTENCE_REACH else place
        prompt = f"{text[:place]}{needle} {text[place:]}\n\n{_QUESTION}"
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
        return input_ids[: self._span(input_ids, answer).stop]

    def _span(self, input_ids: np.ndarray, answer: str) -> range:
        """The fewest tokens near the end that spell the answer."""
        end, decode = len(input_ids), self._tokenisation.tokenizer.decode
        for start in range(end - 1, max(end - _ANSWER_REACH, 0), -1):
            if answer in decode(input_ids[start:]):
                return range(start, next(i for i in range(start + 1, end + 1) if answer in decode(input_ids[start:i])))
        raise UserError(
            "The tokenizer does not give the needle's number back as it was written, so it cannot be scored."
        )


def _filler(file: Path | None, tokens: int, tokenisation: Tokenisation, seed: int) -> tuple[str, np.ndarray]:
    """A text of more than so many tokens, and where each of them starts."""
    pieces, text = _passages(file) if file else _sentences(seed), ""
    while True:
        wanted = max(2 * len(text), 5 * tokens)
        parts, size = [text], len(text)
        while size < wanted:
            parts.append(next(pieces))
            size += len(parts[-1])
        text = "".join(parts)
        offsets = tokenisation.tokenizer.backend_tokenizer.encode(text, add_special_tokens=False).offsets
        if len(offsets) > tokens:
            return text, np.array([start for start, _ in islice(offsets, tokens + 1)])


def _sentences(seed: int) -> Iterator[str]:
    random = np.random.default_rng(seed)
    while True:
        choices = (random.choice(words, 64) for words in (_WHO, _DID, _WHAT, _WHEN))
        yield "".join(f"{' '.join(words)}. " for words in zip(*choices, strict=True))


def _passages(path: Path) -> Iterator[str]:
    """Over and over."""
    while True:
        has_text = False
        with open_text(path) as file:
            while passage := file.read(2**16):
                if not is_unicode(passage):
                    raise UserError(f"{path}: {NOT_UNICODE}.")
                has_text |= not passage.isspace()
                yield passage
        if not has_text:
            raise UserError(f"--haystack {path} is empty. Give a file of plain text.")
        yield "\n\n"
