"""OpenAI's format for DPO, where `input` holds a request and two outputs answer it."""

from collections.abc import Mapping
from typing import Any

from llamafactory_sp.data.reading.cells import parsed_if_json
from llamafactory_sp.data.reading.formats.turn import Fields


def is_pair(row: Mapping[str, Any]) -> bool:
    if not row.get("preferred_output"):
        return False
    request = parsed_if_json(row.get("input"))
    return isinstance(request, dict) and "messages" in request


def read_pair(row: Mapping[str, Any]) -> Fields:
    """Return the columns of the same pair as `messages`, `chosen` and `rejected`."""
    request = parsed_if_json(row["input"])
    columns = {
        "messages": request["messages"],
        "chosen": parsed_if_json(row["preferred_output"]),
        "rejected": parsed_if_json(row.get("non_preferred_output")),
    }
    if request.get("tools"):
        columns["tools"] = request["tools"]
    return columns
