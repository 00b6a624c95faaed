"""What the checks add to an empty call, and to a step of the default job.

    python scripts/loopback_only.py python -m benchmarks.checks FOLDER [key=value ...]

Empty calls go in turn to actors with the checks and without. A step varies by more than the checks
cost, so there each actor adds up the time that it spends in them.
"""

import argparse
import functools
import json
import statistics
import time
from pathlib import Path

import ray
import torch

import raykeep
from benchmarks.calls import milliseconds
from raykeep.cli import recipe
from raykeep.cli.driver import drive
from raykeep.recipes.roles import clients

ROUNDS, CALLS = 60, 100


def turn_the_checks_off():
    from raykeep.actor.checking import fingerprinter
    from raykeep.actor.running import executor

    fingerprinter.Fingerprinter.after_call = lambda *_, **__: None
    fingerprinter.Fingerprinter.add_digest = lambda *_: None
    executor.CallEffects = lambda *_: None


class Empty(raykeep.KeptActor):
    def __init__(self, layers):
        self.calls = 0
        if layers:
            self.model = torch.nn.Sequential(*(torch.nn.Linear(64, 64) for _ in range(layers)))

    def call(self): ...

    @raykeep.readonly
    def unchecked(self):
        turn_the_checks_off()


def empty_calls(folder):
    with raykeep.start(folder / "calls"):
        for layers in (0, 2, 100):
            checked, unchecked = Empty.remote(layers), Empty.remote(layers)
            ray.get([unchecked.unchecked.remote(), checked.call.remote(), unchecked.call.remote()])
            rounds = [
                [milliseconds(each.call, CALLS) for each in (checked, unchecked)]
                for _ in range(ROUNDS)
            ]
            on, off = (statistics.mean(column) for column in zip(*rounds, strict=True))
            later = [sum(column) for column in zip(*rounds[ROUNDS // 2 :], strict=True)]
            print(
                f"an empty call, {layers} layers: {on:.3f} ms against {off:.3f}, "
                f"{on / off - 1:+.1%}; in the second half {later[0] / later[1] - 1:+.1%}"
            )


def timed(role, log):
    class Timed(role):
        def __init__(self, *args):
            from raykeep.actor.checking import fingerprinter
            from raykeep.actor.saving import save_guard, save_scheduler

            def wrap(owner, name):
                function = getattr(owner, name)

                @functools.wraps(function)
                def with_a_clock(*args, **kwargs):
                    began = time.time()
                    try:
                        return function(*args, **kwargs)
                    finally:
                        with log.open("a") as file:
                            print(json.dumps([began, time.time() - began]), file=file)

                setattr(owner, name, with_a_clock)

            wrap(fingerprinter.UserObject, "fingerprint")
            wrap(fingerprinter.UserObject, "digest")
            wrap(fingerprinter.trees, "changes")
            wrap(save_scheduler, "prove")
            wrap(save_guard.SaveGuard, "arm")
            super().__init__(*args)

    return Timed


def run_timed(folder, overrides, timed):
    """Run the default job with each role wrapped by `timed`. Returns its steps and their log."""
    log = folder / "timed.jsonl"
    for name in ("Policy", "Reference", "Rollout"):
        setattr(clients, name, timed(getattr(clients, name), log))
    drive(recipe.read_config("grpo", [*overrides, f"run_dir={folder / 'grpo'}"]))
    files = folder / "grpo/step-times.jsonl", log
    return [list(map(json.loads, each.read_text().splitlines())) for each in files]


def default_job(folder, overrides):
    steps, spent = run_timed(folder, overrides, timed)
    for name, some in {"all steps": steps, "the first": steps[:1], "the others": steps[1:]}.items():
        began, ended = some[0]["began"], some[-1]["ended"]
        checks = sum(seconds for at, seconds in spent if began <= at < ended)
        print(
            f"{name}: {1000 * checks / len(some):.0f} ms of {(ended - began) / len(some):.2f} s, "
            f"{checks / (ended - began - checks):+.2%}"
        )


def folder_and_overrides():
    parser = argparse.ArgumentParser()
    parser.add_argument("folder", type=Path)
    parser.add_argument("overrides", nargs="*")
    given = parser.parse_args()
    (folder := given.folder.absolute()).mkdir(parents=True)
    return folder, given.overrides


def main():
    folder, overrides = folder_and_overrides()
    empty_calls(folder)
    default_job(folder, overrides)


if __name__ == "__main__":
    main()
