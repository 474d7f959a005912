"""The `llamafactory-sp` command."""

import io
import sys
from collections.abc import Sequence
from importlib import import_module

from llamafactory_sp import __version__
from llamafactory_sp.cli.commands import COMMANDS, USAGE, command_help
from llamafactory_sp.errors import MISTAKE, nearest_hint

_RUN_ON_RANKS = ("train", "verify", "needle", "score")


def main(arguments: Sequence[str] | None = None, *, may_launch: bool = True) -> int:
    """Run a command line and return its exit status. Unless `may_launch` is set, no other ranks are started."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        # A locale may lack the characters of samples and plots, and a scheduler's pipe would hold lines back for hours.
        sys.stdout.reconfigure(errors="backslashreplace", line_buffering=True)
    if arguments is None:
        arguments = sys.argv[1:]
    command, *rest = arguments or ["--help"]
    if command in ("version", "--version"):
        print(__version__)
    elif command in ("help", "-h", "--help"):
        print(f"{USAGE}\n")
        for name, declared in COMMANDS.items():
            print(f"  {name:8} {declared.summary}")
        print("\n`llamafactory-sp COMMAND --help` lists its options.")
    elif command not in COMMANDS:
        print(
            f"Error: {command} is not a command. Use {', '.join(COMMANDS)}.{nearest_hint(command, COMMANDS)}",
            file=sys.stderr,
        )
        return MISTAKE
    elif "--help" in rest or "-h" in rest:
        print(command_help(command))
    else:
        return _run(command, rest, may_launch)
    return 0


def _run(command: str, arguments: list[str], may_launch: bool) -> int:
    # These import torch, which `--help` should not wait for.
    from llamafactory_sp.cli.outcome import run_and_report
    from llamafactory_sp.distributed.placement import become_rank, may_start_ranks

    def work() -> int:
        module = import_module(f"llamafactory_sp.cli.{command}")
        if command in _RUN_ON_RANKS and may_launch and may_start_ranks():
            from llamafactory_sp.cli.launch import launch

            status = launch(command, arguments)
            if status is not None:
                return status
        elif command in _RUN_ON_RANKS:
            become_rank()  # now, so that only one rank of a machine reports a mistake in the options
        return module.main(arguments)

    return run_and_report(work)
