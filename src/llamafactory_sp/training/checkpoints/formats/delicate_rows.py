"""Telling which rows may have given other samples before checkpoints had format version 3.

A row counts as delicate unless it is plainly not: text alone, in turns that alternate, without markup or flags.
"""

from collections.abc import Mapping

from llamafactory_sp.config.options import DataOptions
from llamafactory_sp.data.reading.catalog import DatasetEntry
from llamafactory_sp.data.reading.cells import is_empty
from llamafactory_sp.data.reading.layouts import RowReader
from llamafactory_sp.data.reading.row import Row
from llamafactory_sp.data.templates.setup import Tokenisation

_ALWAYS_READ = ("prompt", "query", "response", "messages", "chosen", "rejected", "input_ids", "labels")
_READ_IF_DECLARED = ("system", "history")
_TOOL_TAGS = ("<tool_call>", "<tool_response>")


class DelicateRows:
    """Judges the rows of one dataset. Those that were cut are not seen here, but in its report."""

    def __init__(self, entry: DatasetEntry, tokenisation: Tokenisation, options: DataOptions) -> None:
        self._encoder = tokenisation.encoder
        self._holds_chats = tokenisation.stage.takes_chats
        self._reader = RowReader(entry, options, tokenisation.stage.name, holds_chats=self._holds_chats)
        self._all_are_delicate = options.split_turns or self._encoder.splits_special_tokens
        # A bare path was read with all of its columns.
        declared = [name for name in _READ_IF_DECLARED if entry.formatting is None or entry.columns.get(name)]
        self._read_before = {*_ALWAYS_READ, *declared}

    def includes(self, row: Row) -> bool:
        if isinstance(row.value, str) and not self._holds_chats:
            return False
        if self._all_are_delicate or not isinstance(row.value, Mapping):
            return True
        keys = self._reader.columns.find(tuple(row.value))
        cells = {purpose: row.value[key] for purpose, key in keys.used.items() if not is_empty(row.value[key])}
        if not cells or cells.keys() - self._read_before:
            return True
        if "input_ids" in cells or not self._holds_chats:
            return False
        return not all(self._is_plain(cell) for cell in cells.values())

    def _is_plain(self, cell: object) -> bool:
        if isinstance(cell, str):
            return self._is_plain_text(cell)
        if isinstance(cell, dict):
            return self._are_plain_messages([cell])
        if isinstance(cell, list):
            return self._are_plain_messages(cell)
        return True

    def _is_plain_text(self, text: str) -> bool:
        if text.startswith("[{") or any(tag in text for tag in _TOOL_TAGS):  # the former may be messages, as JSON
            return False
        return text.count("</think>") == text.count("<think>") and self._encoder.protect(text) == text

    def _are_plain_messages(self, messages: list[object]) -> bool:
        reader = self._reader.messages
        last_role = None
        for message in messages:
            role = reader.role_of(message)
            if not isinstance(message, dict) or role not in ("system", "user", "assistant") or role == last_role:
                return False
            content = reader.content_of(message)
            filled = [value for value in message.values() if value is not None]
            has_more = len(filled) > 2  # than a role and a content
            if has_more or not isinstance(content, str) or not self._is_plain_text(content):
                return False
            last_role = role
        return True
