"""Finding a row's columns, and reading them as a conversation, a text or ready-made tokens."""

from collections import Counter
from collections.abc import Mapping
from functools import lru_cache
from typing import Any, NamedTuple

from llamafactory_sp.data.conversation import Answer, Conversation, Exchange, InvalidRow, Pair, UnusableRow
from llamafactory_sp.data.reading.catalog import MEDIA_COLUMNS, DatasetEntry
from llamafactory_sp.data.reading.cells import as_structure, as_text, as_tools, describe, is_missing
from llamafactory_sp.data.reading.media_cells import WrittenMedia, column_media, with_parts_as_tags
from llamafactory_sp.data.reading.messages import MessageReader
from llamafactory_sp.errors import UserError

_TOKEN_COLUMNS = ("input_ids", "labels", "attention_mask", "position_ids")
_ALPACA: dict[str, tuple[str, ...]] = {"prompt": ("instruction",), "query": ("input",), "response": ("output",)}
_DEFAULT_COLUMNS: dict[str | None, dict[str, tuple[str, ...]]] = {
    "alpaca": _ALPACA,
    "sharegpt": {"messages": ("conversations",)},
    "openai": {"messages": ("messages", "conversations")},
    None: {
        **_ALPACA,
        "prompt": ("instruction", "text", "prompt"),
        "messages": ("messages", "conversations"),
        **{name: (name,) for name in ("history", "system", "tools", *Pair._fields, *MEDIA_COLUMNS, *_TOKEN_COLUMNS)},
    },
}
_EASILY_FORGOTTEN = ("system", "history", "tools", *MEDIA_COLUMNS)


class TokenRow(NamedTuple):
    input_ids: Any
    labels: Any
    attention_mask: Any
    position_ids: Any


class _Columns(NamedTuple):
    keys: dict[str, Any]
    """From a column's purpose to the row's own key."""
    undeclared: list[tuple[str, Any]]


def known_columns(entry: DatasetEntry) -> list[str]:
    return [name for names in _candidates(entry).values() for name in names]


