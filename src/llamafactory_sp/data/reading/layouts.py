"""Finding a row's columns, and reading them as a conversation, a text or ready-made tokens."""

import json
from collections.abc import Mapping
from functools import lru_cache
from typing import NamedTuple, Self

from llamafactory_sp.data.conversation import Conversation, InvalidRow, Message, UnusableRow, with_users_joined
from llamafactory_sp.data.reading.catalog import MEDIA_COLUMNS, DatasetEntry
from llamafactory_sp.data.reading.cells import as_structure, as_text, as_tools, describe, is_missing
from llamafactory_sp.data.reading.media_cells import column_media, rearranged, with_parts_as_tags
from llamafactory_sp.data.reading.messages import MessageReader, training_order
from llamafactory_sp.data.templates.thoughts import has_thought

SIDES = ("chosen", "rejected")
_TOKEN_COLUMNS = ("input_ids", "labels", "attention_mask", "position_ids")
_ALPACA: dict[str, tuple[str, ...]] = {"prompt": ("instruction",), "query": ("input",), "response": ("output",)}
_DEFAULT_COLUMNS: dict[str | None, dict[str, tuple[str, ...]]] = {
    "alpaca": _ALPACA,
    "sharegpt": {"messages": ("conversations",)},
    "openai": {"messages": ("messages", "conversations")},
    None: {
        **_ALPACA,
        "prompt": ("instruction", "text", "prompt"),
        "response": ("output", "completion"),
        "messages": ("messages", "conversations"),
        **{name: (name,) for name in ("history", "system", "tools", *SIDES, *MEDIA_COLUMNS, *_TOKEN_COLUMNS)},
        **{f"{kind}s": (f"{kind}s", kind) for kind in ("image", "video")},
    },
}
_EASILY_FORGOTTEN = ("system", "history", "tools", *MEDIA_COLUMNS, "image", "video")


class TokenRow(NamedTuple):
    input_ids: object
    labels: object
    attention_mask: object
    position_ids: object


def known_columns(entry: DatasetEntry) -> list[str]:
    return [name for names in _candidates(entry).values() for name in names]


class Columns:
    """Which keys of a dataset's rows serve which purpose."""

    def __init__(self, entry: DatasetEntry, stage: str, *, holds_chats: bool) -> None:
        self.stage, self.is_declared, self.holds_chats = stage, entry.formatting is not None, holds_chats
        self.candidates, self.messages = _candidates(entry), MessageReader(entry)
        self._keys = lru_cache(maxsize=256)(self._find_keys)

    def cells(self, row: object) -> "Cells":
        if isinstance(row, list) and not self.is_declared:
            row = {"input_ids" if row and isinstance(row[0], int) else "messages": row}
        elif isinstance(row, str) and not (self.holds_chats or self.is_declared):
            row = {"text": row}
        if not isinstance(row, Mapping):
            raise InvalidRow(f"the row is {describe(row)}, not an object")
        keys, undeclared = self._keys(tuple(row))
        ignored = "have a `{}` column that is ignored, as `columns` in dataset_info.json does not name it"
        notes = {ignored.format(name) for name, key in undeclared.items() if row[key]}
        return Cells({purpose: row[key] for purpose, key in keys.items() if not is_missing(row[key])}, row, self, notes)

    def _find_keys(self, keys: tuple[object, ...]) -> tuple[dict[str, object], dict[str, object]]:
        """By purpose: those that are used, and those that look as if they should be."""
        loosely = {str(key).strip().casefold(): key for key in keys}
        found = {}
        for purpose, names in self.candidates.items():
            matches = [name if name in keys else loosely.get(name.casefold()) for name in names]
            if (key := next((match for match in matches if match is not None), None)) is not None:
                found[purpose] = key
        forgotten = [name for name in _EASILY_FORGOTTEN if name in loosely and name not in self.candidates]
        return found, {
            name: loosely[name] for name in forgotten if self.holds_chats and loosely[name] not in found.values()
        }


