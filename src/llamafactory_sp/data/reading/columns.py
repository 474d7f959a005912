"""Which keys of a dataset's rows serve which purpose."""

import re
from collections.abc import Collection
from functools import lru_cache
from typing import NamedTuple

from llamafactory_sp.config.options import DataOptions
from llamafactory_sp.data.reading.catalog import DatasetEntry
from llamafactory_sp.data.reading.formats import ROW_KEYS

Candidates = dict[str, tuple[str, ...]]
"""For each purpose, the names of the columns that may serve it. The first that a row has is used."""

SIDES = ("chosen", "rejected")
TOKEN_COLUMNS = ("input_ids", "labels", "attention_mask", "position_ids", "seq_lengths")
TOKEN_MASKS = (
    *("completion_mask", "response_mask", "assistant_mask", "assistant_masks", "action_mask"),
    *("loss_mask", "loss_masks", "label_mask", "train_mask", "loss_weights"),
)
WEIGHTS = ("weight", "sample_weight", "loss_weight")
SCORES = ("reward", "rewards", "advantage", "advantages")


def _by_own_name(*names: str) -> Candidates:
    return {name: (name,) for name in names}


_ALPACA: Candidates = {"prompt": ("instruction",), "query": ("input",), "response": ("output",)}
_OF_LAYOUT: dict[str | None, Candidates] = {
    "alpaca": _ALPACA,
    "sharegpt": {"messages": ("conversations",)},
    "openai": {"messages": ("messages", "conversations")},
    None: {
        **_ALPACA,
        "prompt": ("instruction", "text", "prompt"),
        "response": ("output", "completion"),
        "messages": ("messages", "conversations"),
        **_by_own_name(*SIDES, *TOKEN_COLUMNS),
    },
}
_OF_CONVERSATIONS: Candidates = {
    "system": ("system", "system_prompt"),
    "images": ("images", "image"),
    "videos": ("videos", "video"),
    "thought": ("reasoning_content",),
    **_by_own_name("history", "tools", "functions", "audios", "chat_template_kwargs"),
}
_OF_ANY_ROW: Candidates = {
    "weight": WEIGHTS,
    "train": ("train", "training", "trainable"),
    **_by_own_name("kto_tag", "label", *SCORES, *TOKEN_MASKS),
}
_SETTLED_BY = {"tools": ("functions",), "kto_tag": ("label", "train"), "weight": SCORES}
"""An entry that names the first purpose, or sets it to null, has also decided about the others."""
_MAYBE_TRAINED = {"thinking": "thought", "reasoning": "thought", "context": "query"}
"""Some datasets hold notes in these columns, and others a text that must be trained for the purpose given here."""
_ABOUT_LABELS = re.compile(r"(?!special_tokens|attention).*(masks?|labels?|label_ids|weights?)")
_PROMPT_LENGTH = re.compile(r"(prompt|response|completion)_len(gth)?s?")
_METADATA = re.compile(
    r"(.*[_ -])?(id|uid|uuid|idx|index|hash|url|name|type|date|time|timestamp|at)"
    r"|source|dataset|subset|split|category|domain|topic|tags?|level|difficulty|lang|language|licen[cs]e|model|meta(data)?"
)


class Keys(NamedTuple):
    """What the keys of a row are for."""

    used: dict[str, object]
    """The key that serves each purpose."""
    doubtful: dict[object, str]
    """Unused keys that look as if they should be trained on, each with the purpose that it may have."""
    unknown: list[object]
    """Unused keys whose names do not mark them as metadata."""
    other_weights: list[object]
    """Unused keys that are named like a weight too, unless the user has chosen the column."""
    may_be_agent_format: bool
    has_signals: bool
    """Whether any says how much the row, or a part of it, is to be learned."""


