"""Parses the command line, and runs the command."""

import argparse
import math
import pkgutil
import sys
from collections.abc import Sequence
from typing import Any

from raykeep.checkpoint.staging import DEFAULT_BUDGET, DEFAULT_SHARD_SIZE
from raykeep.cli.exiting import run_command
from raykeep.store.supervision import DEFAULT_GRACE
from raykeep.util.log import ignoring

_TAKING_A_COMMAND = "launch", "doctor", "drill"


def _seconds(text: str) -> float:
    with ignoring(ValueError):
        if 0 <= float(text) < math.inf:
            return float(text)
    raise argparse.ArgumentTypeError(f"{text!r} is not a number of seconds")


def _duration(text: str) -> float:
    if seconds := _seconds(text):
        return seconds
    raise argparse.ArgumentTypeError(f"{text!r} is not a number of seconds above 0")


def _count(text: str) -> int:
    if not text.isdecimal():
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number from 0")
    return int(text)


def _add_supervision(command: argparse.ArgumentParser, restarts: int) -> None:
    command.add_argument("--detach", action="store_true", help="return at once")
    command.add_argument(
        "--grace",
        type=_seconds,
        default=DEFAULT_GRACE,
        metavar="SECONDS",
        help=f"in which to stop when asked (default: {DEFAULT_GRACE:g})",
    )
    command.add_argument(
        "--restarts", type=_count, default=restarts, metavar="N", help="(default: %(default)s)"
    )
    command.add_argument(
        "--no-trace", dest="trace", action="store_false", help="leave ptrace to a debugger"
    )
    command.add_argument(
        "--alert",
        action="append",
        default=[],
        metavar="URL",
        help="of Apprise, to be told at (default: those in RAYKEEP_ALERTS)",
    )


def _add_run_options(command: argparse.ArgumentParser) -> None:
    command.add_argument(
        "--allow-change", action="store_true", help="go on with other settings, data or rewards"
    )
    command.add_argument(
        "--local-dir",
        metavar="DIR",
        help="on each node's own disk, for the fast tier when memory is short",
    )


def _add_guards_options(command: argparse.ArgumentParser) -> None:
    command.add_argument("--checkpoints", metavar="GLOB", help="matches each of its checkpoints")
    command.add_argument(
        "--resume-with", metavar="ARGS", help="added to go on, with {} for the newest of those"
    )
    command.add_argument(
        "--stall",
        type=_duration,
        metavar="SECONDS",
        help="without progress, after which it has hung",
    )
    command.add_argument(
        "--restart-on",
        action="append",
        metavar="CAUSE,...",
        help="such as default,gpu_oom (default: those that another start may mend)",
    )


def _add_launchs_options(command: argparse.ArgumentParser) -> None:
    _add_supervision(command, restarts=10)
    command.set_defaults(grace=None)  # which depends on the level
    _add_run_options(command)
    command.add_argument("--budget", help=f"host memory for a save (default: {DEFAULT_BUDGET})")
    _add_guards_options(command)


