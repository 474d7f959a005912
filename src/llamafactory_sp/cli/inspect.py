"""`llamafactory-sp inspect`."""

from pathlib import Path

from llamafactory_sp.cli.flags import read_arguments
from llamafactory_sp.tools.inspect import inspect


def main(arguments: list[str]) -> int:
    flags, options = read_arguments("inspect", arguments)
    inspect(options, Path(flags.dump) if flags.dump else None)
    return 0
