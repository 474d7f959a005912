"""`llamafactory-sp train`."""

from llamafactory_sp.cli.flags import read_arguments
from llamafactory_sp.training.run import run


def main(arguments: list[str]) -> int:
    run(read_arguments("train", arguments)[1])
    return 0
