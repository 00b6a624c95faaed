"""`raykeep COMMAND`."""

import argparse
import sys
from collections.abc import Sequence

from raykeep.errors import RaykeepError


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("raykeep", description="Keeps RL fine-tuning jobs alive.")
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    run = commands.add_parser("run", help="train, or go on training")
    run.add_argument("config", metavar="CONFIG", help="a YAML file, such as conf/grpo.yaml")
    run.add_argument("overrides", metavar="key=value", nargs="*", default=[])
    status = commands.add_parser("status", help="show a run's state, actors and incidents")
    status.add_argument("run", metavar="RUN", help="the run folder")
    status.add_argument("--json", action="store_true", help="print one JSON document")
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    arguments = _parser().parse_args(argv)
    try:
        if arguments.command == "run":
            from raykeep.cli.train import train

            train(arguments.config, arguments.overrides)
        else:
            from raykeep.cli.status import show_status

            show_status(arguments.run, as_json=arguments.json)
    except RaykeepError as error:
        # One that was raised in an actor arrives wrapped in that actor's traceback.
        cause = getattr(error, "cause", None)
        print(f"raykeep: {cause if isinstance(cause, RaykeepError) else error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        print("raykeep: interrupted; the same command goes on from here", file=sys.stderr)
        return 130
    return 0
