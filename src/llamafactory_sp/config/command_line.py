"""Turning a command line of files, flags and overrides into one mapping."""

import re
from collections import deque
from collections.abc import Mapping, Sequence
from pathlib import Path

from llamafactory_sp.config.files import read_config
from llamafactory_sp.config.parsing import TYPES
from llamafactory_sp.config.upstream import RENAMED
from llamafactory_sp.config.values import as_boolean, kinds
from llamafactory_sp.errors import UserError

_CONFIG_SUFFIXES = (".yaml", ".yml", ".json")
_OVERRIDE = re.compile(r"[A-Za-z_][\w-]*=")
_MAY_STAND_BARE = ("deepspeed", "fsdp", "fused_kernels")


def read_command_line(arguments: Sequence[str], own_flags: Mapping[str, object] | None = None) -> dict[str, object]:
    """Later files win over earlier ones, and flags and overrides win over all files, wherever they stand.

    `own_flags` gives the flags of the command itself, with their types.
    """
    types = TYPES | dict(own_flags or {})
    from_files: dict[str, object] = {}
    from_flags: dict[str, object] = {}
    pending = deque(arguments)
    while pending:
        argument = pending.popleft()
        if _OVERRIDE.match(argument.removeprefix("--")):
            name, value = argument.removeprefix("--").split("=", 1)
            from_flags[name.replace("-", "_")] = None if value in ("null", "~") else value
        elif argument.startswith("--"):
            from_flags |= _read_flag(argument[2:].replace("-", "_"), pending, types)
        elif argument.lower().endswith(_CONFIG_SUFFIXES):
            from_files |= _current_names(read_config(Path(argument)))
        else:
            raise UserError(f"{argument!r} is neither a .yaml or .json file, a --flag, nor an option=value.")
    return from_files | _current_names(from_flags)


def _current_names(values: dict[str, object]) -> dict[str, object]:
    # So that an old name on the command line still beats the new one in a file.
    return {name if RENAMED.get(name) in values else RENAMED.get(name, name): value for name, value in values.items()}


def _read_flag(name: str, pending: deque[str], types: dict[str, object]) -> dict[str, object]:
    if name not in types and name.startswith("no_") and types.get(name[3:]) in (bool, bool | None):
        return {name[3:]: False}
    accepted = kinds(types.get(name, bool | str))
    has_value = bool(pending) and not pending[0].startswith("--")
    if bool in accepted:
        if has_value and (as_boolean(pending[0]) is not None or (str in accepted and _is_plain_word(pending[0]))):
            return {name: pending.popleft()}
        return {name: True}
    if not has_value:
        if name in _MAY_STAND_BARE:
            return {name: True}
        raise UserError(f"--{name} needs a value.")
    values = [pending.popleft()]
    while accepted.keys() & {list, tuple} and pending and _is_plain_word(pending[0]):
        values.append(pending.popleft())
    return {name: values if len(values) > 1 else None if values[0] == "null" else values[0]}


def _is_plain_word(argument: str) -> bool:
    return not (argument.startswith("--") or _OVERRIDE.match(argument) or argument.lower().endswith(_CONFIG_SUFFIXES))
