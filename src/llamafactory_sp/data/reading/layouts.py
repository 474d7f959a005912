"""Finding a row's columns, and reading them as a conversation, a text or ready-made tokens."""

import json
from collections.abc import Mapping
from functools import lru_cache
from typing import NamedTuple, Self, cast

from llamafactory_sp.data.conversation import Conversation, InvalidRow, Message, UnusableRow, with_users_joined
from llamafactory_sp.data.reading.catalog import MEDIA_COLUMNS, DatasetEntry
from llamafactory_sp.data.reading.cells import as_structure, as_text, as_tools, describe, is_missing
from llamafactory_sp.data.reading.json_rows import parse_json
from llamafactory_sp.data.reading.media_cells import column_media, rearranged, with_parts_as_tags
from llamafactory_sp.data.reading.messages import THOUGHT_KEYS, MessageReader, is_empty, training_order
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
_NEVER_READ = (*THOUGHT_KEYS, "context", "functions", "weight", "loss_mask", "completion_mask", "assistant_masks")
"""Other tools train on these, or choose the labels by them."""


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
        keys, passed_over = self._keys(tuple(row))
        notes = {note for key, note in passed_over.items() if not is_empty(row[key])}
        return Cells(keys, row, self, notes)

    def _find_keys(self, keys: tuple[object, ...]) -> tuple[dict[str, object], dict[object, str]]:
        """Those that are used, by purpose, and a note for each that looks as if it should be."""
        loosely = {str(key).strip().casefold(): key for key in keys}
        found = {}
        for purpose, names in self.candidates.items():
            matches = [name if name in keys else loosely.get(name.casefold()) for name in names]
            if (key := next((match for match in matches if match is not None), None)) is not None:
                found[purpose] = key
        has_rivals = not self.is_declared and {"prompt", "text"} == loosely.keys() & self.candidates["prompt"]
        if has_rivals and self.holds_chats:
            found["prompt"] = loosely["prompt"]  # the text is then often the whole exchange, written out
        ignored = "have a `{}` column that is ignored, as `columns` in dataset_info.json does not name it"
        notes = {name: ignored for name in _EASILY_FORGOTTEN if name not in self.candidates}
        notes |= dict.fromkeys([*_NEVER_READ, *["text"] * has_rivals], "have a column `{}`, which is not used")
        unused = (
            name for name in notes if self.holds_chats and name in loosely and loosely[name] not in found.values()
        )
        return found, {loosely[name]: notes[name].format(name) for name in unused}


class Cells:
    """One row's cells by purpose, which a stage reads as what it trains on."""

    def __init__(self, keys: dict[str, object], row: Mapping, columns: Columns, notes: set[str]) -> None:
        cells = {purpose: row[key] for purpose, key in keys.items() if not is_missing(row[key])}
        if columns.holds_chats:
            cells |= _messages_in_text(cells, columns.messages)
        self._cells, self._keys, self._row, self._columns, self.notes = cells, keys, row, columns, notes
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
            if not messages[0].is_trained and messages[1].role != "assistant":  # they are labelled as one prompt
                messages[1] = messages[1]._replace(is_trained=False)
            system, messages = messages[0].text, messages[1:]
        tools, thinks = cells.get("tools"), any(one.thought or has_thought(one.text) for one in messages)
        schemas = as_tools(tools)
        written = tools if isinstance(tools, str) else json.dumps(tools, ensure_ascii=False) if schemas else ""
        return Conversation(messages, system, schemas, written, thinks=thinks, template_kwargs=self._template_kwargs())

    def _template_kwargs(self) -> dict[str, object] | None:
        kwargs = as_structure(self._row.get("chat_template_kwargs"), "chat_template_kwargs") or {}
        if not isinstance(kwargs, dict):
            raise UnusableRow(f"chat_template_kwargs is {describe(kwargs)}, but must be an object")
        # Arrow gives every row the keys of all rows, with null for those that it lacks.
        return {name: value for name, value in kwargs.items() if value is not None} or None

    def _messages(self, side: str | None) -> list[Message]:
        written = self._written_messages(side)
        tagged, self.media = with_parts_as_tags(written, column_media(self._cells))
        messages = self._columns.messages.read(tagged, self.notes)
        for purpose in ("prompt", "query", "history", *([] if side else ["response"])):
            if not is_empty(cell := self._cells.get(purpose)) and not _holds(cast(list[object], written), cell):
                self.notes.add(f"have a column `{self._keys[purpose]}` that is not in their messages, and is left out")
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
        written, chosen = written or [], reader.as_messages(cells.get("chosen"), "assistant")
        # Preference sets often repeat the chosen side there.
        if written and reader.is_answer(written[-1]) and _holds(written[-len(chosen) :], cells.get("chosen")):
            written = written[: -len(chosen)]
        prompt = written or cells.get("prompt")
        start = reader.as_messages(prompt, "user") if prompt and not written else written
        is_whole = not reader.is_answer(rest[0]) and _holds(rest[:-1], prompt)
        return rest if is_whole or rest[: len(start)] == start else [*start, *rest]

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


def _holds(messages: list[object], cell: object) -> bool:
    """Whether the cell is some of these messages, or the content of one."""
    if cell in messages or (isinstance(cell, list) and all(one in messages for one in cell)):
        return True
    contents = (value for one in messages if isinstance(one, dict) for value in one.values() if value)
    return _stripped(cell) in map(_stripped, contents)


def _stripped(value: object) -> object:
    return value.strip() if isinstance(value, str) else value


def _messages_in_text(cells: dict[str, object], reader: MessageReader) -> dict[str, object]:
    """CSV holds messages as JSON text. It takes two such cells, since a lone answer may be meant as that text."""
    texts = {name: cell for name in ("prompt", "response", *SIDES) if isinstance(cell := cells.get(name), str)}
    values = {name: parse_json(text).value for name, text in texts.items() if text.startswith("[")}
    lists = {name: value for name, value in values.items() if reader.are_messages(value)}
    return lists if len(lists) > 1 else {}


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
