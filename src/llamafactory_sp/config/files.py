"""Read YAML and JSON settings files, within limits on their size and depth."""

import json
import re
from itertools import chain
from pathlib import Path
from typing import Any

import yaml

from llamafactory_sp.config.text import NOT_UNICODE, is_unicode, open_text
from llamafactory_sp.errors import UserError

MAX_CHARACTERS = 4 * 2**20
MAX_DEPTH = 100
MAX_YAML_VALUES = 100_000
"""This limit also holds with every alias expanded."""


class _Loader(yaml.SafeLoader):
    """A YAML loader that stops at too many values, since parsing all of a large file would take minutes."""

    def __init__(self, text: str, where: str) -> None:
        super().__init__(text)
        self._where = where
        self._values = 0

    def get_event(self) -> yaml.Event:
        event = super().get_event()
        if isinstance(event, yaml.NodeEvent):
            self._values += 1
        if self._values > MAX_YAML_VALUES:
            raise UserError(
                f"{self._where} holds more than the limit of {MAX_YAML_VALUES:,} values. Is it the right file?"
            )
        return event


# YAML 1.1 takes 1e-5 for a string. People mean a number.
_Loader.add_implicit_resolver("tag:yaml.org,2002:float", re.compile(r"[-+]?[0-9.]+[eE][-+]?[0-9]+$"), "-+0123456789.")


def read_config(path: Path) -> dict[str, Any]:
    """Read a YAML or JSON config.

    Top-level YAML scalars stay text, for each option's own type to read: `save_strategy: no` is not a boolean.
    """
    if path.suffix.lower() == ".json":
        return read_json_object(path)
    return parse_yaml(_read(path), str(path), is_config=True)


def read_json_object(path: Path) -> dict[str, Any]:
    """Read a file that holds one JSON object, and refuse a key that has two different values."""

    def without_conflicts(pairs: list[tuple[str, object]]) -> dict[str, object]:
        merged: dict[str, object] = {}
        for key, value in pairs:
            if key in merged and merged[key] != value:
                raise UserError(f"{path}: {key} is set twice, to different values. Remove one.")
            merged[key] = value
        return merged

    try:
        content = json.loads(_read(path), object_pairs_hook=without_conflicts)
        if is_too_deep(content):
            raise RecursionError
    except json.JSONDecodeError as error:
        raise UserError(f"{path}:{error.lineno}: invalid JSON: {explain_json_error(error)}.") from None
    except ValueError as error:
        raise UserError(f"{path}: invalid JSON: {error}.") from None
    except RecursionError:
        raise UserError(f"{path} is nested deeper than the limit of {MAX_DEPTH} levels.") from None
    if not isinstance(content, dict):
        raise UserError(f"{path} must hold one JSON object, in braces.")
    return content


def _read(path: Path) -> str:
    with open_text(path) as file:
        text = file.read(MAX_CHARACTERS + 1)
    if len(text) > MAX_CHARACTERS:
        raise UserError(f"{path} is longer than the limit of {MAX_CHARACTERS:,} characters. Is it the right file?")
    for number, line in enumerate(text.split("\n"), 1):
        if not is_unicode(line):
            raise UserError(f"{path}:{number}: {NOT_UNICODE}.")
    return text


def explain_json_error(error: json.JSONDecodeError) -> str:
    """Say what is wrong at the error's position, with a remedy for the common mistakes."""
    before = error.doc[max(error.pos - 80, 0) : error.pos].rstrip()
    after = error.doc[error.pos : error.pos + 1]
    if before.endswith(",") and after in ("]", "}"):
        return f"a trailing comma before column {error.colno}; remove it"
    if after in ("/", "#"):
        return f"a comment at column {error.colno}; JSON allows none"
    if after in ("'", "\N{LEFT DOUBLE QUOTATION MARK}"):
        return f"the quote {after} at column {error.colno}; JSON needs plain double quotes"
    return f"{error.msg.removesuffix(' at')} at column {error.colno}"


def is_too_deep(value: object, levels: int = MAX_DEPTH) -> bool:
    """Return whether lists and dicts are nested more than `levels` deep."""
    if not isinstance(value, dict | list):
        return False
    children = value.values() if isinstance(value, dict) else value
    return any(levels == 1 or is_too_deep(child, levels - 1) for child in children)


def parse_yaml(text: str, where: str, *, is_config: bool = False) -> Any:
    """Parse YAML. `where` names the file or the option in errors, and `is_config` keeps top-level scalars as text."""
    try:
        loader = _Loader(text, where)
        root = loader.get_single_node()
        if root is None:
            return {}
        _check_limits(root, where)
        if is_config:
            return _config_from(root, loader, where)
        return loader.construct_document(root)
    except RecursionError:
        raise UserError(f"{where} is nested deeper than the limit of {MAX_DEPTH} levels.") from None
    except yaml.MarkedYAMLError as error:
        line = f":{error.problem_mark.line + 1}" if error.problem_mark else ""
        cause = " ".join(filter(None, (error.context, error.problem)))
        remedy = " Put a value that starts with * in quotes." if "alias" in cause else ""
        raise UserError(f"{where}{line}: invalid YAML: {cause}.{remedy}") from None
    except (yaml.YAMLError, ValueError) as error:
        raise UserError(f"{where}: invalid YAML: {' '.join(str(error).split())}") from None


def _check_limits(root: yaml.Node, where: str) -> None:
    """Refuse a document that is too large or too deep once its aliases are expanded."""
    pending = [(root, 1)]
    count = 1
    characters = 0
    while pending:
        node, depth = pending.pop()
        if isinstance(node, yaml.ScalarNode):
            characters += len(node.value)
            if characters > MAX_CHARACTERS:
                raise UserError(f"{where} expands past the limit of {MAX_CHARACTERS:,} characters. Use fewer aliases.")
            continue
        children = node.value
        if isinstance(node, yaml.MappingNode):
            children = list(chain.from_iterable(children))  # the keys and the values
        count += len(children)
        if depth > MAX_DEPTH:
            raise RecursionError
        if count > MAX_YAML_VALUES:
            raise UserError(f"{where} expands to more than the limit of {MAX_YAML_VALUES:,} values. Use fewer aliases.")
        pending += [(child, depth + 1) for child in children]


def _config_from(root: yaml.Node, loader: _Loader, where: str) -> dict[str, Any]:
    if not isinstance(root, yaml.MappingNode):
        raise UserError(f"{where} must hold lines of `option: value`, with a space after each colon.")

    def value_of(node: yaml.Node) -> Any:
        if isinstance(node, yaml.ScalarNode):
            return None if node.tag.endswith(":null") else node.value
        return loader.construct_object(node, deep=True)

    written: dict[str, str] = {}
    for key, node in root.value:
        name = str(key.value)
        value = repr(value_of(node))
        if name != "<<" and written.setdefault(name, value) != value:
            raise UserError(f"{where}:{key.start_mark.line + 1}: {name} is set twice, to different values. Remove one.")
    loader.flatten_mapping(root)
    return {str(key.value): value_of(node) for key, node in root.value}
