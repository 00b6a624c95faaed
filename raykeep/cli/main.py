"""`raykeep COMMAND`."""

import argparse
import sys
from collections.abc import Sequence

from raykeep.checkpoint.staging import DEFAULT_BUDGET, DEFAULT_SHARD_SIZE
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
    explain = commands.add_parser("explain", help="say why a run, or the job behind a log, died")
    explain.add_argument(
        "sources", metavar="RUN|LOG|-", nargs="+", help="a run folder; or logs, which may be .gz"
    )
    explain.add_argument("--json", action="store_true", help="print one JSON document")
    verify = commands.add_parser("verify", help="check every checksum")
    verify.add_argument("path", metavar="PATH", help="a run folder, a checkpoint or an export")
    verify.add_argument("--json", action="store_true", help="print one JSON document")
    export = commands.add_parser("export", help="write a Hugging Face model folder")
    export.add_argument("source", metavar="RUN", help="a run folder or a checkpoint")
    export.add_argument("out", metavar="OUT", help="the folder to write")
    export.add_argument("--base", metavar="MODEL", help="has the config and the tokenizer")
    export.add_argument("--actor", help="whose weights (default: policy, or the only actor)")
    export.add_argument("--key", help="where in the state the weights are (default: model)")
    export.add_argument("--dtype", help="float16, bfloat16, float32 or float64")
    export.add_argument(
        "--budget", default=DEFAULT_BUDGET, help="host memory (default: %(default)s)"
    )
    export.add_argument("--shard-size", default=DEFAULT_SHARD_SIZE, help="(default: %(default)s)")
    return parser


def _dispatch(arguments: argparse.Namespace) -> int:
    match arguments.command:
        case "run":
            from raykeep.cli.train import train

            train(arguments.config, arguments.overrides)
        case "status":
            from raykeep.cli.status import show_status

            show_status(arguments.run, as_json=arguments.json)
        case "explain":
            from raykeep.cli.explain import explain

            explain(arguments.sources, as_json=arguments.json)
        case "verify":
            from raykeep.cli.verify import verify

            return 0 if verify(arguments.path, as_json=arguments.json) else 1
        case "export":
            from raykeep.cli.export import export

            export(arguments)
    return 0


def main(argv: Sequence[str] | None = None) -> int:
    arguments = _parser().parse_args(argv)
    try:
        return _dispatch(arguments)
    except RaykeepError as error:
        # One that was raised in an actor arrives wrapped in that actor's traceback.
        cause = getattr(error, "cause", None)
        print(f"raykeep: {cause if isinstance(cause, RaykeepError) else error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        print("raykeep: interrupted", file=sys.stderr)
        return 130
