"""Implements `raykeep drill`, which runs a job under faults and reports what differs."""

import json
import os
import shlex
import shutil
import signal
import sys
import time
from argparse import ArgumentParser, Namespace
from collections import Counter
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path

from raykeep.drill.results import Baseline
from raykeep.drill.rounds import FaultResult, Round, RoundRunner
from raykeep.drill.schedule import KINDS, schedule
from raykeep.drill.trial import DrillJob, Trial
from raykeep.errors import RaykeepError
from raykeep.redaction.hiding import redact
from raykeep.store.launching import read_trainings
from raykeep.supervisor import descendants
from raykeep.util import disk

_TRAINERS_TIMES = "timing_*", "timing/*", "perf/*", "*/perf/*"


def drill(arguments: Namespace) -> int:
    job, kinds = _job(arguments), _kinds(arguments.kinds)
    home = _home(arguments.dir)

    def say(text: str) -> None:
        print(redact(text), file=sys.stderr if arguments.json else sys.stdout, flush=True)

    descendants.adopt_orphans()
    for number in (signal.SIGTERM, signal.SIGHUP):  # so that the job is ended on the way out
        if signal.getsignal(number) != signal.SIG_IGN:
            signal.signal(number, signal.default_int_handler)
    baseline = _baseline(job, home, arguments.ignore)
    say(f"undisturbed: {baseline.steps} steps in {baseline.seconds:.0f} s")
    mistakes, rounds = list(baseline.mistakes()), []
    for mistake in mistakes:
        say(f"note: {mistake}")
    for seed in range(arguments.seed, arguments.seed + arguments.rounds):
        faults = schedule(seed, arguments.faults, baseline.steps, baseline.actors, kinds)
        say(f"seed {seed}: {len(faults)} fault{'s' * (len(faults) != 1)}")
        trial, passed = Trial(job, home / f"seed-{seed}"), False
        try:
            rounds.append(RoundRunner(trial, baseline, lambda r: say(_line(r))).run(seed, faults))
            passed = _passed(rounds[-1])
        finally:
            trial.close(keep_rays_logs=not passed)
        for problem in rounds[-1].problems or ["the results are the same"]:
            say(f"  {'PROBLEM ' * bool(rounds[-1].problems)}{problem}")
        if passed:
            shutil.rmtree(trial.folder.path)
        else:
            say(f"  its folder is {trial.folder.path}. Again: {_again(arguments, seed)}")
    if ok := all(map(_passed, rounds)):
        shutil.rmtree(home)
    if arguments.json:
        report = {"ok": ok, "mistakes": mistakes, "rounds": list(map(asdict, rounds))}
        print(json.dumps(redact(report), indent=2))
    verdicts = Counter(result.verdict for each in rounds for result in each.results)
    counts = ", ".join(f"{count} {verdict}" for verdict, count in verdicts.most_common())
    lost = sum(result.seconds_lost for each in rounds for result in each.results)
    say(f"{'PASSED' if ok else 'FAILED'}. Faults: {counts or 'none'}; {lost:.0f} s lost")
    return 0 if ok else 1


def _job(arguments: Namespace) -> DrillJob:
    command = arguments.words
    if bool(arguments.config) == bool(command):
        raise RaykeepError("drill takes a config, or a command: raykeep drill -- python train.py")
    if arguments.config == "verl":
        return DrillJob(arguments.overrides, "verl")
    for at in range(len(command) - 1):
        if Path(command[at]).name == "raykeep" and command[at + 1] == "verl":
            parser = ArgumentParser(allow_abbrev=False)
            parser.add_argument("--dir")  # a drill has folders of its own
            return DrillJob(parser.parse_known_args(command[at + 2 :])[1], "verl")
        if Path(command[at]).name == "raykeep" and command[at + 1] == "launch" and "--" in command:
            return DrillJob(command[command.index("--") + 1 :], "command")
    if command:
        return DrillJob(command, "command")
    if arguments.config.endswith(".py"):
        raise RaykeepError(f"a script goes after two dashes: drill -- python {arguments.config}")
    return DrillJob([arguments.config, *arguments.overrides], "config")


def _kinds(given: str | None) -> list[str]:
    kinds = [each.strip() for each in given.split(",")] if given is not None else list(KINDS)
    if unknown := [each for each in kinds if each not in KINDS]:
        raise RaykeepError(f"there is no fault {unknown[0]!r}; known: {', '.join(KINDS)}")
    return kinds


def _home(given: str | None) -> Path:
    name = f"drill-{time.strftime('%Y%m%d-%H%M%S')}-{os.getpid()}"
    home = (disk.local_path(given or "runs") / name).resolve()
    try:
        home.mkdir(mode=0o700, parents=True)
    except OSError as error:
        raise RaykeepError(f"cannot make {home}: {error.strerror}") from error
    return home


def _baseline(job: DrillJob, home: Path, ignored: Sequence[str]) -> Baseline:
    trial, began = Trial(job, home / "undisturbed"), time.monotonic()
    try:
        trial.start(restarts=0)
        code = trial.process.wait()
        if any(each.has_ranks for each in read_trainings(trial.folder.supervised)):
            raise RaykeepError(
                "a drill needs the level Actors, and the Hugging Face Trainer has the level Steps. "
                "To try a death, run the command under `raykeep launch` and kill one of its ranks"
            )
        if code:
            raise RaykeepError(
                f"with no fault, the job ends with exit status {code}:\n{trial.last_words()}"
            )
        is_a_trainers = any(map(read_trainings, (trial.folder.run, trial.folder.supervised)))
        ignored = [*ignored, *_TRAINERS_TIMES * is_a_trainers]
        baseline = Baseline.of(trial, time.monotonic() - began, ignored)
    finally:
        trial.close(keep_rays_logs=False)
    if baseline.steps < 2 or not baseline.actors:
        raise RaykeepError(
            "a drill needs a job with a kept actor and at least two `run.steps`; this one had "
            f"{len(baseline.actors)} and {baseline.steps}. Its output is in {trial.folder.output}"
        )
    return baseline


def _passed(round_: Round) -> bool:
    return not round_.problems and all(each.verdict != "wrong" for each in round_.results)


def _line(result: FaultResult) -> str:
    said = f"{' and '.join(result.causes) or 'nothing'} for {result.true_cause}"
    outcome = {
        "right": f"{result.true_cause}, {result.seconds_lost:.1f} s lost",
        "undecided": f"{said}, {result.seconds_lost:.1f} s lost",
        "wrong": f"WRONG: {said}",
    }.get(result.verdict, result.verdict)
    return f"  step {result.fault.step:<5} {result.fault!s:<44} {outcome}" + (
        f" ({result.note})" * bool(result.note)
    )


def _again(arguments: Namespace, seed: int) -> str:
    flags = [f"--seed={seed}", f"--faults={arguments.faults}"]
    flags += [f"--kinds={arguments.kinds}"] * bool(arguments.kinds)
    flags += [f"--ignore={name}" for name in arguments.ignore]
    job = ["--", *arguments.words] if arguments.words else [arguments.config, *arguments.overrides]
    return shlex.join(["raykeep", "drill", *flags, *job])
