"""Runs the `raykeep` command as `python -m raykeep`."""

import sys

from raykeep.cli.main import main

if __name__ == "__main__":
    sys.exit(main())
