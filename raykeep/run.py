"""Runs `raykeep run` as `python -m raykeep.run`."""

import sys

from raykeep.cli.main import main

if __name__ == "__main__":
    sys.exit(main(["run", *sys.argv[1:]]))
