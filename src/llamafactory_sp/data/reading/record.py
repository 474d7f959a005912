"""One row's cells by purpose, and what all the ways of reading a row need of them."""

from collections.abc import Mapping

from llamafactory_sp.data.conversations.conversation import (
    InvalidRow,
    UnusableRow,
)
from llamafactory_sp.data.reading.cells import (
    as_text,
    is_empty,
    is_missing,
    parsed_if_json,
)
from llamafactory_sp.data.reading.columns import SIDES, TOKEN_MASKS, Columns, Keys
from llamafactory_sp.data.reading.messages import MessageReader

_EXCHANGE = ("prompt", "response", *SIDES)


class Record:
    """A row whose columns have been found."""

    def __init__(self, row: Mapping, keys: Keys, columns: Columns, reader: MessageReader) -> None:
        cells = {purpose: row[key] for purpose, key in keys.used.items() if not is_missing(row[key])}
        if columns.holds_chats:
            cells |= _messages_in_text(cells, reader)
        self.row = row
        self.keys = keys
        self.columns = columns
        self.cells = cells
        """The cells that are not missing, by purpose."""
        self.has_messages = (
            "messages" in cells or "prompt" not in columns.candidates or _exchange_is_in_messages(cells, reader)
        )

    def prompt(self) -> str:
        """Return Alpaca's instruction and input as one text."""
        if "prompt" not in self.cells:
            if not self.cells.get("query"):
                raise self.missing("prompt")
            self._refuse_unread_prompt()
        prompt = as_text(self.cells.get("prompt"), "the prompt")
        query = as_text(self.cells.get("query"), "the query")
        if prompt and query:
            return f"{prompt}\n{query}"
        return prompt or query

    def _refuse_unread_prompt(self) -> None:
        """Refuse a row with an input and no prompt, if another column, such as `question`, may hold that."""
        if not self.columns.candidates["prompt"]:  # the entry says that there is none
            return
        query = as_text(self.cells["query"], "the query")
        for key in self.keys.unknown:
            text = self.row[key]
            if isinstance(text, str) and any(map(str.isalpha, text)) and text.strip() not in query:
                raise InvalidRow(
                    f"the row has no prompt column, and the text in `{key}` would be left out; "
                    f"name it as `prompt` under `columns` in dataset_info.json, or set ignored_columns: {key}"
                )

    def message_masks(self, message_count: int) -> dict[str, list[object]]:
        """Return the masks that have a value for each message. Any other cannot be honoured on text, and is refused."""
        if not self.keys.has_signals or "input_ids" in self.row:  # they then belong to those ids
            return {}
        masks = {name: parsed_if_json(self.cells[name]) for name in TOKEN_MASKS if not is_empty(self.cells.get(name))}
        for name, mask in masks.items():
            if not isinstance(mask, list) or len(mask) != message_count:
                raise InvalidRow(
                    f"`{name}` fits neither `input_ids` nor a list of messages, so it cannot be honoured; "
                    f"to train without it, set ignored_columns: {name}"
                )
        return masks

    def missing(self, purpose: str) -> UnusableRow:
        """Return the error for a row that lacks the column of that purpose."""
        wanted = " or ".join(f"`{name}`" for name in self.columns.candidates[purpose]) or f"{purpose} column"
        present = ", ".join(str(key) for key, value in list(self.row.items())[:20] if not is_missing(value))
        return UnusableRow(
            f"the row has no {wanted}, only {present or 'nothing'}; "
            "check stage, and `formatting` and `columns` in dataset_info.json"
        )


def _exchange_is_in_messages(cells: dict[str, object], reader: MessageReader) -> bool:
    """Return whether the prompt or an answer is written as messages, and not as text."""
    for purpose in _EXCHANGE:
        cell = cells.get(purpose)
        if isinstance(cell, dict):
            cell = [cell]
        if isinstance(cell, list) and reader.are_messages(cell):
            return True
    return False


def _messages_in_text(cells: dict[str, object], reader: MessageReader) -> dict[str, object]:
    """Parse the cells that hold messages as JSON text, as in CSV. A lone one may be meant as that text, and stays."""
    parsed = {}
    for purpose in _EXCHANGE:
        cell = cells.get(purpose)
        if isinstance(cell, str) and cell.startswith("["):
            value = parsed_if_json(cell)
            if reader.are_messages(value):
                parsed[purpose] = value
    return parsed if len(parsed) > 1 else {}
