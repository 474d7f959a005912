"""Reading a value, typed or still text, as the type that its option declares."""

import math
import os
import types
from collections.abc import Mapping
from enum import Enum
from typing import Any, Literal, Union, get_args, get_origin

from llamafactory_sp.config.files import parse_yaml
from llamafactory_sp.errors import UserError, nearest_hint

BOOLEAN_WORDS = dict.fromkeys(["true", "yes", "on", "y", "t", "1"], True) | dict.fromkeys(
    ["false", "no", "off", "n", "f", "0"], False
)
_DESCRIPTIONS = {bool: "true or false", int: "a whole number", float: "a number", dict: "a mapping", str: "text"}


def alternatives(declared: Any) -> list[Any]:
    members = get_args(declared) if get_origin(declared) in (Union, types.UnionType) else (declared,)
    return [member for member in members if member is not type(None)]


def kinds(declared: Any) -> set[Any]:
    return {get_origin(member) or member for member in alternatives(declared)}


def choices(declared: Any) -> list[str]:
    for member in alternatives(declared):
        if get_origin(member) is Literal and all(isinstance(choice, str) for choice in get_args(member)):
            return list(get_args(member))
        if isinstance(member, type) and issubclass(member, Enum):
            return [choice.value for choice in member]
    return []


def read_value(name: str, value: Any, declared: Any) -> Any:
    if isinstance(value, os.PathLike):
        value = os.fspath(value)
    elif isinstance(value, Enum):
        value = value.value
    if allowed := choices(declared):
        return _read_choice(name, value, allowed)
    # Text fits almost anything, so it is tried last.
    for member in sorted(alternatives(declared), key=lambda member: member is str):
        try:
            return _read_as(name, value, member, may_be_text=str in kinds(declared))
        except (ValueError, TypeError, KeyError, OverflowError):
            continue
    expected = " or ".join(sorted({_DESCRIPTIONS.get(kind, "a list") for kind in kinds(declared)}))
    raise UserError(f"{name} must be {expected}, not {value!r}.")


def _read_choice(name: str, value: Any, allowed: list[str]) -> str:
    text = str(value).strip().lower()
    if text in BOOLEAN_WORDS:  # YAML reads no, off and false alike
        text = next((choice for choice in allowed if BOOLEAN_WORDS.get(choice) == BOOLEAN_WORDS[text]), text)
    if text not in allowed:
        raise UserError(f"{name}={value} is not available. Use {', '.join(allowed)}.{nearest_hint(text, allowed)}")
    return text


def _read_as(name: str, value: Any, member: Any, *, may_be_text: bool) -> Any:
    kind = get_origin(member) or member
    if kind is bool:
        return BOOLEAN_WORDS[str(value).strip().lower()]
    if kind in (int, float) and not isinstance(value, bool):
        return _read_number(value, kind)
    if kind is str and isinstance(value, str | int | float):
        return str(value)
    if kind is dict:
        mapping = parse_yaml(value, name) if isinstance(value, str) and value.lstrip().startswith("{") else value
        if isinstance(mapping, Mapping):
            return dict(mapping)
    if kind in (tuple, list):
        if isinstance(value, str) and value.startswith("[") and value.endswith("]") and not name.endswith("tokens"):
            value = parse_yaml(value, name)
        elif isinstance(value, str) and ("," in value or not may_be_text):
            value = [part.strip() for part in value.split(",") if part.strip()]
        elif isinstance(value, int | float):
            value = [value]
        if isinstance(value, list | tuple):
            return kind(read_value(name, part, get_args(member)[0]) for part in value)
    raise TypeError


def _read_number(value: Any, kind: type) -> int | float:
    number = float(value)
    if not math.isfinite(number) or (kind is int and not number.is_integer()):
        raise ValueError
    return int(value) if kind is int and str(value).isdigit() else kind(number)
