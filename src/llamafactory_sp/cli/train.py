"""`llamafactory-sp train`."""

from llamafactory_sp.cli.flags import read_arguments
from llamafactory_sp.training.run import run


def main(arguments: list[str]) -> int:
    _, options = read_arguments("train", arguments)
    run(options)
    return 0
