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
    input_ids: object
    labels: object
    attention_mask: object
    position_ids: object
    seq_lengths: object
    masks: Mapping[str, object]
    """By the names of their columns. Each is 1 for the tokens that may be labelled."""


class RowReader:
    """Finds the cells in the rows of one dataset."""

    def __init__(self, entry: DatasetEntry, options: DataOptions, stage: str, *, holds_chats: bool) -> None:
        self.stage = stage
        self.columns = Columns(entry, options, holds_chats=holds_chats)
        self.messages = MessageReader(entry)

    def cells(self, row: object) -> "Cells":
        columns = self.columns
        if isinstance(row, list) and not columns.is_declared:
            row = {"input_ids" if row and isinstance(row[0], int) else "messages": row}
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
        structures = [cell for name in _EXCHANGE if isinstance(cell := cells.get(name), list | dict)]
        has_lists = any(reader.messages.are_messages([one] if isinstance(one, dict) else one) for one in structures)
        self._has_messages = has_lists or "messages" in cells or "prompt" not in reader.columns.candidates
        self.notes: set[str] = set()
        self.media = column_media(cells)
        """Reading the conversation adds the media in its messages."""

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
        cells = self._cells
        if "input_ids" not in cells:
            return None
        masks = {name: as_structure(cells[name], name) for name in TOKEN_MASKS if name in cells and cells[name] != ""}
        if "labels" not in cells and not masks:
            self._refuse_unread_labels()
        return TokenRow._make([*(as_structure(cells.get(name), name) for name in TOKEN_COLUMNS), masks])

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
        if self._cells.get("chosen") and not self._columns.is_declared:
            raise UnusableRow(f"the row is a preference pair, which {self._stage} cannot use; set stage: dpo")
        return self

    def text(self) -> str:
        if self._has_messages:
            raise UnusableRow(f"the row is a conversation, but {self._stage} trains on plain text; use stage: sft")
        if not (text := self._prompt()):
            raise UnusableRow("the text is empty")
        self._message_masks(0)
        if self._cells.get("response"):
            self.notes.add(f"have a response, which {self._stage} leaves out")
        return text

    def conversation(self, side: str | None = None) -> Conversation:
        """With `side`, return the one that ends with that answer of a preference pair."""
        cells = self._cells
        if side and side not in cells:
            raise UnusableRow(f"the row is not a preference pair, which {self._stage} needs: {self._missing(side)}")
        system = _system_column(cells.get("system"))
        messages = self._messages(side) if self._has_messages else self._alpaca_messages(side or "response")
        if messages[0].role == "system":
            if system not in ("", messages[0].text):
                self.notes.add("have a system message, which takes the place of their system column")
            if not messages[0].is_trained and messages[1].role != "assistant":  # they are labelled as one prompt
                messages[1] = messages[1]._replace(is_trained=False)
            system = messages.pop(0).text
        if side is None and "thought" in cells:
            messages[-1] = _with_thought(messages[-1], as_text(cells["thought"], "the thought"))
        tools = as_tools(cells.get("tools") or (cells.get("functions") if self._has_messages else None))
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
        for purpose in ("prompt", "query", *([] if side else ["response"])):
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
        self.media = rearranged(self.media, [one.thought + one.text for one in messages], order) if self.media else {}
        return self._without_broken_labels(with_users_joined(messages[place] for place in order), side)

    def _written_messages(self, side: str | None) -> object:
        """A conversation may be whole, or a prompt and what follows it, each as messages or as text."""
        cells = self._cells
        reader = self._reader
        ending = side or "response"
        written = as_structure(as_structure(cells.get("messages"), "the conversation"), "the conversation")  # or twice
        if "messages" in cells and not (isinstance(written, list) and written):
            return written
        if written and not side and not (ending in cells and self._awaits(written, cells[ending])):
            return written
        if ending not in cells:
            raise self._missing(ending if "prompt" in cells else "messages")
        rest = reader.as_messages(cells[ending], "assistant")
        written = written or []
        chosen = reader.as_messages(cells.get("chosen"), "assistant")
        # Preference sets often repeat the chosen side there.
        if written and reader.is_answer(written[-1]) and _holds(written[-len(chosen) :], cells.get("chosen")):
            written = written[: -len(chosen)]
        prompt = written or cells.get("prompt")
        start = reader.as_messages(prompt, "user") if prompt and not written else written
        is_whole = not reader.is_answer(rest[0]) and _holds(rest[:-1], prompt)
        return rest if is_whole or rest[: len(start)] == start else [*start, *rest]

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
        if not isinstance(history, list) or not all(isinstance(two, list | tuple) and len(two) == 2 for two in history):
            raise UnusableRow("the history is not a list of [user, assistant] pairs")
        messages = []
        for prompt, answer in history:
            messages.append(self._reader.written("user", as_text(prompt, "a prompt")))
            messages.append(self._reader.written("assistant", as_text(answer, "an answer")))
        return messages

    def _after_history(self, messages: list[dict[str, object]]) -> list[dict[str, object]]:
        """Put the history between the system message and the rest, unless the messages repeat it."""
        history = self._history()
        if not history or all(_holds(messages, text) for text in filter(None, map(self._reader.content_of, history))):
            return messages
        start = int(self._reader.role_of(messages[0]) == "system")
        return [*messages[:start], *history, *messages[start:]]

    def _without_broken_labels(self, messages: list[Message], side: str | None) -> list[Message]:
        """Leave answers with a broken call unlabelled. A pair is still judged by its rejected answer."""
        end = len(messages) - (side == "rejected")
        broken = [place for place, message in enumerate(messages[:end]) for call in message.calls if call.is_broken]
        for place in broken:
            messages[place] = messages[place]._replace(is_trained=False)
            self.notes.add(_BROKEN_CALL)
        if broken and not any(message.is_trained for message in messages if message.role == "assistant"):
            raise UnusableRow("it has no answer to train but calls whose arguments are no valid JSON")
        return messages

    def _prompt(self) -> str:
        if "prompt" not in self._cells:
            if not self._cells.get("query"):
                raise self._missing("prompt")
            self._refuse_unread_prompt()
        return "\n".join(filter(None, (as_text(self._cells.get(name), f"the {name}") for name in ("prompt", "query"))))

    def _refuse_unread_prompt(self) -> None:
        """A row with an input and no prompt may hold its prompt under another name, such as `question`."""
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
    """Anthropic's is a list of typed parts, which CSV holds as JSON text."""
    parts = parsed_if_json(cell)
    if (
        isinstance(parts, list)
        and parts
        and all(isinstance(part, dict) and part.get("type") == "text" for part in parts)
    ):
        cell = parts
    return as_text(cell, "the system text")


def _with_thought(answer: Message, thought: str) -> Message:
    """An answer that has a thought of its own keeps it."""
    if answer.thought or has_thought(answer.text):
        return answer
    return answer._replace(thought=thought.strip("\n") if thought.strip() else "")


def _holds(messages: Sequence[object], cell: object) -> bool:
    """Return whether the cell is some of these messages, or the content of one."""
    if cell in messages or (isinstance(cell, list) and all(one in messages for one in cell)):
        return True
    contents = (value for one in messages if isinstance(one, dict) for value in one.values() if value)
    return _stripped(cell) in map(_stripped, contents)


def _stripped(value: object) -> object:
    return value.strip() if isinstance(value, str) else value


def _messages_in_text(cells: dict[str, object], reader: MessageReader) -> dict[str, object]:
    """CSV holds messages as JSON text. It takes two such cells, since a lone answer may be meant as that text."""
    texts = {name: cell for name in _EXCHANGE if isinstance(cell := cells.get(name), str)}
    values = {name: parsed_if_json(text) for name, text in texts.items() if text.startswith("[")}
    lists = {name: value for name, value in values.items() if reader.are_messages(value)}
    return lists if len(lists) > 1 else {}
