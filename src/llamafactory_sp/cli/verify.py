"""`llamafactory-sp verify`: one step of the user's own config, sharded and in stock transformers."""

from llamafactory_sp.cli.commands import COMMANDS
from llamafactory_sp.config.command_line import read_command_line
from llamafactory_sp.config.options import Options
from llamafactory_sp.config.values import read_value
from llamafactory_sp.distributed.placement import launched_local_rank
from llamafactory_sp.errors import UserError
from llamafactory_sp.tools.verify.step import verify
from llamafactory_sp.training.options import parse_options

_FLAGS = COMMANDS["verify"].flag_types


def read_options(arguments: list[str]) -> Options:
    raw = read_command_line(arguments, _FLAGS)
    return parse_options({name: value for name, value in raw.items() if name not in _FLAGS})


def main(arguments: list[str]) -> int:
    raw = {name: flag.default for name, flag in COMMANDS["verify"].flags.items()} | read_command_line(arguments, _FLAGS)
    tiny, max_tokens = (read_value(name, raw[name], kind) for name, kind in _FLAGS.items())
    if max_tokens < 16:
        raise UserError(f"--max_tokens {max_tokens} must be at least 16.")
    comparison = verify(read_options(arguments), tiny=tiny, max_tokens=max_tokens)
    if launched_local_rank() == 0:
        print(*comparison.lines(), sep="\n", flush=True)
    if not comparison.matches:
        raise UserError("The sharded step differs from stock transformers. Do not train this way. Please report it.")
    return 0
