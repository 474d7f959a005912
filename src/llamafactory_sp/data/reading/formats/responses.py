"""OpenAI's Responses API, where thoughts, calls and replies are items of their own among the messages."""

from collections.abc import Iterator, Mapping
from typing import Any

from llamafactory_sp.data.conversations.conversation import UnusableRow
from llamafactory_sp.data.reading.cells import as_structure, as_text, parsed_if_json
from llamafactory_sp.data.reading.flags import is_trained
from llamafactory_sp.data.reading.formats.turn import Fields, call, reply

_CALLS = ("function_call", "custom_tool_call")
_REPLIES = ("function_call_output", "custom_tool_call_output")


def is_exchange(row: Mapping[str, Any]) -> bool:
    """Return whether `input` or `output` lists items. Alpaca's rows have columns of those names too."""
    if row.get("prompt") or "output" not in row:
        return False
    cells = [row.get("input"), row.get("output")]
    if any(map(_are_items, cells)):
        return True
    # CSV holds lists as JSON text. It takes both cells, since a lone one may be meant as that text.
    return all(_are_items(parsed_if_json(cell)) for cell in cells)


def request_messages(request: Mapping[str, Any]) -> list[object]:
    if request.get("previous_response_id") or request.get("conversation"):
        raise UnusableRow("the request continues a conversation that the API stored, so its history is missing")
    return _as_items(request.get("instructions"), "system") + _as_items(request.get("input"), "user")


def output_items(response: Mapping[str, Any]) -> list[object]:
    if response.get("status") in ("incomplete", "failed", "cancelled"):
        raise UnusableRow(f"the response is not a whole answer: its status is {response['status']}")
    return _as_items(response.get("output"), "assistant")


def is_item(message: Fields) -> bool:
    """Return whether this is a thought, a call or a reply. A typed part of a thought differs by having its text."""
    if message.get("role") or message.get("from"):
        return False
    if message.get("type") == "reasoning":
        return message.get("text") is None and message.get("reasoning") is None
    return message.get("type") in (*_CALLS, *_REPLIES)


def is_from_model(item: Fields) -> bool:
    return item["type"] not in _REPLIES


def read_items(written: list[Fields]) -> list[Fields]:
    """Join a thought, a text and the calls after them into one answer. Other messages stay as they are."""
    messages: list[Fields] = []
    lacks_text = False  # whether the last message is an answer that items began
    for item in _flattened(written):
        if not is_item(item):
            if lacks_text and item.get("role") == "assistant":
                messages[-1] = _joined(messages[-1], item)
            else:
                messages.append(item)
            lacks_text = False
        elif item["type"] in _REPLIES:
            flag = {"train": is_trained(item, "a reply")}
            messages.append(reply(item.get("output"), item.get("call_id")) | flag)
            lacks_text = False
        elif piece := _piece_of_answer(item):
            if messages and _continues(messages[-1], piece):
                messages[-1] = _joined(messages[-1], piece)
            else:
                messages.append(piece)
                lacks_text = True
    return messages


def _flattened(written: list[Fields]) -> Iterator[Fields]:
    """Yield the items, with those of any whole response object that an agent framework has put among them."""
    for item in written:
        is_response = item.get("object") == "response" and _are_items(item.get("output"))
        for inner in item["output"] if is_response else [item]:
            if not is_item(inner) and not inner.get("role") and str(inner.get("type")).endswith("_call"):
                raise UnusableRow(f"it has a {inner['type']}, whose tool only OpenAI's models can call")
            if is_response and not is_trained(item, "a response"):
                yield inner | {"train": False}
            else:
                yield inner


def _piece_of_answer(item: Fields) -> Fields | None:
    """Translate a thought or a call into a message. Return None for a thought that is only stored encrypted."""
    piece: Fields = {"role": "assistant", "train": is_trained(item, f"an item of type {item['type']}")}
    if item["type"] == "reasoning":
        thought = _thought(item.get("content")) or _thought(item.get("summary"))
        return piece | {"reasoning_content": thought} if thought else None
    arguments = item.get("arguments") if item["type"] == "function_call" else {"input": item.get("input")}
    return piece | {"tool_calls": [call(item.get("call_id") or item.get("id"), item.get("name"), arguments)]}


def _thought(parts: object) -> str:
    listed = parts if isinstance(parts, list) else [parts]
    texts = (as_text(part.get("text") if isinstance(part, dict) else part, "a thought") for part in listed)
    return "\n\n".join(filter(None, texts))


def _continues(earlier: Fields, piece: Fields) -> bool:
    """Return whether the piece belongs to the earlier answer. A thought after a finished text begins the next."""
    is_finished = earlier.get("content") and not earlier.get("tool_calls")
    return earlier.get("role") == "assistant" and not (is_finished and "reasoning_content" in piece)


def _joined(earlier: Fields, later: Fields) -> Fields:
    """Join two pieces of an answer. It is labelled whole or not at all, so a flag on either holds for both."""
    both = (earlier, later)
    thoughts = [as_text(piece.get("reasoning_content"), "a thought") for piece in both]
    calls = [as_structure(piece.get("tool_calls"), "tool_calls") or [] for piece in both]
    return {
        **earlier,
        **later,
        "reasoning_content": "\n\n".join(filter(None, thoughts)),
        "tool_calls": [*calls[0], *calls[1]],
        "train": all(is_trained(piece, "an answer") for piece in both),
    }


def _are_items(value: object) -> bool:
    if not isinstance(value, list) or not all(isinstance(item, dict) for item in value):
        return False
    return any("role" in item or is_item(item) for item in value)


def _as_items(cell: object, role: str) -> list[object]:
    items = parsed_if_json(cell)
    if _are_items(items):
        return list(items)
    return [{"role": role, "content": cell}] if cell else []
