"""`llamafactory-sp train`."""

from llamafactory_sp.config.command_line import read_command_line
from llamafactory_sp.config.parsing import parse_options
from llamafactory_sp.training.run import run


def main(arguments: list[str]) -> int:
    run(parse_options(read_command_line(arguments)))
    return 0
