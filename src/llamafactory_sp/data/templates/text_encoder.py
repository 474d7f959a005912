"""Tokenising pieces of text in batches, and keeping the tokens that users' text quotes from acting as markup."""

import re
from bisect import bisect_right
from collections.abc import Collection, Iterable, Sequence
from functools import cached_property
from itertools import accumulate, pairwise
from typing import Any, NamedTuple

import numpy as np
from tokenizers import Tokenizer
from transformers import PreTrainedTokenizerFast

from llamafactory_sp.config.text import is_unicode
from llamafactory_sp.data.conversations.conversation import UnusableRow
from llamafactory_sp.data.templates.spelling import DISARM, HOLE, Speller

# The tokenizer needs about 170 bytes a character, so a longer text goes through it a window at a time.
LONG_TEXT = 2**20
WINDOW = 2**18
MARGIN = 2**10

ESCAPED_DISARM = "\\udbff"
"""What becomes of DISARM where a template prints a list or a mapping as Python does."""

Ids = list[int] | np.ndarray
"""An array for a long text, whose list would take ten times the memory."""


class Stretch(NamedTuple):
    """Part of a longer text. It is tokenised as it would be there, as when the model chats."""

    after: str
    """The added token before it, unless it starts the text."""
    sides: tuple[str, ...]


def joined(parts: Sequence[Ids]) -> Ids:
    if len(parts) == 1:
        return parts[0]
    lists = [part for part in parts if isinstance(part, list)]
    if len(lists) == len(parts):
        return [token for part in lists for token in part]
    return np.concatenate([np.asarray(part, np.int32) for part in parts])


def listed(ids: Ids) -> list[int]:
    return ids if isinstance(ids, list) else ids.tolist()


def token_pattern(tokens: Iterable[str]) -> re.Pattern[str]:
    """Return a pattern that matches any of the tokens, the longest first, in one group."""
    longest_first = sorted(tokens, key=len, reverse=True)
    choices = "|".join(map(re.escape, longest_first)) or "(?!)"  # without tokens, it never matches
    return re.compile(f"({choices})")


def check_unicode(text: str) -> None:
    """Refuse text that no tokenizer can take."""
    if not is_unicode(text):
        raise UnusableRow("the text holds half of a surrogate pair, as left by cutting through an emoji")


