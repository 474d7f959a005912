"""The script to hand to torchrun. Python puts this folder on its path, so the package need not be installed."""

import sys

from llamafactory_sp.cli.main import main

if __name__ == "__main__":
    sys.exit(main(["train", *sys.argv[1:]], may_launch=False))
