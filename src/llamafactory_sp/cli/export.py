"""`llamafactory-sp export`."""

from llamafactory_sp.cli.flags import read_arguments
from llamafactory_sp.tools.export import export


def main(arguments: list[str]) -> int:
    export(read_arguments("export", arguments)[1])
    return 0
