"""Implements `raykeep doctor`, which finds what would kill a job before it starts."""

import json
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path

from raykeep.supervisor.gpu_checks import check_gpus, read_gpus
from raykeep.supervisor.preflight import Needs, check_all


def doctor(config: str | None, overrides: Sequence[str], *, as_json: bool) -> bool:
    """Print the checks, and say whether none is a problem."""
    if config is None:
        checks = check_all(Path.cwd(), Needs()) + check_gpus(read_gpus(), Needs())
    else:
        from raykeep.cli import recipe

        checks = recipe.checks_for(recipe.read_config(config, overrides))
    ok = all(check.level != "problem" for check in checks)
    if as_json:
        print(json.dumps({"ok": ok, "checks": [*map(asdict, checks)]}, indent=2))
    else:
        print("\n".join(f"{check.level:<8} {check.name:<8} {check}" for check in checks))
    return ok
