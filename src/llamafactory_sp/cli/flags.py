"""Separate a command's own flags from the options."""

from types import SimpleNamespace

from llamafactory_sp.cli.commands import COMMANDS
from llamafactory_sp.config.command_line import read_command_line
from llamafactory_sp.config.options import Options
from llamafactory_sp.config.values import read_value
from llamafactory_sp.training.options import parse_options


def read_arguments(command: str, arguments: list[str]) -> tuple[SimpleNamespace, Options]:
    """Return the command's flags and the options. A flag that is not given has its default."""
    declared = COMMANDS[command].flags
    raw = read_command_line(arguments, {name: flag.kind for name, flag in declared.items()})
    flags = {}
    for name, flag in declared.items():
        value = raw.pop(name, None)
        if value in (None, ""):
            flags[name] = flag.default
        else:
            flags[name] = read_value(name, value, flag.kind)
    return SimpleNamespace(**flags), parse_options(raw)
