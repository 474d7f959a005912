"""Tokenising text in which some occurrences of an added token are markup, and others are only its letters."""

import secrets
from collections.abc import Collection, Sequence

from tokenizers import AddedToken, Tokenizer

DISARM = "\udbff"
"""Inside a token, this makes it plain text. A lone surrogate cannot occur in text that we accept."""
HOLE = "\udbf9"
"""Stands for a text that is left out. It becomes the id `HOLE_ID`."""
HOLE_ID = -1

_PRIVATE_USE = range(0xF0000, 0xFFFFE)


class Speller:
    """A twin of a tokenizer that knows some of its added tokens only by secret aliases.

    Markup is rewritten to the aliases, so a quoted token goes to the tokenizer's model like any other text. The text is
    still tokenised in one piece, so the tokens round a quote are the ones that the tokenizer would give there. The
    `encode_special_tokens` switch cannot do this: it covers the whole text, and misses added tokens such as Qwen's
    `<tool_call>`, which are not marked as special.
    """

    def __init__(self, original: Tokenizer, guarded: Collection[str], unknown_id: int | None) -> None:
        self.backend = Tokenizer(original.model)  # the vocabulary is shared, not copied
        for part in ("normalizer", "pre_tokenizer", "post_processor"):
            if getattr(original, part) is not None:
                setattr(self.backend, part, getattr(original, part))

        secret = "".join(chr(secrets.choice(_PRIVATE_USE)) for _ in range(8))
        self.aliases = {token: secret + chr(_PRIVATE_USE[number]) for number, token in enumerate([HOLE, *guarded])}
        added = original.get_added_tokens_decoder()
        renamed = {token_id: self._renamed(token) for token_id, token in added.items()}
        renamed[HOLE_ID] = AddedToken(self.aliases[HOLE], normalized=False)
        self.backend.add_tokens(list(renamed.values()))

        self._original_ids = {
            self.backend.token_to_id(token.content): [token_id] for token_id, token in renamed.items()
        }
        # A vocabulary from SentencePiece may hold a guarded token as an ordinary piece too.
        for token_id, token in added.items():
            if token.content in self.aliases and token_id != unknown_id and original.model.id_to_token(token_id):
                letters = [piece.id for letter in token.content for piece in original.model.tokenize(letter)]
                self._original_ids[token_id] = letters

    def restored(self, ids: Sequence[int]) -> list[int]:
        """Return the original tokenizer's ids for the twin's."""
        return [original for token_id in ids for original in self._original_ids.get(token_id, (token_id,))]

    def _renamed(self, token: AddedToken) -> AddedToken:
        return AddedToken(
            self.aliases.get(token.content, token.content),
            single_word=token.single_word,
            lstrip=token.lstrip,
            rstrip=token.rstrip,
            normalized=token.normalized,
        )