class Columns:
    """Finds the purpose of each key in a dataset's rows. Most rows have the same keys, so `find` is cached."""

    def __init__(self, entry: DatasetEntry, options: DataOptions, *, holds_chats: bool) -> None:
        self.is_declared = entry.formatting is not None
        self.holds_chats = holds_chats
        self.declared = dict(entry.columns)
        if options.weight_column and "weight" not in self.declared:
            self.declared["weight"] = options.weight_column
        self.ignored = {name.casefold() for name in options.ignored_columns}
        self.candidates = _candidates(entry, self.declared, holds_chats=holds_chats)
        self.find = lru_cache(maxsize=256)(self._find)

    def _find(self, keys: tuple[object, ...]) -> Keys:
        keys = tuple(key for key in keys if _normalised(key) not in self.ignored)
        by_normalised_name = {_normalised(key): key for key in keys}
        used: dict[str, object] = {}
        for purpose, names in self.candidates.items():
            for name in names:
                key = name if name in keys else by_normalised_name.get(name.casefold())
                if key is not None:
                    used[purpose] = key
                    break

        maybe_trained = _MAYBE_TRAINED
        prompt_names = by_normalised_name.keys() & self.candidates.get("prompt", ())
        if self.holds_chats and not self.is_declared and prompt_names == {"prompt", "text"}:
            used["prompt"] = by_normalised_name["prompt"]  # the text is then often the whole exchange, written out
            maybe_trained = maybe_trained | {"text": "query"}

        unused = [key for key in keys if key not in used.values()]
        ruled_out = {purpose for purpose, name in self.declared.items() if not name}  # the entry sets these to null
        doubtful = {}
        for key in unused:
            possible_purpose = maybe_trained.get(_normalised(key))
            if possible_purpose and possible_purpose not in ruled_out:
                doubtful[key] = possible_purpose
        weight_names = () if "weight" in self.declared else WEIGHTS
        return Keys(
            used=used,
            doubtful=doubtful,
            unknown=[key for key in unused if not _METADATA.fullmatch(_normalised(key))],
            other_weights=[key for key in unused if _normalised(key) in weight_names],
            may_be_agent_format="messages" in self.candidates and not ROW_KEYS.isdisjoint(keys),
            has_signals=not used.keys().isdisjoint(_OF_ANY_ROW) or bool(self.declared.get("weight")),
        )


def may_choose_labels(key: object, cell: object) -> bool:
    """Return whether a cell of a row of token ids looks as if it said which of them are labelled."""
    pattern = _ABOUT_LABELS if isinstance(cell, list) else _PROMPT_LENGTH
    return bool(pattern.fullmatch(_normalised(key)))


def known_columns(entry: DatasetEntry) -> list[str]:
    """Return the names by which the header of a CSV file is recognised."""
    candidates = _candidates(entry, dict(entry.columns), holds_chats=True)
    known: list[str] = []
    for purpose, names in candidates.items():
        if purpose not in _OF_ANY_ROW:
            known += names
    if "messages" in candidates:
        known += ["request", "contents", "preferred_output"]
    return known


def _candidates(entry: DatasetEntry, declared: dict[str, str | None], *, holds_chats: bool) -> Candidates:
    """Combine the default column names of the entry's layout with those that it declares."""
    optional = dict(_OF_ANY_ROW)
    if holds_chats or entry.formatting is None:
        optional |= _OF_CONVERSATIONS
    for purpose in declared:
        for settled in _SETTLED_BY.get(purpose, ()):
            optional[settled] = ()
    # A column that the entry names has no second purpose.
    taken = {name.casefold() for name in declared.values() if name}
    candidates = {purpose: _without(names, taken) for purpose, names in optional.items()}
    candidates |= _OF_LAYOUT[entry.formatting]
    if entry.ranking:
        candidates |= _by_own_name(*SIDES)
    of_other_layout = ("messages",) if entry.formatting == "alpaca" else ("prompt", "query", "response")
    for purpose, name in declared.items():
        if purpose not in of_other_layout:
            candidates[purpose] = (name,) if name else ()
    return candidates


def _without(names: tuple[str, ...], taken: Collection[str]) -> tuple[str, ...]:
    return tuple(name for name in names if name not in taken)


def _normalised(key: object) -> str:
    return str(key).strip().casefold()
