"""`llamafactory-sp train`."""

from llamafactory_sp.config.command_line import read_command_line
from llamafactory_sp.config.options import Options
from llamafactory_sp.training.options import parse_options
from llamafactory_sp.training.run import run


def read_options(arguments: list[str]) -> Options:
    return parse_options(read_command_line(arguments))


def main(arguments: list[str]) -> int:
    run(read_options(arguments))
    return 0
