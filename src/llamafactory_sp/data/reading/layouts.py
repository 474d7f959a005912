"""Reading a row's cells as a conversation, a text or ready-made tokens."""

from collections.abc import Mapping
from typing import NamedTuple, Self

from llamafactory_sp.config.options import DataOptions
from llamafactory_sp.data.conversations.conversation import (
    Conversation,
    InvalidRow,
    UnusableRow,
)
from llamafactory_sp.data.reading import weights
from llamafactory_sp.data.reading.catalog import DatasetEntry
from llamafactory_sp.data.reading.cells import (
    as_structure,
    describe,
    is_empty,
    parsed_if_json,
)
from llamafactory_sp.data.reading.columns import TOKEN_COLUMNS, TOKEN_MASKS, Columns, may_choose_labels
from llamafactory_sp.data.reading.formats import as_openai_row
from llamafactory_sp.data.reading.media_cells import WrittenMedia
from llamafactory_sp.data.reading.messages import MessageReader
from llamafactory_sp.data.reading.record import Record
from llamafactory_sp.data.reading.row_conversation import ConversationReader


class TokenRow(NamedTuple):
    """The cells of a row that already holds token ids. They have not been checked yet."""

    input_ids: object
    labels: object
    attention_mask: object
    position_ids: object
    seq_lengths: object
    masks: Mapping[str, object]
    """The label masks, by the names of their columns. Each is 1 for the tokens that may be labelled."""


class RowReader:
    """Finds the cells in the rows of one dataset."""

    def __init__(self, entry: DatasetEntry, options: DataOptions, stage: str, *, holds_chats: bool) -> None:
        self.stage = stage
        self.columns = Columns(entry, options, holds_chats=holds_chats)
        self.messages = MessageReader(entry)

    def cells(self, row: object) -> "Cells":
        columns = self.columns
        if isinstance(row, list) and not columns.is_declared:
            holds_ids = bool(row) and isinstance(row[0], int)
            row = {"input_ids": row} if holds_ids else {"messages": row}
        elif isinstance(row, str) and not (columns.holds_chats or columns.is_declared):
            row = {"text": row}
        if not isinstance(row, Mapping):
            raise InvalidRow(f"the row is {describe(row)}, not an object")
        keys = columns.find(tuple(row))
        if keys.may_be_agent_format and self.messages.takes_agent_formats and columns.candidates["messages"]:
            if columns.ignored:
                row = {key: cell for key, cell in row.items() if str(key).casefold() not in columns.ignored}
            row = as_openai_row(row, columns.candidates["messages"][0])
            keys = columns.find(tuple(row))
        return Cells(Record(row, keys, columns, self.messages), self)


class Cells:
    """One row's cells by purpose, which a stage reads as what it trains on."""

    def __init__(self, record: Record, reader: RowReader) -> None:
        self._record = record
        self._cells = record.cells
        self._stage = f"stage: {reader.stage}"
        self.notes: set[str] = set()
        self._conversations = ConversationReader(record, reader.messages, self.notes)

    @property
    def media(self) -> WrittenMedia:
        """The media in the row's columns. Reading the conversation adds those in its messages."""
        return self._conversations.media

    def weight(self) -> float | None:
        """Return the factor of the row's loss, if it has one. A row that is not to be learned is unusable."""
        if not self._record.keys.has_signals:
            return None
        is_judged = self._record.columns.holds_chats and not self._cells.get("chosen")
        weights.refuse_if_unwanted(self._cells, self._record.keys.used, is_judged=is_judged)
        return weights.row_weight(self._record.row, self._record.keys, self._record.columns.declared.get("weight"))

    def score_signs(self) -> dict[str, bool]:
        """Return whether its reward and the like are positive. A pair already says which answer is good."""
        if not self._record.keys.has_signals or self._cells.get("chosen"):
            return {}
        return weights.score_signs(self._cells, self._record.keys.used)

    def tokens(self) -> TokenRow | None:
        """Return the row's token ids and what goes with them, if it has any."""
        cells = self._cells
        if "input_ids" not in cells:
            return None
        masks = {name: as_structure(cells[name], name) for name in TOKEN_MASKS if cells.get(name, "") != ""}
        if "labels" not in cells and not masks:
            self._refuse_unread_labels()
        columns = {name: as_structure(cells.get(name), name) for name in TOKEN_COLUMNS}
        return TokenRow(**columns, masks=masks)

    def _refuse_unread_labels(self) -> None:
        """Refuse to label every token beside a column such as `mask`, which tools use in opposite senses."""
        for key in (*self._record.keys.unknown, self._record.keys.used.get("label")):
            cell = parsed_if_json(self._record.row.get(key))
            if not is_empty(cell) and may_choose_labels(key, cell):
                raise InvalidRow(
                    f"`{key}` may say which tokens are to be learned; give that as `labels`, or as a `loss_mask` that "
                    f"is 1 for those tokens, or else set ignored_columns: {key}"
                )

    def without_pair(self) -> Self:
        """Return these cells, or skip the row if it is a preference pair."""
        if self._cells.get("chosen") and not self._record.columns.is_declared:
            raise UnusableRow(f"the row is a preference pair, which {self._stage} cannot use; set stage: dpo")
        return self

    def text(self) -> str:
        """Return the row as plain text, for pre-training."""
        if self._record.has_messages:
            raise UnusableRow(f"the row is a conversation, but {self._stage} trains on plain text; use stage: sft")
        text = self._record.prompt()
        if not text:
            raise UnusableRow("the text is empty")
        self._record.message_masks(0)
        if self._cells.get("response"):
            self.notes.add(f"have a response, which {self._stage} leaves out")
        return text

    def conversation(self, side: str | None = None) -> Conversation:
        """Return the row's conversation. With `side`, it ends with that answer of a preference pair."""
        if side and side not in self._cells:
            cause = self._record.missing(side)
            raise UnusableRow(f"the row is not a preference pair, which {self._stage} needs: {cause}")
        return self._conversations.read(side)
