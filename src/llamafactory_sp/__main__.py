import sys

from llamafactory_sp.cli.main import main

if __name__ == "__main__":
    sys.exit(main())
