"""Gemma 4's messages, where one answer holds its calls, their `tool_responses`, and the text that follows those."""

from llamafactory_sp.data.conversations.conversation import UnusableRow
from llamafactory_sp.data.reading.cells import as_structure
from llamafactory_sp.data.reading.formats.turn import Fields, Turn


def is_message(message: Fields) -> bool:
    return bool(message.get("tool_responses"))


def read_message(message: Fields) -> list[Fields]:
    replies = as_structure(message["tool_responses"], "tool_responses")
    if not isinstance(replies, list) or not all(isinstance(reply, dict) for reply in replies):
        raise UnusableRow("tool_responses is not a list of objects")
    turn = Turn(message.get("role"), message, ("content", "tool_calls", "tool_responses"))
    calls = as_structure(message.get("tool_calls"), "tool_calls") or []
    for call in calls if isinstance(calls, list) else [calls]:
        turn.add_call(call)
    for reply in replies:
        turn.add_reply(reply.get("response", reply.get("content")), reply.get("tool_call_id"), reply.get("name"))
    content = message.get("content")
    # AutoGen has the same key on a tool's message, whose content only repeats the replies.
    if content and message.get("role") != "tool":
        for part in content if isinstance(content, list) else [content]:
            turn.add_part(part)
    return turn.messages