class Cells:
    """One row's cells by purpose, which a stage reads as what it trains on."""

    def __init__(self, cells: dict[str, object], row: Mapping, columns: Columns, notes: set[str]) -> None:
        self._cells, self._row, self._columns, self.notes = cells, row, columns, notes
        self._stage, self.media = f"stage: {columns.stage}", column_media(cells)
        """Reading the conversation adds the media in its messages."""
        has_lists = any(map(columns.messages.are_messages, map(cells.get, ("prompt", "response", *SIDES))))
        self._has_messages = has_lists or "messages" in cells or "prompt" not in columns.candidates

    def tokens(self) -> TokenRow | None:
        if "input_ids" not in self._cells:
            return None
        return TokenRow(*(as_structure(self._cells.get(name), name) for name in _TOKEN_COLUMNS))

    def without_pair(self) -> Self:
        if self._cells.get("chosen") and not self._columns.is_declared:
            raise UnusableRow(f"the row is a preference pair, which {self._stage} cannot use; set stage: dpo")
        return self

    def text(self) -> str:
        if self._has_messages:
            raise UnusableRow(f"the row is a conversation, but {self._stage} trains on plain text; use stage: sft")
        if not (text := self._prompt()):
            raise UnusableRow("the text is empty")
        if self._cells.get("response"):
            self.notes.add(f"have a response, which {self._stage} leaves out")
        return text

    def conversation(self, side: str | None = None) -> Conversation:
        """With `side`, the one that ends with that answer of a preference pair."""
        cells = self._cells
        if side and side not in cells:
            raise UnusableRow(f"the row is not a preference pair, which {self._stage} needs: {self._missing(side)}")
        system = as_text(cells.get("system"), "the system text")
        messages = self._messages(side) if self._has_messages else self._alpaca_messages(side or "response")
        if messages[0].role == "system":
            if system not in ("", messages[0].text):
                self.notes.add("have a system message, which takes the place of their system column")
            system, messages = messages[0].text, messages[1:]
        tools, thinks = cells.get("tools"), any(one.thought or has_thought(one.text) for one in messages)
        schemas = as_tools(tools)
        written = tools if isinstance(tools, str) else json.dumps(tools, ensure_ascii=False) if schemas else ""
        return Conversation(messages, system, schemas, written, thinks=thinks)

    def _messages(self, side: str | None) -> list[Message]:
        written, self.media = with_parts_as_tags(self._written_messages(side), column_media(self._cells))
        messages = self._columns.messages.read(written, self.notes)
        order = training_order(messages, self.notes)
        self.media = rearranged(self.media, [one.thought + one.text for one in messages], order) if self.media else {}
        return with_users_joined(messages[place] for place in order)

    def _written_messages(self, side: str | None) -> object:
        """A conversation may be whole, or a prompt and what follows it, each as messages or as text."""
        cells, reader, ending = self._cells, self._columns.messages, side or "response"
        written = as_structure(as_structure(cells.get("messages"), "the conversation"), "the conversation")  # or twice
        if "messages" in cells and not (side and isinstance(written, list) and written):
            return written
        if ending not in cells:
            raise self._missing(ending if "prompt" in cells else "messages")
        rest = reader.as_messages(cells[ending], "assistant")
        if written == cells.get("chosen") or not written:  # preference sets often repeat the chosen side there
            written = reader.as_messages(cells["prompt"], "user") if cells.get("prompt") else []
        is_repeated = rest[: len(written)] == written or (len(rest) > 1 and _holds_text(rest[:-1], cells.get("prompt")))
        return rest if is_repeated else [*written, *rest]

    def _prompt(self) -> str:
        if "prompt" not in self._cells and not self._cells.get("query"):
            raise self._missing("prompt")
        return "\n".join(filter(None, (as_text(self._cells.get(name), f"the {name}") for name in ("prompt", "query"))))

    def _alpaca_messages(self, answer: str) -> list[Message]:
        prompt = self._prompt()
        if answer not in self._cells:
            raise self._missing(answer)
        history = as_structure(self._cells.get("history"), "the history") or []
        if not isinstance(history, list) or not all(isinstance(two, list | tuple) and len(two) == 2 for two in history):
            raise UnusableRow("the history is not a list of [user, assistant] pairs")
        messages = []
        for user, assistant in [*history, (prompt, self._cells[answer])]:
            messages += [
                Message("user", as_text(user, "a prompt")),
                Message("assistant", as_text(assistant, "an answer")),
            ]
        return messages

    def _missing(self, purpose: str) -> UnusableRow:
        wanted = " or ".join(f"`{name}`" for name in self._columns.candidates[purpose]) or f"{purpose} column"
        present = ", ".join(str(key) for key, value in list(self._row.items())[:20] if not is_missing(value))
        return UnusableRow(
            f"the row has no {wanted}, only {present or 'nothing'}; "
            "check stage, and `formatting` and `columns` in dataset_info.json"
        )


def _holds_text(messages: list[object], text: object) -> bool:
    return isinstance(text, str) and any(isinstance(one, dict) and text in one.values() for one in messages)


def _candidates(entry: DatasetEntry) -> dict[str, tuple[str, ...]]:
    """For each purpose, the column names that may serve it."""
    declared = {purpose: (name,) if name else () for purpose, name in entry.columns.items()}
    other_layout = ("messages",) if entry.formatting == "alpaca" else ("prompt", "query", "response", "history")
    sides: dict[str, tuple[str, ...]] = {side: (side,) for side in SIDES if entry.ranking}
    return (
        _DEFAULT_COLUMNS[entry.formatting]
        | sides
        | {purpose: names for purpose, names in declared.items() if purpose not in other_layout}
    )
