"""Reading a value, typed or still text, as the type that its option declares."""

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
_KINDS: dict[object, str] = {bool: "true or false", int: "a whole number", float: "a number", dict: "a mapping"}
_BOUNDS = {"ge": "at least", "gt": "above", "le": "at most", "lt": "below"}


def as_boolean(value: object) -> bool | None:
    """Of true, yes, on, 1 and their like."""
    with suppress(ValidationError):
        return TypeAdapter(bool).validate_python(str(value).strip())
    return None


def kinds(declared: object) -> dict[object, tuple[object, ...]]:
    """The members of a union but None, each with its arguments."""
    origin, arguments = get_origin(declared), get_args(declared)
    if origin in (Annotated, Union, types.UnionType):
        members = arguments[:1] if origin is Annotated else arguments
        return {kind: of_kind for member in members for kind, of_kind in kinds(member).items()}
    return {} if declared is types.NoneType else {origin or declared: arguments}


def read_value(name: str, value: object, declared: Any) -> Any:
    accepted = kinds(declared)
    enums = [choice.value for kind in accepted if isinstance(kind, type) and issubclass(kind, Enum) for choice in kind]
    is_mapping = dict in accepted and (isinstance(value, Mapping) or str(value).lstrip().startswith("{"))
    if not is_mapping and (choices := [choice for choice in accepted.get(Literal, enums) if isinstance(choice, str)]):
        return _read_choice(name, str(_as_text(value)), choices)
    try:
        result = TypeAdapter(declared, config=_SETTINGS).validate_python(_from_text(name, _as_text(value), accepted))
    except ValidationError as error:
        for bound, limit in error.errors()[0].get("ctx", {}).items():
            if bound in _BOUNDS:
                raise UserError(f"{name}={value} must be {_BOUNDS[bound]} {limit:.0f}.") from None
    else:
        if isinstance(result, int) and abs(result) > MAX_INTEGER:
            raise UserError(f"{name}={value} does not fit in 64 bits. Use a smaller number.")
        return result
    expected = " or ".join(sorted({_described(kind, arguments) for kind, arguments in accepted.items()}))
    raise UserError(f"{name} must be {expected}, not {value!r}.")


def _described(kind: object, arguments: tuple[object, ...]) -> str:
    if kind in _KINDS or kind is str:
        return _KINDS.get(kind, "text")
    members = kinds(arguments[0]) if arguments else {}
    return "a list of whole numbers" if int in members else "a list of numbers" if float in members else "a list"


def _read_choice(name: str, value: str, choices: list[str]) -> str:
    text = value.strip().lower()
    if (truth := as_boolean(text)) is not None:  # YAML reads no, off and false alike
        text = next((choice for choice in choices if as_boolean(choice) is truth), text)
    if text not in choices:
        raise UserError(f"{name}={value} is not available. Use {', '.join(choices)}.{nearest_hint(text, choices)}")
    return text


def _as_text(value: object) -> object:
    """So that a value means the same in Python, in a file and on the command line."""
    value = value.value if isinstance(value, Enum) else os.fspath(value) if isinstance(value, os.PathLike) else value
    return str(value) if isinstance(value, Number) else sorted(value, key=str) if isinstance(value, Set) else value


def _from_text(name: str, value: object, accepted: Mapping[object, object]) -> object:
    """The spellings that pydantic does not know: inline YAML, commas, and 1e5 for a whole number."""
    if isinstance(value, str):
        if dict in accepted and value.lstrip().startswith("{"):
            return parse_yaml(value, name)
        if bool in accepted and (truth := as_boolean(value)) is not None:
            return truth
        if float in accepted or (int in accepted and not value.isdigit()):
            with suppress(ValueError):
                return float(value)
        if list in accepted or tuple in accepted:
            if value.startswith("[") and value.endswith("]") and not name.endswith("tokens"):
                value = parse_yaml(value, name)
            elif "," in value or str not in accepted:
                value = [part.strip() for part in value.split(",") if part.strip()]
    return list(map(_as_text, value)) if isinstance(value, list | tuple) else value
