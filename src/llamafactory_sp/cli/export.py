"""`llamafactory-sp export`."""

from llamafactory_sp.cli.flags import read_arguments
from llamafactory_sp.tools.export import export
from llamafactory_sp.training.reporting.noise import quiet_libraries


def main(arguments: list[str]) -> int:
    _, options = read_arguments("export", arguments)
    with quiet_libraries(shows_bars=not options.trainer.disable_tqdm):
        export(options)
    return 0
