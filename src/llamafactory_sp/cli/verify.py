"""`llamafactory-sp verify` takes one step of the user's own config, sharded and in stock transformers."""

from llamafactory_sp.cli.flags import read_arguments
from llamafactory_sp.distributed.placement import launched_local_rank
from llamafactory_sp.errors import UserError
from llamafactory_sp.tools.verify.step import verify


def main(arguments: list[str]) -> int:
    flags, options = read_arguments("verify", arguments)
    comparison = verify(options, tiny=flags.tiny, max_tokens=flags.max_tokens)
    if launched_local_rank() == 0:
        print(*comparison.lines(), sep="\n", flush=True)
    if not comparison.matches:
        raise UserError("The sharded step differs from stock transformers. Do not train this way. Please report it.")
    return 0
