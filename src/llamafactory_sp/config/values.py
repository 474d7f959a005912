"""Read a value, typed or still text, as the type that its option declares."""

import os
import types
from collections.abc import Mapping, Set
from contextlib import suppress
from enum import Enum
from numbers import Number
from typing import Annotated, Any, Literal, Union, get_args, get_origin

from pydantic import ConfigDict, TypeAdapter, ValidationError

from llamafactory_sp.config.files import parse_yaml
from llamafactory_sp.config.limits import MAX_INTEGER
from llamafactory_sp.errors import UserError, nearest_hint

_SETTINGS = ConfigDict(allow_inf_nan=False, use_enum_values=True)
_KIND_NAMES: dict[object, str] = {
    bool: "true or false",
    int: "a whole number",
    float: "a number",
    dict: "a mapping",
    str: "text",
}
_BOUNDS = {"ge": "at least", "gt": "above", "le": "at most", "lt": "below"}


def as_boolean(value: object) -> bool | None:
    """Read true, yes, on, 1 and their opposites. Return None for anything else."""
    with suppress(ValidationError):
        return TypeAdapter(bool).validate_python(str(value).strip())
    return None


def kinds(declared: object) -> dict[object, tuple[object, ...]]:
    """Return the members of a union type, except None, each with its type arguments.

    For example, `tuple[int, ...] | str | None` gives `{tuple: (int, ...), str: ()}`.
    """
    if declared is types.NoneType:
        return {}
    origin = get_origin(declared)
    arguments = get_args(declared)
    if origin is Annotated:
        return kinds(arguments[0])
    if origin in (Union, types.UnionType):
        members: dict[object, tuple[object, ...]] = {}
        for member in arguments:
            members |= kinds(member)
        return members
    return {origin or declared: arguments}


def read_value(name: str, value: object, declared: Any) -> Any:
    """Return the value of the option `name` as the `declared` type, or refuse it."""
    accepted = kinds(declared)
    choices = _choices(accepted)
    is_mapping = dict in accepted and (isinstance(value, Mapping) or str(value).lstrip().startswith("{"))
    if choices and not is_mapping:
        return _read_choice(name, str(_as_text(value)), choices)

    parsed = _as_text(value)
    if isinstance(parsed, str):
        parsed = _parse_text(name, parsed, accepted)
    if isinstance(parsed, list | tuple):
        parsed = [_as_text(item) for item in parsed]
    try:
        result = TypeAdapter(declared, config=_SETTINGS).validate_python(parsed)
    except ValidationError as error:
        for bound, limit in error.errors()[0].get("ctx", {}).items():
            if bound in _BOUNDS:
                raise UserError(f"{name}={value} must be {_BOUNDS[bound]} {limit:.0f}.") from None
        expected = sorted({_describe_kind(kind, arguments) for kind, arguments in accepted.items()})
        raise UserError(f"{name} must be {' or '.join(expected)}, not {value!r}.") from None
    if isinstance(result, int) and abs(result) > MAX_INTEGER:
        raise UserError(f"{name}={value} does not fit in 64 bits. Use a smaller number.")
    return result


def _choices(accepted: Mapping[object, tuple[object, ...]]) -> list[str]:
    """Return the words that a `Literal` or an enum allows."""
    values: list[object] = []
    if Literal in accepted:
        values += accepted[Literal]
    else:
        for kind in accepted:
            if isinstance(kind, type) and issubclass(kind, Enum):
                values += [member.value for member in kind]
    return [value for value in values if isinstance(value, str)]


def _describe_kind(kind: object, arguments: tuple[object, ...]) -> str:
    if kind in _KIND_NAMES:
        return _KIND_NAMES[kind]
    item_kinds = kinds(arguments[0]) if arguments else {}
    if int in item_kinds:
        return "a list of whole numbers"
    if float in item_kinds:
        return "a list of numbers"
    return "a list"


def _read_choice(name: str, value: str, choices: list[str]) -> str:
    text = value.strip().lower()
    truth = as_boolean(text)
    if truth is not None:  # YAML reads no, off and false alike
        text = next((choice for choice in choices if as_boolean(choice) is truth), text)
    if text not in choices:
        raise UserError(f"{name}={value} is not available. Use {', '.join(choices)}.{nearest_hint(text, choices)}")
    return text


def _as_text(value: object) -> object:
    """Write a Python value as a config would hold it, so that it means the same there and on the command line."""
    if isinstance(value, Enum):
        value = value.value
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if isinstance(value, Number):
        return str(value)
    if isinstance(value, Set):
        return sorted(value, key=str)
    return value


def _parse_text(name: str, text: str, accepted: Mapping[object, object]) -> object:
    """Read the spellings that pydantic does not know: inline YAML, commas, and 1e5 for a whole number."""
    if dict in accepted and text.lstrip().startswith("{"):
        return parse_yaml(text, name)
    if bool in accepted and as_boolean(text) is not None:
        return as_boolean(text)
    if float in accepted or (int in accepted and not text.isdigit()):
        with suppress(ValueError):
            return float(text)
    if list in accepted or tuple in accepted:
        is_bracketed = text.startswith("[") and text.endswith("]")
        if is_bracketed and not name.endswith("tokens"):  # a token may be spelt like [PAD]
            return parse_yaml(text, name)
        if "," in text or str not in accepted:
            return [part.strip() for part in text.split(",") if part.strip()]
    return text
