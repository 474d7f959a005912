"""`llamafactory-sp score`."""

from pathlib import Path

from llamafactory_sp.cli.flags import read_arguments
from llamafactory_sp.errors import UserError
from llamafactory_sp.tools.score.run import score


def main(arguments: list[str]) -> int:
    flags, options = read_arguments("score", arguments)
    if not flags.output:
        raise UserError("--output is missing. Name the file for the lines, such as scores.jsonl.")
    score(options, Path(flags.output).expanduser(), per_token=flags.per_token)
    return 0
