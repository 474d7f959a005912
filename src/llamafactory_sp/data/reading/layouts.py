"""Reading a row's cells as a conversation, a text or ready-made tokens."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple, Self

from llamafactory_sp.config.options import DataOptions
from llamafactory_sp.data.conversations.conversation import (
    Conversation,
    InvalidRow,
    Message,
    UnusableRow,
    with_users_joined,
)
from llamafactory_sp.data.conversations.thoughts import has_thought
from llamafactory_sp.data.reading import weights
from llamafactory_sp.data.reading.catalog import DatasetEntry
from llamafactory_sp.data.reading.cells import (
    as_structure,
    as_text,
    describe,
    is_empty,
    is_missing,
    parsed_if_json,
    texts_in,
)
from llamafactory_sp.data.reading.columns import SIDES, TOKEN_COLUMNS, TOKEN_MASKS, Columns, Keys, may_choose_labels
from llamafactory_sp.data.reading.flags import with_flag
from llamafactory_sp.data.reading.formats import as_openai_row
from llamafactory_sp.data.reading.media_cells import column_media, rearranged, with_parts_as_tags
from llamafactory_sp.data.reading.messages import MessageReader, checked_messages, training_order
from llamafactory_sp.data.reading.tool_schemas import as_tools

_EXCHANGE = ("prompt", "response", *SIDES)
_BROKEN_CALL = "have a call whose arguments are no valid JSON, which stays as unlabelled context"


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
        return Cells(row, keys, self)


class Cells:
    """One row's cells by purpose, which a stage reads as what it trains on."""

    def __init__(self, row: Mapping, keys: Keys, reader: RowReader) -> None:
        cells = {purpose: row[key] for purpose, key in keys.used.items() if not is_missing(row[key])}
        if reader.columns.holds_chats:
            cells |= _messages_in_text(cells, reader.messages)
        self._row = row
        self._keys = keys
        self._cells = cells
        self._columns = reader.columns
        self._reader = reader.messages
        self._stage = f"stage: {reader.stage}"
        self._has_messages = (
            "messages" in cells
            or "prompt" not in reader.columns.candidates
            or _exchange_is_in_messages(cells, reader.messages)
        )
        self.notes: set[str] = set()
        self.media = column_media(cells)
        """The media in the row's columns. Reading the conversation adds those in its messages."""

    def weight(self) -> float | None:
        """Return the factor of the row's loss, if it has one. A row that is not to be learned is unusable."""
        if not self._keys.has_signals:
            return None
        is_judged = self._columns.holds_chats and not self._cells.get("chosen")
        weights.refuse_if_unwanted(self._cells, self._keys.used, is_judged=is_judged)
        return weights.row_weight(self._cells, self._keys.used, self._columns.declared.get("weight"))

    def score_signs(self) -> dict[str, bool]:
        """Return whether its reward and the like are positive. A pair already says which answer is good."""
        if not self._keys.has_signals or self._cells.get("chosen"):
            return {}
        return weights.score_signs(self._cells, self._keys.used)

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
        for key in (*self._keys.unknown, self._keys.used.get("label")):
            cell = parsed_if_json(self._row.get(key))
            if not is_empty(cell) and may_choose_labels(key, cell):
                raise InvalidRow(
                    f"`{key}` may say which tokens are to be learned; give that as `labels`, or as a `loss_mask` that "
                    f"is 1 for those tokens, or else set ignored_columns: {key}"
                )

    def without_pair(self) -> Self:
        """Return these cells, or skip the row if it is a preference pair."""
        if self._cells.get("chosen") and not self._columns.is_declared:
            raise UnusableRow(f"the row is a preference pair, which {self._stage} cannot use; set stage: dpo")
        return self

    def text(self) -> str:
        """Return the row as plain text, for pre-training."""
        if self._has_messages:
            raise UnusableRow(f"the row is a conversation, but {self._stage} trains on plain text; use stage: sft")
        text = self._prompt()
        if not text:
            raise UnusableRow("the text is empty")
        self._message_masks(0)
        if self._cells.get("response"):
            self.notes.add(f"have a response, which {self._stage} leaves out")
        return text

    def conversation(self, side: str | None = None) -> Conversation:
        """Return the row's conversation. With `side`, it ends with that answer of a preference pair."""
        cells = self._cells
        if side and side not in cells:
            raise UnusableRow(f"the row is not a preference pair, which {self._stage} needs: {self._missing(side)}")
        system = _system_column(cells.get("system"))
        if self._has_messages:
            messages = self._messages(side)
            tools_cell = cells.get("tools") or cells.get("functions")
        else:
            messages = self._alpaca_messages(side or "response")
            tools_cell = cells.get("tools")
        if messages[0].role == "system":
            if system not in ("", messages[0].text):
                self.notes.add("have a system message, which takes the place of their system column")
            if not messages[0].is_trained and messages[1].role != "assistant":  # they are labelled as one prompt
                messages[1] = messages[1]._replace(is_trained=False)
            system = messages.pop(0).text
        if side is None and "thought" in cells:
            messages[-1] = _with_thought(messages[-1], as_text(cells["thought"], "the thought"))
        tools = as_tools(tools_cell)
        conversation = Conversation(
            messages,
            system,
            tools.schemas,
            tools.written,
            thinks=any(message.thought or has_thought(message.text) for message in messages),
            template_kwargs=self._template_kwargs(),
        )
        self._refuse_unread_texts(conversation, is_pair=side is not None)
        return conversation

    def _refuse_unread_texts(self, conversation: Conversation, *, is_pair: bool) -> None:
        """Refuse a row whose thought or document may lie in an unused column, unless the conversation repeats it."""
        for key, purpose in self._keys.doubtful.items():
            if is_pair and purpose == "thought":  # it belongs to neither answer, and is the judge's
                continue
            if all(_is_repeated(text, conversation) for text in texts_in(parsed_if_json(self._row[key]))):
                continue
            remedy = f"name it as `{purpose}` under `columns` in dataset_info.json"
            if purpose == "query" and (self._has_messages or "query" in self._cells):
                remedy = "write it into the prompt"
            raise InvalidRow(
                f"the text in `{key}` would be left out; to train on it, {remedy}, or else set ignored_columns: {key}"
            )

    def _template_kwargs(self) -> dict[str, object] | None:
        kwargs = as_structure(self._cells.get("chat_template_kwargs"), "chat_template_kwargs") or {}
        if not isinstance(kwargs, dict):
            raise UnusableRow(f"chat_template_kwargs is {describe(kwargs)}, but must be an object")
        # Arrow gives every row the keys of all rows, with null for those that it lacks.
        return {name: value for name, value in kwargs.items() if value is not None} or None

    def _messages(self, side: str | None) -> list[Message]:
        written = checked_messages(self._written_messages(side))
        purposes = ("prompt", "query") if side else ("prompt", "query", "response")
        for purpose in purposes:
            cell = self._cells.get(purpose)
            if cell is not None and not is_empty(cell) and not _holds(written, cell):
                name = self._keys.used[purpose]
                self.notes.add(f"have a column `{name}` that is not in their messages, and is left out")
        for name, mask in self._message_masks(len(written)).items():
            written = [with_flag(message, flag, name) for message, flag in zip(written, mask, strict=True)]
        whole = self._after_history(self._reader.translated(written))
        tagged, self.media = with_parts_as_tags(whole, column_media(self._cells))
        messages = self._reader.read(tagged, self.notes)
        order = training_order(messages, self.notes)
        if self.media:
            texts = [message.thought + message.text for message in messages]
            self.media = rearranged(self.media, texts, order)
        ordered = with_users_joined(messages[place] for place in order)
        return self._without_broken_labels(ordered, side)

    def _written_messages(self, side: str | None) -> object:
        """Return the conversation in the dataset's own words, not yet checked.

        A row may hold it whole, or as a prompt and what follows that, each as messages or as text.
        """
        cells = self._cells
        ending = side or "response"
        written = as_structure(cells.get("messages"), "the conversation")
        written = as_structure(written, "the conversation")  # some exports encode it twice
        if "messages" in cells:
            if not isinstance(written, list) or not written:
                return written
            is_continued = side or (ending in cells and self._awaits(written, cells[ending]))
            if not is_continued:
                return written
        if ending not in cells:
            raise self._missing(ending if "prompt" in cells else "messages")
        return self._with_ending(written or [], cells[ending])

    def _with_ending(self, start: list[object], ending: object) -> list[object]:
        """Join the prompt and the cell that follows it, unless that cell repeats the prompt."""
        reader = self._reader
        rest = reader.as_messages(ending, "assistant")
        # Preference sets often end their `messages` with the chosen side.
        chosen_cell = self._cells.get("chosen")
        num_chosen = len(reader.as_messages(chosen_cell, "assistant"))
        if start and reader.is_answer(start[-1]) and _holds(start[-num_chosen:], chosen_cell):
            start = start[:-num_chosen]
        prompt = start or self._cells.get("prompt")
        if prompt and not start:
            start = reader.as_messages(prompt, "user")
        holds_prompt = not reader.is_answer(rest[0]) and _holds(rest[:-1], prompt)
        if holds_prompt or rest[: len(start)] == start:
            return rest
        return start + rest

    def _awaits(self, written: list[object], response: object) -> bool:
        """Return whether the messages are only the prompt of the row's response."""
        return self._reader.role_of(written[-1]) == "user" and not (is_empty(response) or _holds(written, response))

    def _message_masks(self, message_count: int) -> dict[str, list[object]]:
        """Return the masks that have a value for each message. Any other cannot be honoured on text, and is refused."""
        if not self._keys.has_signals or "input_ids" in self._row:  # they then belong to those ids
            return {}
        masks = {name: parsed_if_json(self._cells[name]) for name in TOKEN_MASKS if not is_empty(self._cells.get(name))}
        for name, mask in masks.items():
            if not isinstance(mask, list) or len(mask) != message_count:
                raise InvalidRow(
                    f"`{name}` fits neither `input_ids` nor a list of messages, so it cannot be honoured; "
                    f"to train without it, set ignored_columns: {name}"
                )
        return masks

    def _history(self) -> list[dict[str, object]]:
        """Return the `history` column as messages. It holds those, or else pairs of a prompt and an answer."""
        if "history" not in self._cells:
            return []
        history = as_structure(self._cells["history"], "the history")
        if not history:
            return []
        if self._reader.are_messages(history):
            return self._reader.translated(checked_messages(history))
        if not isinstance(history, list) or not all(map(_is_pair, history)):
            raise UnusableRow("the history is not a list of [user, assistant] pairs")
        messages = []
        for prompt, answer in history:
            messages.append(self._reader.written("user", as_text(prompt, "a prompt")))
            messages.append(self._reader.written("assistant", as_text(answer, "an answer")))
        return messages

    def _after_history(self, messages: list[dict[str, object]]) -> list[dict[str, object]]:
        """Put the history between the system message and the rest, unless the messages repeat it."""
        history = self._history()
        contents = map(self._reader.content_of, history)
        if not history or all(_holds(messages, content) for content in contents if content):
            return messages
        if self._reader.role_of(messages[0]) == "system":
            return [messages[0], *history, *messages[1:]]
        return history + messages

    def _without_broken_labels(self, messages: list[Message], side: str | None) -> list[Message]:
        """Leave answers with a broken call unlabelled. A pair is still judged by its rejected answer."""
        checked = messages[:-1] if side == "rejected" else messages
        broken = [place for place, message in enumerate(checked) for call in message.calls if call.is_broken]
        for place in broken:
            messages[place] = messages[place]._replace(is_trained=False)
            self.notes.add(_BROKEN_CALL)
        if broken and not any(message.is_trained for message in messages if message.role == "assistant"):
            raise UnusableRow("it has no answer to train but calls whose arguments are no valid JSON")
        return messages

    def _prompt(self) -> str:
        """Return Alpaca's instruction and input as one text."""
        if "prompt" not in self._cells:
            if not self._cells.get("query"):
                raise self._missing("prompt")
            self._refuse_unread_prompt()
        prompt = as_text(self._cells.get("prompt"), "the prompt")
        query = as_text(self._cells.get("query"), "the query")
        if prompt and query:
            return f"{prompt}\n{query}"
        return prompt or query

    def _refuse_unread_prompt(self) -> None:
        """Refuse a row with an input and no prompt, if another column, such as `question`, may hold that."""
        if not self._columns.candidates["prompt"]:  # the entry says that there is none
            return
        query = as_text(self._cells["query"], "the query")
        for key in self._keys.unknown:
            text = self._row[key]
            if isinstance(text, str) and any(map(str.isalpha, text)) and text.strip() not in query:
                raise InvalidRow(
                    f"the row has no prompt column, and the text in `{key}` would be left out; "
                    f"name it as `prompt` under `columns` in dataset_info.json, or set ignored_columns: {key}"
                )

    def _alpaca_messages(self, answer: str) -> list[Message]:
        prompt = self._prompt()
        if answer not in self._cells:
            raise self._missing(answer)
        self._message_masks(0)
        messages = [Message("user", prompt), Message("assistant", as_text(self._cells[answer], "an answer"))]
        history = self._history()
        if not history:
            return messages
        return self._without_broken_labels(self._reader.read(history, self.notes) + messages, None)

    def _missing(self, purpose: str) -> UnusableRow:
        """Return the error for a row that lacks the column of that purpose."""
        wanted = " or ".join(f"`{name}`" for name in self._columns.candidates[purpose]) or f"{purpose} column"
        present = ", ".join(str(key) for key, value in list(self._row.items())[:20] if not is_missing(value))
        return UnusableRow(
            f"the row has no {wanted}, only {present or 'nothing'}; "
            "check stage, and `formatting` and `columns` in dataset_info.json"
        )


