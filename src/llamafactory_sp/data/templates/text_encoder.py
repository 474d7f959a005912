"""Tokenising pieces of text in batches, and keeping special tokens in users' text from acting as markup."""

import re
from collections.abc import Iterable, Sequence
from typing import cast

from tokenizers import Encoding
from transformers import PreTrainedTokenizerFast

from llamafactory_sp.config.text import is_unicode
from llamafactory_sp.data.conversation import Conversation, UnusableRow
from llamafactory_sp.data.templates.tools import to_json

# Put inside a special token, this keeps it from matching. A lone surrogate cannot occur in text that we accept.
DISARM = "\udbff"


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

    def protect(self, text: str) -> str:
        """Pass users' text through this before putting markup round it."""
        return disarm(text, self.special) if self.splits_special_tokens else text

    def holds_special_token(self, content: Conversation | str) -> bool:
        """Also refuses text that no tokenizer can take."""
        text = content if isinstance(content, str) else _all_text(content)
        if not is_unicode(text):
            raise UnusableRow("the text holds half of a surrogate pair, as left by cutting through an emoji")
        return self.special.search(text) is not None

    def encode(self, pieces: Iterable[str]) -> dict[str, list[int]]:
        """Each piece on its own, without automatic special tokens. Repeated pieces are tokenised once."""
        unique = dict.fromkeys(pieces)
        plain = [piece for piece in unique if DISARM not in piece]
        encodings = self._backend.encode_batch_fast(plain, add_special_tokens=False)
        ids = {piece: encoding.ids for piece, encoding in zip(plain, encodings, strict=True)}
        return ids | {piece: self._encode_disarmed(piece) for piece in unique if piece not in ids}

    def encode_with_offsets(self, texts: Sequence[str]) -> list[Encoding]:
        return self._backend.encode_batch(texts, add_special_tokens=False)

    def _encode_disarmed(self, piece: str) -> list[int]:
        ids = []
        self._backend.encode_special_tokens = True
        try:
            for place, part in enumerate(self.special.split(piece)):
                if place % 2:
                    ids.append(cast(int, self._backend.token_to_id(part)))
                elif part:
                    ids += self._backend.encode(part.replace(DISARM, ""), add_special_tokens=False).ids
        finally:
            self._backend.encode_special_tokens = False
        return ids


def _all_text(conversation: Conversation) -> str:
    calls = [call for exchange in conversation.exchanges for call in exchange.answer.calls]
    structures = [to_json([conversation.tools, calls])] if conversation.tools or calls else []
    return "\n".join([*conversation.texts(), *structures])
