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
    text, *tagged = value.split(opening)
    separator: str | None
    if tagged and not text.lstrip().startswith(("{", "[")):
        bodies, tails = zip(*(part.partition(closing)[::2] for part in tagged), strict=True)
        text += "".join(tail for tail in tails[:-1] if tail.strip()) + tails[-1]
        separator = ""
    else:
        text, rest = split_leading_thought(value)
        bodies = (rest,)
        separator = None
    calls: list[ToolCall] = []
    for body in bodies:
        parsed = parse_json(body)
        if not parsed.problem:
            calls += _function_calls(parsed.value)
        elif start := _CALL_OPENING.match(body):
            # The template writes the brace that closes the call.
            calls.append(ToolCall(start[1], body[start.end() :].rstrip().removesuffix("}"), is_broken=True))
        else:
            raise UnusableRow(f"a function call holds {parsed.problem}, and no name can be told")
    return Message("assistant", text, calls=tuple(calls), separator=separator)


def _function_calls(value: object) -> tuple[ToolCall, ...]:
    """Valid arguments that are given as text stay text here, as they do in LLaMA-Factory."""
    calls = []
    for item in value if isinstance(value, list) else [value]:
        call = _call(item)
        if isinstance(call.arguments, str) and call.arguments.lstrip().startswith("{"):
            call = call._replace(is_broken=_with_parsed_arguments(call).is_broken)
        calls.append(call)
    return tuple(calls)


def _call(item: object) -> ToolCall:
    call = (item.get("function") or item) if isinstance(item, dict) else None
    if not isinstance(call, dict) or not isinstance(call.get("name"), str) or "arguments" not in call:
        raise UnusableRow("a function call is not an object with a name and arguments")
    return ToolCall(call["name"], checked_json(call["arguments"]))


def _with_parsed_arguments(call: ToolCall) -> ToolCall:
    try:
        return call._replace(arguments=as_structure(call.arguments, "the arguments") or {})
    except UnusableRow:
        return call._replace(is_broken=True)
