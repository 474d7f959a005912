"""The `llamafactory-sp` command."""

import sys
from collections.abc import Sequence
from datetime import timedelta
from importlib import import_module

from llamafactory_sp import __version__
from llamafactory_sp.errors import UserError, nearest_hint

_COMMANDS = {
    "train": "Train and evaluate.",
    "inspect": "Show what `train` would do with the data, without loading weights. --dump FILE writes the samples.",
}
_USAGE = "usage: llamafactory-sp COMMAND [CONFIG.yaml] [--option value ...] [option=value ...]"
_MISTAKE = 2


def main(arguments: Sequence[str] | None = None) -> int:
    command, *rest = (sys.argv[1:] if arguments is None else arguments) or ["--help"]
    if command in ("version", "--version"):
        print(__version__)
    elif command in ("help", "-h", "--help"):
        print(_USAGE, "", *(f"  {name:8} {summary}" for name, summary in _COMMANDS.items()), sep="\n")
        print("\n`llamafactory-sp COMMAND --help` lists the options.")
    elif command not in _COMMANDS:
        print(
            f"Error: {command} is not a command. Use {', '.join(_COMMANDS)}.{nearest_hint(command, _COMMANDS)}",
            file=sys.stderr,
        )
        return _MISTAKE
    elif "--help" in rest or "-h" in rest:
        from llamafactory_sp.config.reference import help_text

        print(_USAGE.replace("COMMAND", command), _COMMANDS[command], help_text(), sep="\n\n")
    else:
        return _run(command, rest)
    return 0


def _run(command: str, arguments: list[str]) -> int:
    from llamafactory_sp.sharding.world import launched_local_rank, leave_world, meet_other_ranks
    from llamafactory_sp.training.console import printable, set_up_logging

    set_up_logging()
    try:
        status = import_module(f"llamafactory_sp.cli.{command}").main(arguments)
    except UserError as error:
        message, status = f"Error: {printable(str(error))}", _MISTAKE
        speaks = launched_local_rank() == 0
        if speaks:
            print(message, file=sys.stderr, flush=True)
        # A launcher kills every rank once one exits, so none may leave before the message is out.
        if not meet_other_ranks(timedelta(seconds=60)) and not speaks:
            print(message, file=sys.stderr, flush=True)
    leave_world()
    return status
