"""Turn a command line of config files, flags and overrides into one mapping."""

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
    """Return the values by option name, not yet checked.

    Later files win over earlier ones, and flags and overrides win over all files, wherever they stand.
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
    """Replace old option names, so that an old name on the command line still beats the new one in a file."""
    renamed = {}
    for name, value in values.items():
        # If both names are given, both stay, and `read_options` checks that they agree.
        if name in RENAMED and RENAMED[name] not in values:
            name = RENAMED[name]
        renamed[name] = value
    return renamed


def _read_flag(name: str, pending: deque[str], types: dict[str, object]) -> dict[str, object]:
    """Take the flag's values, if it has any, from the front of `pending`. Return the option that it sets."""
    if name not in types and name.startswith("no_"):
        negated = name.removeprefix("no_")
        if types.get(negated) in (bool, bool | None):
            return {negated: False}

    accepted = kinds(types.get(name, bool | str))
    if not pending or pending[0].startswith("--"):
        if bool in accepted or name in _MAY_STAND_BARE:
            return {name: True}
        raise UserError(f"--{name} needs a value.")

    if bool in accepted:
        # What follows a switch may be its value, or else a config file or an override.
        is_boolean = as_boolean(pending[0]) is not None
        is_text = str in accepted and _is_plain_word(pending[0])
        if is_boolean or is_text:
            return {name: pending.popleft()}
        return {name: True}

    values = [pending.popleft()]
    takes_list = list in accepted or tuple in accepted
    while takes_list and pending and _is_plain_word(pending[0]):
        values.append(pending.popleft())
    if len(values) > 1:
        return {name: values}
    return {name: None if values[0] == "null" else values[0]}


def _is_plain_word(argument: str) -> bool:
    """Return whether the argument is neither a flag, an override nor a config file."""
    return not (argument.startswith("--") or _OVERRIDE.match(argument) or argument.lower().endswith(_CONFIG_SUFFIXES))