class TextEncoder:
    def __init__(self, tokenizer: PreTrainedTokenizerFast, split_special_tokens: bool) -> None:
        self._backend = tokenizer.backend_tokenizer
        self._backend.no_truncation()
        self._backend.no_padding()
        self._backend.encode_special_tokens = False
        self._unknown_id = tokenizer.unk_token_id
        self.splits_special_tokens = split_special_tokens
        added = self._backend.get_added_tokens_decoder().values()
        special = [token.content for token in added if token.special]
        self.special = token_pattern(special)
        self.added = token_pattern(token.content for token in added if token.content.strip())
        self.guarded: set[str] = set()
        """The tokens that are plain text wherever `protect` finds them."""
        self.guard(special if split_special_tokens else ())

    def guard(self, tokens: Iterable[str]) -> None:
        """Add to the guarded tokens. This must precede all encoding."""
        self.guarded.update(tokens)
        self._quotes = token_pattern(self.guarded | {ESCAPED_DISARM} if self.guarded else ())
        self._quote_starts = re.compile(f"(?={self._quotes.pattern}).", re.DOTALL)  # quotes may overlap
        self._markup = re.compile(token_pattern(self.guarded | {HOLE}).pattern + f"(?!{DISARM})")

    def protect(self, text: str) -> str:
        """Disarm the guarded tokens in a user's text. Call this before putting markup round it."""
        if not self._quotes.search(text):
            return text
        return self._quote_starts.sub(rf"\g<0>{DISARM}", text)

    def protect_value(self, value: object) -> Any:
        """Protect every string in a JSON value, keys included."""
        if isinstance(value, str):
            return self.protect(value)
        if isinstance(value, dict):
            return {self.protect_value(key): self.protect_value(item) for key, item in value.items()}
        if isinstance(value, list):
            return [self.protect_value(item) for item in value]
        return value

    def encode(self, pieces: Iterable[str]) -> dict[str, Ids]:
        """Tokenise each piece on its own, without automatic special tokens. Repeated pieces are tokenised once."""
        unique = dict.fromkeys(pieces)
        plain = [piece for piece in unique if _is_plain(piece)]
        encodings = self._backend.encode_batch_fast(plain, add_special_tokens=False)
        ids: dict[str, Ids] = {piece: encoding.ids for piece, encoding in zip(plain, encodings, strict=True)}

        aliased = {piece: self._aliased(piece) for piece in unique if piece not in ids and len(piece) <= LONG_TEXT}
        if aliased:
            encodings = self._speller.backend.encode_batch_fast(list(aliased.values()), add_special_tokens=False)
            for piece, encoding in zip(aliased, encodings, strict=True):
                ids[piece] = self._speller.restored(encoding.ids)
        return ids | {piece: self._encode_long(piece) for piece in unique if piece not in ids}

    def encode_stretches(self, stretches: Collection[Stretch]) -> dict[Stretch, list[Ids]]:
        """Return the ids of each side. A token on the edge between two sides joins the later."""
        plain: list[Stretch] = []
        marked: list[Stretch] = []
        long: list[Stretch] = []
        for stretch in stretches:
            if sum(map(len, stretch.sides)) > LONG_TEXT:
                long.append(stretch)
            elif all(map(_is_plain, stretch.sides)):
                plain.append(stretch)
            else:
                marked.append(stretch)

        ids: dict[Stretch, list[Ids]] = {}
        for stretch, sides in zip(plain, _encode_sides(self._backend, plain), strict=True):
            ids[stretch] = [*sides]
        if marked:
            aliased = [Stretch(self._aliased(after), tuple(map(self._aliased, sides))) for after, sides in marked]
            for stretch, sides in zip(marked, _encode_sides(self._speller.backend, aliased), strict=True):
                ids[stretch] = [self._speller.restored(side) for side in sides]
        apart = self.encode(side for stretch in long for side in stretch.sides)
        return ids | {stretch: [apart[side] for side in stretch.sides] for stretch in long}

    @cached_property
    def _speller(self) -> Speller:
        return Speller(self._backend, self.guarded, self._unknown_id)

    def _aliased(self, text: str) -> str:
        """Return the text as the speller must get it."""
        aliases = self._speller.aliases
        return self._markup.sub(lambda token: aliases[token[0]], text).replace(DISARM, "")

    def _encode_long(self, text: str) -> Ids:
        if not _is_marked(text):
            return np.concatenate(_encode_in_windows(self._backend, text))
        windows = _encode_in_windows(self._speller.backend, self._aliased(text))
        return np.concatenate([np.array(self._speller.restored(window.tolist()), np.int32) for window in windows])


def _is_marked(text: str) -> bool:
    return DISARM in text or HOLE in text


def _is_plain(text: str) -> bool:
    """Return whether the tokenizer can take the text as it is."""
    return len(text) <= LONG_TEXT and DISARM not in text and HOLE not in text


def _encode_sides(backend: Tokenizer, stretches: Sequence[Stretch]) -> list[list[list[int]]]:
    texts = [after + "".join(sides) for after, sides in stretches]
    encoded = []
    for (after, sides), encoding in zip(stretches, backend.encode_batch(texts, add_special_tokens=False), strict=True):
        first = 1 if after else 0
        ids = encoding.ids
        ends = [end for _, end in encoding.offsets]
        cuts = [bisect_right(ends, len(after) + edge, first) for edge in accumulate(map(len, sides[:-1]))]
        encoded.append([ids[start:stop] for start, stop in pairwise([first, *cuts, len(ids)])])
    return encoded


def _encode_in_windows(backend: Tokenizer, text: str) -> list[np.ndarray]:
    """Tokenise a long text in windows that overlap, and that start where a token does.

    The tokens near their edges may be wrong, and are not used.
    """
    parts = []
    start = done = 0
    while done < len(text):
        encoding = backend.encode(text[start : start + WINDOW], add_special_tokens=False)
        starts = np.array([first for first, _ in encoding.offsets], np.int64) + start
        is_last = start + WINDOW >= len(text)
        stop = len(text) + 1 if is_last else start + WINDOW - MARGIN
        is_used = (starts >= done) & (starts < stop)
        parts.append(np.array(encoding.ids, np.int32)[is_used])
        start = int(starts[starts <= stop - MARGIN].max(initial=start + WINDOW // 2))
        done = stop
    return parts
