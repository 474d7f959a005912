"""Putting a conversation together from a row's cells: its messages or Alpaca's texts, its history and its tools."""

from collections.abc import Sequence

from llamafactory_sp.data.conversations.conversation import (
    Conversation,
    InvalidRow,
    Message,
    UnusableRow,
    with_users_joined,
)
from llamafactory_sp.data.conversations.thoughts import has_thought
from llamafactory_sp.data.reading.cells import (
    as_structure,
    as_text,
    describe,
    is_empty,
    parsed_if_json,
    texts_in,
)
from llamafactory_sp.data.reading.flags import with_flag
from llamafactory_sp.data.reading.media_cells import column_media, rearranged, with_parts_as_tags
from llamafactory_sp.data.reading.messages import MessageReader, checked_messages, training_order
from llamafactory_sp.data.reading.record import Record
from llamafactory_sp.data.reading.tool_schemas import as_tools

_BROKEN_CALL = "have a call whose arguments are no valid JSON, which stays as unlabelled context"


class ConversationReader:
    """Reads the conversation of one row, and adds to `notes` what the user should know about it."""

    def __init__(self, record: Record, reader: MessageReader, notes: set[str]) -> None:
        self._record = record
        self._cells = record.cells
        self._reader = reader
        self.notes = notes
        self.media = column_media(record.cells)
        """The media in the row's columns. Reading adds those in its messages."""

    def read(self, side: str | None) -> Conversation:
        """Return the row's conversation. With `side`, it ends with that answer of a preference pair."""
        cells = self._cells
        system = _system_column(cells.get("system"))
        if self._record.has_messages:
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
        for key, purpose in self._record.keys.doubtful.items():
            if is_pair and purpose == "thought":  # it belongs to neither answer, and is the judge's
                continue
            if all(_is_repeated(text, conversation) for text in texts_in(parsed_if_json(self._record.row[key]))):
                continue
            remedy = f"name it as `{purpose}` under `columns` in dataset_info.json"
            if purpose == "query" and (self._record.has_messages or "query" in self._cells):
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
                name = self._record.keys.used[purpose]
                self.notes.add(f"have a column `{name}` that is not in their messages, and is left out")
        for name, mask in self._record.message_masks(len(written)).items():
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
            raise self._record.missing(ending if "prompt" in cells else "messages")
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

    def _alpaca_messages(self, answer: str) -> list[Message]:
        prompt = self._record.prompt()
        if answer not in self._cells:
            raise self._record.missing(answer)
        self._record.message_masks(0)
        messages = [Message("user", prompt), Message("assistant", as_text(self._cells[answer], "an answer"))]
        history = self._history()
        if not history:
            return messages
        return self._without_broken_labels(self._reader.read(history, self.notes) + messages, None)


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
