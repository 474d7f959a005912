"""`llamafactory-sp needle`."""

from pathlib import Path

from llamafactory_sp.cli.flags import read_arguments
from llamafactory_sp.errors import UserError
from llamafactory_sp.tools.needle.haystacks import Grid, default_lengths
from llamafactory_sp.tools.needle.scoring import needle


def main(arguments: list[str]) -> int:
    flags, options = read_arguments("needle", arguments)
    lengths = flags.lengths or default_lengths(options.data.cutoff_len)
    grid = Grid(sorted(set(lengths)), sorted(set(flags.depths)), flags.trials)
    if not grid.depths:
        raise UserError("--depths is empty. Give percentages, such as 0,50,100.")
    haystack = Path(flags.haystack).expanduser() if flags.haystack else None
    json_path = Path(flags.json).expanduser() if flags.json else options.trainer.folder / "needle.json"
    needle(options, grid, haystack, json_path)
    return 0
