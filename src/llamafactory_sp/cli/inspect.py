"""`llamafactory-sp inspect`."""

from pathlib import Path

from llamafactory_sp.cli.commands import COMMANDS
from llamafactory_sp.config.command_line import read_command_line
from llamafactory_sp.tools.inspect import inspect
from llamafactory_sp.training.options import parse_options


def main(arguments: list[str]) -> int:
    raw = read_command_line(arguments, COMMANDS["inspect"].flag_types)
    dump = raw.pop("dump", None)
    inspect(parse_options(raw), Path(str(dump)) if dump else None)
    return 0