def _add_step(command: argparse.ArgumentParser, default: str) -> None:
    command.add_argument(
        "--step", metavar="N|NAME", type=str.strip, help=f"of a snapshot (default: {default})"
    )


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("raykeep", description="Keeps RL fine-tuning jobs alive.")
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")

    def add(name: str, function: str, **options: Any) -> argparse.ArgumentParser:
        """Add a command. Its function takes the parsed arguments, and may return an exit status."""
        command = commands.add_parser(name, **options)
        command.set_defaults(function=f"raykeep.cli.{function}")
        return command

    run = add("run", "train:train", help="train, or go on training")
    run.add_argument("config", metavar="CONFIG", help="a YAML file, such as conf/grpo.yaml")
    run.add_argument("overrides", metavar="key=value", nargs="*", default=[])
    _add_supervision(run, restarts=10)
    run.add_argument("--force", action="store_true", help="start in spite of doctor's problems")
    _add_run_options(run)
    launch = add(
        "launch",
        "launch:launch",
        help="run your own command, with its trainer kept",
        usage="raykeep launch [--dir RUN] [options] [key=value ...] -- COMMAND...",
        allow_abbrev=False,
    )
    launch.add_argument(
        "overrides", metavar="key=value", nargs="*", default=[], help="snapshots.*, divergence.*"
    )
    launch.add_argument(
        "--dir", metavar="RUN", help="the run folder (default: runs/launch-DATE-TIME-PID)"
    )
    _add_launchs_options(launch)
    guard = add("guard", "guard:guard", help="protect and diagnose any command")
    guard.add_argument("--dir", help="for its log and records (default: runs/guard-DATE-TIME-PID)")
    _add_supervision(guard, restarts=0)
    _add_guards_options(guard)
    guard.add_argument("words", metavar="-- COMMAND", nargs=argparse.REMAINDER)
    verl = add(
        "verl",
        "verl:verl",
        help="run verl's PPO trainer, kept",
        usage="raykeep verl --dir RUN [options] [verl's overrides]",
        allow_abbrev=False,
    )
    verl.add_argument("--dir", metavar="RUN", required=True, help="the run folder")
    _add_launchs_options(verl)
    rollback = add("rollback", "steer:roll_back", help="take a run back to a snapshot")
    rollback.add_argument("run", metavar="RUN", help="the run folder")
    _add_step(rollback, "the last healthy one")
    fork = add("fork", "steer:fork_run", help="start another run from a snapshot")
    fork.add_argument("run", metavar="RUN", help="the run folder")
    fork.add_argument("new", metavar="NEW", help="the new run's folder")
    _add_step(fork, "the last healthy one")
    stop = add("stop", "stop:stop", help="finish the step, and leave the run resumable")
    stop.add_argument("run", metavar="RUN", help="the run folder, or guard's")
    stop.add_argument("--grace", type=_seconds, metavar="SECONDS", help="(default: the run's own)")
    doctor = add(
        "doctor",
        "doctor:doctor",
        help="find what would kill the job before it starts",
        usage="raykeep doctor [--json] [CONFIG [key=value ...] | -- COMMAND...]",
    )
    doctor.add_argument("config", metavar="CONFIG", nargs="?")
    doctor.add_argument("overrides", metavar="key=value", nargs="*", default=[])
    doctor.add_argument("--json", action="store_true", help="print one JSON document")
    status = add("status", "status:show_status", help="show a run's state, actors and incidents")
    status.add_argument("run", metavar="RUN", help="the run folder")
    status.add_argument("--json", action="store_true", help="print one JSON document")
    status.add_argument("-f", "--follow", action="store_true", help="go on until the run ends")
    explain = add("explain", "explain:explain", help="say why a run, or the job behind a log, died")
    explain.add_argument(
        "sources", metavar="RUN|LOG|-", nargs="+", help="a run folder; or logs, which may be .gz"
    )
    explain.add_argument("--json", action="store_true", help="print one JSON document")
    verify = add("verify", "verify:verify", help="check every checksum")
    verify.add_argument("path", metavar="PATH", help="a run folder, a checkpoint or an export")
    verify.add_argument("--json", action="store_true", help="print one JSON document")
    export = add("export", "export:export", help="write a Hugging Face model folder")
    export.add_argument("source", metavar="RUN", help="a run folder or a checkpoint")
    export.add_argument("out", metavar="OUT", help="the folder to write")
    _add_step(export, "the last finished step")
    export.add_argument("--merge", action="store_true", help="add a LoRA adapter into its base")
    export.add_argument(
        "--lora-alpha",
        type=float,
        metavar="A",
        help="of an adapter that was saved without its config",
    )
    export.add_argument("--base", metavar="MODEL", help="has the config and the tokenizer")
    export.add_argument("--actor", help="whose weights (default: policy, or the only actor)")
    export.add_argument("--key", help="where in the state the weights are (default: model)")
    export.add_argument("--dtype", help="float16, bfloat16, float32 or float64")
    export.add_argument(
        "--budget", default=DEFAULT_BUDGET, help="host memory (default: %(default)s)"
    )
    export.add_argument("--shard-size", default=DEFAULT_SHARD_SIZE, help="(default: %(default)s)")
    panel = add("panel", "panel:panel", help="show a run, or a cluster's runs, in a browser")
    panel.add_argument("run", metavar="RUN", nargs="?", help="a run folder; needs no Ray")
    panel.add_argument("--html", metavar="FILE", help="write the page as one file, and exit")
    panel.add_argument("--dashboard", metavar="URL", help="Ray's (default: RAY_ADDRESS's head)")
    panel.add_argument("--host", default="127.0.0.1", help="to listen on (default: %(default)s)")
    panel.add_argument("--port", type=_count, default=0, help="(default: a free one)")
    panel.add_argument(
        "--allow-host", action="append", default=[], metavar="NAME", help="that browsers may use"
    )
    drill = add(
        "drill",
        "drill:drill",
        help="run with injected faults, and compare with an undisturbed run",
        usage="raykeep drill [options] (CONFIG [key=value ...] | verl [overrides] | -- COMMAND...)",
    )
    drill.add_argument("config", metavar="CONFIG", nargs="?")
    drill.add_argument("overrides", metavar="key=value", nargs="*", default=[])
    drill.add_argument("--seed", type=_count, default=0, help="(default: %(default)s)")
    drill.add_argument(
        "--faults", type=_count, default=10, metavar="N", help="in a run (default: %(default)s)"
    )
    drill.add_argument(
        "--rounds", type=_count, default=1, metavar="N", help="runs, with the next seeds"
    )
    drill.add_argument("--kinds", metavar="A,B", help="of fault (default: all)")
    drill.add_argument(
        "--ignore", action="append", default=[], metavar="NAME", help="a value or an attribute"
    )
    drill.add_argument("--dir", help="in which it makes its folder (default: runs)")
    drill.add_argument("--json", action="store_true", help="print one JSON document")
    return parser


def _dispatch(arguments: argparse.Namespace) -> int:
    """Import only the command that is run, as some need Ray or torch."""
    return pkgutil.resolve_name(arguments.function)(arguments) or 0


def main(argv: Sequence[str] | None = None) -> int:
    given = list(sys.argv[1:] if argv is None else argv)
    return run_command(lambda: _dispatch(_parsed(given)))


def _parsed(given: list[str]) -> argparse.Namespace:
    parser = _parser()
    end = given.index("--") if "--" in given and given[0] in _TAKING_A_COMMAND else len(given)
    arguments, rest = parser.parse_known_args(given[:end])
    vars(arguments).setdefault("words", given[end + 1 :])
    if arguments.command == "verl":  # the rest is for Hydra, which has flags of its own
        arguments.words, rest = rest, []
    if arguments.command == "launch" and "--" not in given:
        rest = []  # it says that the dashes are missing
    if rest and ("overrides" not in arguments or any(word.startswith("-") for word in rest)):
        parser.error(f"unrecognized arguments: {' '.join(rest)}")
    if rest:  # overrides that follow a flag
        arguments.overrides += rest
    return arguments
