"""The three ways of writing tools and calls. The wording is the format that models were trained on."""

import json
from collections.abc import Sequence
from datetime import date
from typing import Any

from llamafactory_sp.data.conversation import ToolCall, UnusableRow

# The fixed text that surrounds the variable parts of each style's tool list.
WORDING = {
    "default": (
        "You have access to the following tools:\n",
        "Use the following format if using a tool:\n```\nAction: tool name (one of [",
        "])\nAction Input: the input to the tool, in a JSON format representing the kwargs "
        '(e.g. ```{"input": "hello world", "num_beams": 5}```)\n```\n',
    ),
    "qwen": (
        "\n\n# Tools\n\nYou may call one or more functions to assist with the user query.\n\n"
        "You are provided with function signatures within <tools></tools> XML tags:\n<tools>\n",
        "</tools>\n\nFor each function call, return a json object with function name and arguments within "
        '<tool_call></tool_call> XML tags:\n<tool_call>\n{"name": <function-name>, "arguments": <args-json-object>}\n'
        "</tool_call>",
    ),
    "llama3": (
        "Cutting Knowledge Date: December 2023\nToday Date: ",
        "\n\nYou have access to the following functions. To call a function, please respond with JSON for a function "
        'call. Respond in the format {"name": function name, "parameters": dictionary of argument name and its value}. '
        "Do not use variables.\n\n",
    ),
}


def to_json(value: object, indent: int | None = None) -> str:
    return json.dumps(value, ensure_ascii=False, indent=indent)


def write_tools(style: str, tools: Sequence[dict[str, Any]]) -> str:
    wording = WORDING[style]
    if not tools:
        return ""
    if style == "qwen":
        return wording[0] + "".join(to_json(tool) + "\n" for tool in tools) + wording[1]
    if style == "llama3":
        today = date.today().strftime("%d %b %Y")
        return wording[0] + today + wording[1] + "".join(to_json(tool, indent=4) + "\n\n" for tool in tools)
    functions = [tool["function"] for tool in tools]
    names = ", ".join(function["name"] for function in functions)
    return wording[0] + "".join(map(_describe_function, functions)) + wording[1] + names + wording[2]


def write_calls(style: str, calls: Sequence[ToolCall]) -> str:
    if style == "qwen":
        return "\n".join(f"<tool_call>\n{to_json(call.to_json())}\n</tool_call>" for call in calls)
    if style == "llama3":
        written = [{"name": call.name, "parameters": call.arguments} for call in calls]
        return to_json(written[0] if len(written) == 1 else written)
    return "\n".join(f"Action: {call.name}\nAction Input: {to_json(call.arguments)}" for call in calls)


def _describe_function(function: dict[str, Any]) -> str:
    lines = [f"> Tool Name: {function['name']}", f"Tool Description: {function.get('description', '')}", "Tool Args:"]
    try:
        parameters = function.get("parameters") or {}
        for name, parameter in (parameters.get("properties") or {}).items():
            necessity = ", required" if name in (parameters.get("required") or ()) else ""
            line = f"  - {name} ({parameter.get('type', '')}{necessity}): {parameter.get('description', '')}"
            if allowed := parameter.get("enum"):
                line += f", should be one of [{', '.join(map(str, allowed))}]"
            if items := parameter.get("items"):
                line += f", where each item should be {items.get('type', '')}"
            lines.append(line)
    except (AttributeError, TypeError):
        raise UnusableRow(f"the parameters of the tool {function['name']} are not a JSON schema") from None
    return "\n".join(lines) + "\n\n"
