"""Log lines that pair an API's `request` with its `response`, in the format of any vendor."""

from collections.abc import Mapping
from typing import Any

from llamafactory_sp.data.conversations.conversation import UnusableRow
from llamafactory_sp.data.reading.cells import as_structure, describe, parsed_if_json
from llamafactory_sp.data.reading.formats import gemini, responses
from llamafactory_sp.data.reading.formats.turn import Fields

_PROMPT_KEYS = ("messages", "contents", "input")
_ANSWER_KEYS = ("choices", "candidates", "output", "role", "error")
_REQUEST_COLUMNS = ("system", "tools", "functions", "chat_template_kwargs")
_CUT_SHORT = ("length", "content_filter", "max_tokens", "model_context_window_exceeded", "safety", "recitation")
"""The reasons for stopping after which an answer would teach the model to end in mid-sentence."""


def is_log(row: Mapping[str, Any]) -> bool:
    if row.get("request"):
        request = _body(row["request"])
        return isinstance(request, dict) and any(map(request.get, _PROMPT_KEYS))
    # Some loggers put the request's keys at the top. An answer that the messages already hold is not added again.
    messages = row.get("messages")
    if not (row.get("response") or row.get("choices")) or not isinstance(messages, list) or not messages:
        return False
    return isinstance(messages[-1], dict) and messages[-1].get("role") in ("user", "tool")


def read_log(row: Mapping[str, Any]) -> Fields:
    """Return the columns of the same conversation in OpenAI's messages."""
    request = _body(row["request"]) if row.get("request") else dict(row)
    # Google's client keeps the system text and the tools in `config`, and OpenAI's keeps what it does not know apart.
    for key in ("config", "extra_body"):
        if isinstance(request.get(key), dict):
            request = request[key] | request
    columns = {key: request[key] for key in _REQUEST_COLUMNS if request.get(key)}
    effort = _reasoning_effort(request)
    if effort:
        kwargs = as_structure(columns.get("chat_template_kwargs"), "chat_template_kwargs") or {}
        if isinstance(kwargs, dict):
            kwargs = {"reasoning_effort": effort} | kwargs
        columns["chat_template_kwargs"] = kwargs
    response = _response(row)
    messages = _request_messages(request)
    answer = _answer(response)
    if request.get("continue_final_message") or _is_anthropic(response):
        return columns | {"messages": _with_prefill(messages, answer)}
    return columns | {"messages": messages + answer}


def _body(cell: object) -> Any:
    """Return a request or a response without the wrapping of batch files and proxies."""
    value = parsed_if_json(cell)
    if not isinstance(value, dict):
        return cell
    return parsed_if_json(value.get("body")) or value


def _response(row: Mapping[str, Any]) -> Any:
    cell = row.get("response") or row
    response = _body(cell)
    is_answer_in_json = (
        isinstance(cell, str) and isinstance(response, dict) and response.keys().isdisjoint(_ANSWER_KEYS)
    )
    return cell if is_answer_in_json else response


def _reasoning_effort(request: Fields) -> object:
    settings = request.get("reasoning")
    return request.get("reasoning_effort") or (settings.get("effort") if isinstance(settings, dict) else None)


def _request_messages(request: Fields) -> list[Any]:
    if request.get("contents"):
        return gemini.request_messages(request)
    if not request.get("messages"):
        return responses.request_messages(request)
    messages = as_structure(request["messages"], "the request's messages")
    return messages if isinstance(messages, list) else [messages]


def _answer(response: Any) -> list[Any]:
    """Return the messages of the first answer in a response."""
    match response:
        case str() if response.startswith(("data:", "event:")):
            raise UnusableRow("the response is a stream of events; log the assembled message instead")
        case str():
            return [{"role": "assistant", "content": response}]
        case {"choices": [{"message": dict(message)} as choice, *_]}:
            _refuse_cut_short(choice.get("finish_reason"))
            return [{"role": "assistant"} | message]
        case {"candidates": [{"content": dict(message)} as choice, *_]}:
            _refuse_cut_short(choice.get("finishReason") or choice.get("finish_reason"))
            return [message | {"role": "assistant"}]
        case {"output": [_, *_]}:
            return responses.output_items(response)
        case {"role": "assistant"}:
            _refuse_cut_short(response.get("stop_reason"))
            return [dict(response)]
        case {"error": error} if error:
            raise UnusableRow("the request ended in an error")
    raise UnusableRow(f"the response is {describe(response)} that holds no answer in a format that we know")


def _refuse_cut_short(reason: object) -> None:
    if str(reason).lower() in _CUT_SHORT:
        raise UnusableRow(f"the response is not a whole answer: it stopped for the reason {reason}")


def _is_anthropic(response: object) -> bool:
    return isinstance(response, dict) and response.get("type") == "message"


def _with_prefill(messages: list[Any], answer: list[Any]) -> list[Any]:
    """Append the answer. If the request ends with the start of an answer, the response is the rest of that."""
    if not (messages and isinstance(messages[-1], dict) and messages[-1].get("role") == "assistant"):
        return messages + answer
    parts: list[object] = []
    for content in (messages[-1].get("content"), answer[0].get("content")):
        parts += content if isinstance(content, list) else [content or ""]
    return [*messages[:-1], messages[-1] | answer[0] | {"content": parts}, *answer[1:]]
