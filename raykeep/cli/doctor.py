"""Implements `raykeep doctor`, which finds what would kill a job before it starts."""

import io
import json
import sys
from argparse import Namespace
from dataclasses import asdict
from pathlib import Path
from typing import Any

from raykeep.cli.doctor_command import check_command
from raykeep.diagnose.log_lines import printable
from raykeep.errors import RaykeepError
from raykeep.redaction.hiding import redact
from raykeep.supervisor.gpu_checks import check_gpus, read_gpus
from raykeep.supervisor.preflight import Check, Needs, check_all
from raykeep.supervisor.tier_check import check_fast_tier


def doctor(arguments: Namespace) -> int:
    """Print the checks and a config's first problem, and return 1 if any check is a problem."""
    example = None
    if arguments.words and arguments.config:
        raise RaykeepError("doctor takes a config or a command, and not both")
    if arguments.config is None:
        checks = [*check_all(Path.cwd(), Needs()), check_fast_tier(Path.cwd(), Needs())]
        checks += check_gpus(read_gpus(), Needs())
        checks += check_command(arguments.words) if arguments.words else []
    else:
        from raykeep.cli import recipe
        from raykeep.recipes import registry

        config = recipe.read_config(arguments.config, arguments.overrides)
        checks = recipe.checks_for(config)
        findings, example = registry.preview(config)
        checks += [Check(kind, level, redact(text)) for kind, level, text in findings]
    ok = all(check.level != "problem" for check in checks)
    if arguments.json:
        report = {"ok": ok, "checks": [*map(asdict, checks)], "example": example}
        print(json.dumps(report, indent=2, default=str))
        return 0 if ok else 1
    if isinstance(sys.stdout, io.TextIOWrapper):  # the data may have what the locale lacks
        sys.stdout.reconfigure(errors="backslashreplace")
    print("\n".join(f"{check.level:<8} {check.name:<8} {check}" for check in checks))
    if example is not None:
        _print_example(example)
    return 0 if ok else 1


def _print_example(example: dict[str, Any]) -> None:
    tokens, answer, final = example["tokens"], example["answer"], example["final_answer"]
    seen = "" if tokens is None else f", as the model will see it ({tokens} tokens)"
    print(f"\nThe first prompt, from {example['row']}{seen}:")
    for line in str(example["prompt"]).split("\n"):
        print(f"  | {printable(line)}")
    if answer is not None:
        print(f"Its answer: {answer!r:.500}")
    if final not in (None, answer):
        print(f"The final answer in that: {final!r:.500}")
    if rewards := example["rewards"]:
        scores = (f"{name} {'none' if v is None else f'{v:g}'}" for name, v in rewards.items())
        print(f"That answer's own reward: {', '.join(scores)}")
