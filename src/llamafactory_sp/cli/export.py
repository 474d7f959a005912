"""`llamafactory-sp export`."""

from llamafactory_sp.cli.train import read_options
from llamafactory_sp.tools.export import export


def main(arguments: list[str]) -> int:
    export(read_options(arguments))
    return 0
