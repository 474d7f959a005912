"""Writing tools and calls. A format is two Jinja macros, which both training and the saved chat template run."""

import json
from collections.abc import Sequence
from datetime import date
from functools import cache, lru_cache
from importlib.resources import files

from jinja2 import TemplateError
from jinja2.sandbox import ImmutableSandboxedEnvironment

from llamafactory_sp.data.conversations.conversation import Conversation, ToolCall, UnusableRow
from llamafactory_sp.data.templates.broken_calls import with_stand_in, without_stand_ins
from llamafactory_sp.errors import first_line


def to_json(value: object, indent: int | None = None) -> str:
    return json.dumps(value, ensure_ascii=False, indent=indent)


def macros_of(tool_format: str) -> str:
    folder = files(__package__) / "tool_formats"
    return "".join((folder / f"{name}.jinja").read_text(encoding="utf-8") for name in ("shared", tool_format))


class ToolWriter:
    def __init__(self, tool_format: str, day: date) -> None:
        environment = ImmutableSandboxedEnvironment()
        environment.filters["tojson"] = to_json
        names = {"strftime_now": day.strftime, "raise_exception": _refuse, "takes_json_text": False}
        self._macros = vars(environment.from_string(macros_of(tool_format), names).module)
        self._tools = lru_cache(maxsize=64)(self._write_tools)  # the rows of a dataset share a few lists
        self.takes_several_calls = True
        try:
            self.calls([ToolCall("probe", {})] * 2)
        except UnusableRow:
            self.takes_several_calls = False

    def tools(self, conversation: Conversation) -> str:
        return self._tools(conversation.written_tools) if conversation.tools is not None else ""

    def calls(self, calls: Sequence[ToolCall]) -> str:
        return without_stand_ins(self._run("write_calls", [with_stand_in(call).to_json() for call in calls]))

    def _write_tools(self, written: str) -> str:
        schemas = json.loads(written, strict=False)
        if not schemas:
            return ""
        if not isinstance(schemas, list):
            schemas = [schemas]
        return self._run("write_tools", schemas, written)

    def _run(self, macro: str, *arguments: object) -> str:
        try:
            return self._macros[macro](*arguments)
        except (TemplateError, TypeError, AttributeError) as error:
            raise UnusableRow(f"the template cannot write its tools or calls: {first_line(error)}") from None


tool_writer = cache(ToolWriter)


def _refuse(reason: str) -> None:
    raise UnusableRow(reason)
