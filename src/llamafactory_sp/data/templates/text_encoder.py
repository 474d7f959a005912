"""Tokenising pieces of text in batches, and keeping special tokens in users' text from acting as markup."""

import json
import re
from bisect import bisect_right
from collections.abc import Collection, Iterable, Sequence
from itertools import accumulate, pairwise
from typing import NamedTuple, cast

import numpy as np
from transformers import PreTrainedTokenizerFast

from llamafactory_sp.config.text import is_unicode
from llamafactory_sp.data.conversation import Conversation, UnusableRow

# Put inside a special token, this keeps it from matching. A lone surrogate cannot occur in text that we accept.
DISARM = "\udbff"

# The tokenizer needs about 170 bytes a character, so a longer text goes through it a window at a time.
LONG_TEXT = 2**20
WINDOW, MARGIN = 2**18, 2**10

_SPECIAL_TOKENS_NOTE = (
    "hold special tokens, such as turn delimiters, inside their text; "
    "these act as real ones unless split_special_tokens is set"
)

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


def token_pattern(tokens: Iterable[str]) -> re.Pattern[str]:
    """Matches any of the tokens, the longest first, in one group."""
    return re.compile("(" + ("|".join(map(re.escape, sorted(tokens, key=len, reverse=True))) or "(?!)") + ")")


def disarm(text: str, tokens: re.Pattern[str]) -> str:
    return tokens.sub(lambda match: match[0][0] + DISARM + match[0][1:], text)


class TextEncoder:
    def __init__(self, tokenizer: PreTrainedTokenizerFast, split_special_tokens: bool) -> None:
        self._backend = tokenizer.backend_tokenizer
        self._backend.no_truncation()
        self._backend.no_padding()
        self._backend.encode_special_tokens = False
        self.splits_special_tokens = split_special_tokens
        added = self._backend.get_added_tokens_decoder().values()
        self.special = token_pattern(token.content for token in added if token.special)
        self.added = token_pattern(token.content for token in added if token.content.strip())

    def protect(self, text: str) -> str:
        """Pass users' text through this before putting markup round it."""
        return disarm(text, self.special) if self.splits_special_tokens else text

    def check(self, content: Conversation | str, notes: set[str]) -> None:
        """Refuses text that no tokenizer can take, and notes text that will act as markup."""
        text = content if isinstance(content, str) else _all_text(content)
        if not is_unicode(text):
            raise UnusableRow("the text holds half of a surrogate pair, as left by cutting through an emoji")
        if not self.splits_special_tokens and self.special.search(text):
            notes.add(_SPECIAL_TOKENS_NOTE)

    def encode(self, pieces: Iterable[str]) -> dict[str, Ids]:
        """Each piece on its own, without automatic special tokens. Repeated pieces are tokenised once."""
        unique = dict.fromkeys(pieces)
        plain = [piece for piece in unique if self._is_plain(piece)]
        encodings = self._backend.encode_batch_fast(plain, add_special_tokens=False)
        ids: dict[str, Ids] = {piece: encoding.ids for piece, encoding in zip(plain, encodings, strict=True)}
        return ids | {piece: self._encode_apart(piece) for piece in unique if piece not in ids}

    def encode_stretches(self, stretches: Collection[Stretch]) -> dict[Stretch, list[Ids]]:
        """The ids of each side. A token on the edge between two joins the later."""
        plain = {one: text for one in stretches if self._is_plain(text := one.after + "".join(one.sides))}
        encodings = self._backend.encode_batch(list(plain.values()), add_special_tokens=False)
        ids: dict[Stretch, list[Ids]] = {}
        for (after, sides), encoding in zip(plain, encodings, strict=True):
            first, tokens, ends = len(after) and 1, encoding.ids, [end for _, end in encoding.offsets]
            cuts = [bisect_right(ends, len(after) + edge, first) for edge in accumulate(map(len, sides[:-1]))]
            ids[Stretch(after, sides)] = [tokens[start:stop] for start, stop in pairwise([first, *cuts, len(tokens)])]
        apart = self.encode(side for one in stretches if one not in plain for side in one.sides)
        return ids | {one: [apart[side] for side in one.sides] for one in stretches if one not in plain}

    def _is_plain(self, text: str) -> bool:
        """Whether the tokenizer can take it as it is."""
        return len(text) <= LONG_TEXT and DISARM not in text

    def _encode_apart(self, piece: str) -> Ids:
        if DISARM not in piece:
            return self._encode_in_windows(piece)
        parts: list[Ids] = []
        self._backend.encode_special_tokens = True
        try:
            for place, part in enumerate(self.special.split(piece)):
                if place % 2:
                    parts.append([cast(int, self._backend.token_to_id(part))])
                elif part:
                    parts.append(self._encode_in_windows(part.replace(DISARM, "")))
        finally:
            self._backend.encode_special_tokens = False
        return joined(parts)

    def _encode_in_windows(self, text: str) -> Ids:
        """Windows overlap and start where a token does. The tokens near their edges may be wrong, and are not used."""
        if len(text) <= LONG_TEXT:
            return self._backend.encode(text, add_special_tokens=False).ids
        parts, start, done = [], 0, 0
        while done < len(text):
            encoding = self._backend.encode(text[start : start + WINDOW], add_special_tokens=False)
            starts = np.array([first for first, _ in encoding.offsets], np.int64) + start
            stop = len(text) + 1 if start + WINDOW >= len(text) else start + WINDOW - MARGIN
            parts.append(np.array(encoding.ids, np.int32)[(starts >= done) & (starts < stop)])
            start, done = int(starts[starts <= stop - MARGIN].max(initial=start + WINDOW // 2)), stop
        return np.concatenate(parts)


def _all_text(conversation: Conversation) -> str:
    calls = [call for message in conversation.messages for call in message.calls]
    structures = [json.dumps([conversation.tools, calls], ensure_ascii=False)] if conversation.tools or calls else []
    return "\n".join([*conversation.texts(), *structures])
