"""The `llamafactory-sp` command."""

import io
import os
import sys
from collections.abc import Sequence
from importlib import import_module

from llamafactory_sp import __version__
from llamafactory_sp.errors import MISTAKE, nearest_hint

_COMMANDS = {
    "train": "Train and evaluate, starting the ranks unless a launcher already has.",
    "inspect": "Show what `train` would do with the data, without loading weights. --dump FILE writes the samples.",
    "verify": "Compare one sharded step with stock transformers. --tiny uses a few random layers, and no weights.",
    "export": "Merge adapters into their base model, and save a plain model folder.",
    "env": "Print versions, devices, and the kernels that work on them.",
}
_RUN_ON_RANKS = ("train", "verify")
_USAGE = "usage: llamafactory-sp COMMAND [CONFIG.yaml] [--option value ...] [option=value ...]"


def main(arguments: Sequence[str] | None = None, *, may_launch: bool = True) -> int:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # a locale may lack the characters of samples and plots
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
        return MISTAKE
    elif "--help" in rest or "-h" in rest:
        from llamafactory_sp.config.reference import help_text

        print(_USAGE.replace("COMMAND", command), _COMMANDS[command], help_text(), sep="\n\n")
    else:
        return _run(command, rest, may_launch)
    return 0


def _run(command: str, arguments: list[str], may_launch: bool) -> int:
    from llamafactory_sp.cli.outcome import run_and_report

    def work() -> int:
        module = import_module(f"llamafactory_sp.cli.{command}")
        if may_launch and "RANK" not in os.environ and command in _RUN_ON_RANKS:
            from llamafactory_sp.cli.launch import launch

            if (status := launch(command, arguments, module.read_options)) is not None:
                return status
        return module.main(arguments)

    return run_and_report(work)