class RowReader:
    def __init__(self, entry: DatasetEntry, stage: str) -> None:
        if entry.formatting and entry.ranking != (stage == "dpo"):
            holds = (
                "preference pairs (ranking: true)" if entry.ranking else "no preference pairs (it lacks ranking: true)"
            )
            remedy = "Set stage: dpo" if entry.ranking else "Set stage: sft"
            raise UserError(
                f"The dataset {entry.name} holds {holds}, but stage is {stage}. {remedy}, or choose another."
            )
        self._entry, self._stage = entry, stage
        self._candidates = _candidates(entry)
        self._messages = MessageReader(entry)
        self._columns = lru_cache(maxsize=256)(self._find_columns)

    def read(self, row: Any, notes: Counter[str]) -> tuple[Conversation | Pair | TokenRow | str, WrittenMedia]:
        if isinstance(row, list) and self._entry.formatting is None:
            row = {"input_ids" if row and isinstance(row[0], int) else "messages": row}
        elif isinstance(row, str) and self._stage == "pt" and self._entry.formatting is None:
            row = {"text": row}
        if not isinstance(row, Mapping):
            raise InvalidRow(f"the row is {describe(row)}, not an object")
        columns = self._columns(tuple(row))
        cells = {purpose: row[key] for purpose, key in columns.keys.items() if not is_missing(row[key])}
        for name, key in columns.undeclared:
            if row[key]:
                notes[
                    f"have a `{name}` column that is ignored, as `columns` in dataset_info.json does not name it"
                ] += 1
        media = column_media(cells)
        if "input_ids" in cells and self._stage != "dpo":
            return TokenRow(*(as_structure(cells.get(name), name) for name in _TOKEN_COLUMNS)), media
        if "chosen" in cells and isinstance(cells.get("prompt"), list):
            cells["messages"] = cells.pop("prompt")
        if "messages" in cells and self._stage != "pt":
            cells["messages"], media = with_parts_as_tags(as_structure(cells["messages"], "the conversation"), media)
        if self._stage == "dpo":
            return Pair(
                *(self._read_content(self._answered(cells, side, row), row, notes) for side in Pair._fields)
            ), media
        if self._entry.formatting is None and cells.get("chosen"):
            raise UnusableRow(f"the row is a preference pair, which stage: {self._stage} cannot use; set stage: dpo")
        return self._read_content(cells, row, notes), media

    def _read_content(self, cells: dict[str, Any], row: Mapping[Any, Any], notes: Counter[str]) -> Any:
        if "messages" in cells or "prompt" not in self._candidates:
            return self._read_messages(cells, row, notes)
        return self._read_alpaca(cells, row)

    def _answered(self, cells: dict[str, Any], side: str, row: Mapping[Any, Any]) -> dict[str, Any]:
        """The cells of the ordinary row that ends with one side of a pair."""
        if side not in cells:
            raise UnusableRow(f"the row is not a preference pair, which stage: dpo needs: {self._missing(side, row)}")
        answer, messages = cells[side], cells.get("messages")
        if not isinstance(messages, list) or not messages:
            return cells | {"response": answer}
        if isinstance(answer, list) and len(answer) == 1 and isinstance(answer[0], dict) and "type" not in answer[0]:
            (answer,) = answer
        return cells | {
            "messages": [
                *messages,
                answer if isinstance(answer, dict) else self._messages.as_answer(answer, messages[0]),
            ]
        }

    def _read_messages(self, cells: dict[str, Any], row: Mapping[Any, Any], notes: Counter[str]) -> Conversation:
        if self._stage == "pt":
            raise UnusableRow("the row is a conversation, but stage: pt trains on plain text; use stage: sft")
        if "messages" not in cells:
            raise self._missing("messages", row)
        messages = as_structure(cells["messages"], "the conversation")
        conversation = self._messages.read(messages, notes)
        if "system" in cells and not self._messages.starts_with_system(messages):
            conversation = conversation._replace(system=as_text(cells["system"], "the system text"))
        return conversation._replace(tools=as_tools(cells.get("tools")))

    def _read_alpaca(self, cells: dict[str, Any], row: Mapping[Any, Any]) -> Conversation | str:
        if "prompt" not in cells and not cells.get("query"):
            raise self._missing("prompt", row)
        prompt = "\n".join(filter(None, (as_text(cells.get(name), f"the {name}") for name in ("prompt", "query"))))
        if self._stage == "pt":
            if not prompt:
                raise UnusableRow("the text is empty")
            return prompt
        if "response" not in cells:
            raise self._missing("response", row)
        history = as_structure(cells.get("history"), "the history") or []
        if not isinstance(history, list) or not all(
            isinstance(pair, list | tuple) and len(pair) == 2 for pair in history
        ):
            raise UnusableRow("the history is not a list of [user, assistant] pairs")
        exchanges = [
            Exchange((as_text(user, "a prompt"),), Answer(as_text(assistant, "an answer")))
            for user, assistant in [*history, (prompt, cells["response"])]
        ]
        return Conversation(exchanges, as_text(cells.get("system"), "the system text"), as_tools(cells.get("tools")))

    def _find_columns(self, keys: tuple[Any, ...]) -> _Columns:
        loosely = {str(key).strip().casefold(): key for key in keys}
        found = {}
        for purpose, names in self._candidates.items():
            matches = [name if name in keys else loosely.get(name.casefold()) for name in names]
            if (key := next((match for match in matches if match is not None), None)) is not None:
                found[purpose] = key
        undeclared = [
            (name, loosely[name])
            for name in _EASILY_FORGOTTEN
            if name in loosely and name not in self._candidates and loosely[name] not in found.values()
        ]
        return _Columns(found, undeclared if self._stage != "pt" else [])

    def _missing(self, purpose: str, row: Mapping[Any, Any]) -> UnusableRow:
        wanted = " or ".join(f"`{name}`" for name in self._candidates[purpose]) or f"{purpose} column"
        present = ", ".join(str(key) for key, value in list(row.items())[:20] if not is_missing(value)) or "nothing"
        return UnusableRow(
            f"the row has no {wanted}, only {present}; check stage, and `formatting` and `columns` in dataset_info.json"
        )


def _candidates(entry: DatasetEntry) -> dict[str, tuple[str, ...]]:
    """For each purpose, the column names that may serve it."""
    declared = {purpose: (name,) if name else () for purpose, name in entry.columns.items()}
    other_layout = ("messages",) if entry.formatting == "alpaca" else ("prompt", "query", "response", "history")
    sides: dict[str, tuple[str, ...]] = {side: (side,) for side in Pair._fields if entry.ranking}
    return (
        _DEFAULT_COLUMNS[entry.formatting]
        | sides
        | {purpose: names for purpose, names in declared.items() if purpose not in other_layout}
    )
