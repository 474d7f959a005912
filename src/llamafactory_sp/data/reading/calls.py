"""Reading tool calls, from OpenAI's `tool_calls` and from sharegpt's `function_call` turns."""

import re

from llamafactory_sp.data.conversations.conversation import Message, ToolCall, UnusableRow
from llamafactory_sp.data.conversations.thoughts import split_leading_thought
from llamafactory_sp.data.reading.cells import as_structure, checked_json
from llamafactory_sp.data.reading.json_rows import parse_json

_CALL_TAGS = (("<tool_call>", "</tool_call>"), ("<|tool_call_start|>", "<|tool_call_end|>"))
_CALL_OPENING = re.compile(r'\s*\{\s*"name"\s*:\s*"([^"\\]+)"\s*,\s*"arguments"\s*:\s*')


def as_openai_calls(value: object) -> tuple[tuple[ToolCall, ...], list[object]]:
    """Return the calls, and their ids."""
    written = as_structure(value, "tool_calls") or []
    items = written if isinstance(written, list) else [written]
    calls = tuple(_with_parsed_arguments(_call(item)) for item in items)
    return calls, [item.get("id") for item in items]


def as_function_turn(value: object) -> Message:
    """Read a function_call turn: JSON, which may follow a thought, or stand in tags after some text."""
    if not isinstance(value, str):
        return Message("assistant", "", calls=_function_calls(value))
    opening, closing = next((tags for tags in _CALL_TAGS if tags[0] in value), _CALL_TAGS[0])
    text, *tagged_parts = value.split(opening)
    is_bare_json = not tagged_parts or text.lstrip().startswith(("{", "["))
    if is_bare_json:
        thought, body = split_leading_thought(value)
        return Message("assistant", thought, calls=_calls_in_text(body), separator=None)

    calls: list[ToolCall] = []
    for number, part in enumerate(tagged_parts, 1):
        body, _, tail = part.partition(closing)
        calls += _calls_in_text(body)
        if tail.strip() or number == len(tagged_parts):  # the space between two calls is the template's to write
            text += tail
    return Message("assistant", text, calls=tuple(calls), separator="")


def _calls_in_text(body: str) -> tuple[ToolCall, ...]:
    """Parse the JSON of one call or of a list of them. Invalid JSON gives a broken call, if its name can be told."""
    parsed = parse_json(body)
    if not parsed.problem:
        return _function_calls(parsed.value)
    start = _CALL_OPENING.match(body)
    if not start:
        raise UnusableRow(f"a function call holds {parsed.problem}, and no name can be told")
    arguments = body[start.end() :].rstrip().removesuffix("}")  # the template writes the brace that closes the call
    return (ToolCall(start[1], arguments, is_broken=True),)


def _function_calls(value: object) -> tuple[ToolCall, ...]:
    """Read sharegpt's calls. Valid arguments that are given as text stay text, as in LLaMA-Factory."""
    calls = []
    for item in value if isinstance(value, list) else [value]:
        call = _call(item)
        if isinstance(call.arguments, str) and call.arguments.lstrip().startswith("{"):
            call = call._replace(is_broken=_with_parsed_arguments(call).is_broken)
        calls.append(call)
    return tuple(calls)


def _call(item: object) -> ToolCall:
    call = item
    if isinstance(item, dict) and item.get("function"):
        call = item["function"]
    if not isinstance(call, dict) or not isinstance(call.get("name"), str) or "arguments" not in call:
        raise UnusableRow("a function call is not an object with a name and arguments")
    return ToolCall(call["name"], checked_json(call["arguments"]))


def _with_parsed_arguments(call: ToolCall) -> ToolCall:
    try:
        return call._replace(arguments=as_structure(call.arguments, "the arguments") or {})
    except UnusableRow:
        return call._replace(is_broken=True)