def _is_repeated(text: str, conversation: Conversation) -> bool:
    """Return whether the text is part of the conversation, or is its last exchange written out."""
    if any(text in own for own in conversation.texts()):
        return True
    return all(message.text.strip() in text for message in conversation.messages[-2:])


def _system_column(cell: object) -> str:
    """Read the system text. Anthropic's is a list of typed parts, which CSV holds as JSON text."""
    parts = parsed_if_json(cell)
    if isinstance(parts, list) and parts and all(map(_is_text_part, parts)):
        cell = parts
    return as_text(cell, "the system text")


def _is_text_part(value: object) -> bool:
    return isinstance(value, dict) and value.get("type") == "text"


def _is_pair(value: object) -> bool:
    return isinstance(value, list | tuple) and len(value) == 2


def _with_thought(answer: Message, thought: str) -> Message:
    """Give the answer the thought of the row's column, unless it has one of its own."""
    if answer.thought or has_thought(answer.text):
        return answer
    return answer._replace(thought=thought.strip("\n") if thought.strip() else "")


def _holds(messages: Sequence[object], cell: object) -> bool:
    """Return whether the cell is some of these messages, or the content of one."""
    if cell in messages:
        return True
    if isinstance(cell, list) and all(item in messages for item in cell):
        return True
    contents = (value for message in messages if isinstance(message, dict) for value in message.values() if value)
    return _stripped(cell) in map(_stripped, contents)


def _stripped(value: object) -> object:
    return value.strip() if isinstance(value, str) else value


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
