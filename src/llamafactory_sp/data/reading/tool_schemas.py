"""Reading a row's tools. Every vendor's schemas become OpenAI's, so that a template writes them all alike."""

import json
from typing import Any, NamedTuple

from llamafactory_sp.data.conversations.conversation import UnusableRow
from llamafactory_sp.data.reading.cells import as_structure, checked_json

Schema = dict[str, Any]

_PARAMETER_KEYS = ("input_schema", "inputSchema", "parametersJsonSchema", "parameters_json_schema")
_API_KEYS = ("type", "cache_control", "defer_loading")
"""These instruct a vendor's API, and its model never sees them."""
_GEMINI_LISTS = ("functionDeclarations", "function_declarations")
_GEMINI_TYPES = ("OBJECT", "ARRAY", "STRING", "INTEGER", "NUMBER", "BOOLEAN", "NULL")
_HOSTED_TOOLS = (
    *("web_search", "file_search", "code_interpreter", "image_generation"),
    *("googleSearch", "google_search", "codeExecution", "code_execution", "urlContext", "url_context"),
)
_FREE_TEXT = {"type": "object", "properties": {"input": {"type": "string"}}, "required": ["input"]}


class Tools(NamedTuple):
    schemas: list[Schema] | None
    """Each has the form {"type": "function", "function": ...}."""
    written: str
    """The same as JSON. It keeps the row's own form, unless that is another vendor's."""


def as_tools(cell: object) -> Tools:
    value = as_structure(cell, "tools") if cell else None
    if value is None:
        return Tools(None, "")
    written = value if isinstance(value, list) else [value]
    translated = [tool for schema in written for tool in _in_openai_words(schema)]
    if written and not translated:
        return Tools(None, "")
    schemas = [_checked(tool) for tool in translated]
    if translated != written:
        return Tools(schemas, json.dumps(schemas, ensure_ascii=False))
    return Tools(schemas, cell if isinstance(cell, str) else json.dumps(cell, ensure_ascii=False))


def _in_openai_words(schema: object) -> list[object]:
    """Return the functions that one entry declares. An entry in OpenAI's words comes back as it is."""
    if not isinstance(schema, dict):
        return [schema]
    if _is_wrapped(schema):
        function = schema["function"]
        is_foreign = isinstance(function, dict) and _has_foreign_parameters(function)
        return [_wrapped(_function(function))] if is_foreign else [schema]
    for key in _GEMINI_LISTS:
        if isinstance(schema.get(key), list):
            return [_wrapped(_from_gemini(declaration)) for declaration in schema[key]]
    if _is_hosted(schema):
        return []
    if schema.get("type") == "custom" and not _has_foreign_parameters(schema):  # OpenAI's, which takes free text
        described = {key: schema[key] for key in ("name", "description") if key in schema}
        return [_wrapped(described | {"parameters": _FREE_TEXT})]
    if schema.get("type") == "function" or _has_foreign_parameters(schema):
        return [_wrapped(_function(schema))]
    return [schema]


def _is_hosted(schema: Schema) -> bool:
    """Return whether the vendor runs this tool itself. It then has no name or schema that a model could be shown."""
    if "name" in schema:
        return False
    kinds = [schema.get("type"), *(key for key, value in schema.items() if value is not None)]
    return any(str(kind).startswith(_HOSTED_TOOLS) for kind in kinds)


def _has_foreign_parameters(function: Schema) -> bool:
    return not function.keys().isdisjoint(_PARAMETER_KEYS)


def _function(schema: Schema) -> Schema:
    return {
        "parameters" if key in _PARAMETER_KEYS else key: value
        for key, value in schema.items()
        if key not in _API_KEYS and value is not None
    }


def _from_gemini(declaration: object) -> object:
    return _as_json_schema(_function(declaration)) if isinstance(declaration, dict) else declaration


def _as_json_schema(value: object) -> object:
    """Spell Gemini's types in lower case, and drop the nulls that its client saves for each field that is not set."""
    if isinstance(value, list):
        return [_as_json_schema(item) for item in value]
    if not isinstance(value, dict):
        return value
    fields = {key: _as_json_schema(item) for key, item in value.items() if item is not None}
    if fields.get("type") in _GEMINI_TYPES:
        fields["type"] = str(fields["type"]).lower()
    return fields


def _is_wrapped(schema: object) -> bool:
    return isinstance(schema, dict) and schema.get("type") == "function" and "function" in schema


def _wrapped(function: object) -> Schema:
    return {"type": "function", "function": function}


def _checked(schema: Any) -> Schema:
    tool = schema if _is_wrapped(schema) else _wrapped(schema)
    if not isinstance(tool["function"], dict) or not isinstance(tool["function"].get("name"), str):
        raise UnusableRow("a tool's schema is not an object with a name")
    return checked_json(tool)
