"""Chooses which faults come when. The same seed and job give the same schedule."""

import random
from collections.abc import Collection, Sequence
from dataclasses import dataclass

from raykeep.store.folder import DRIVER, WATCHDOG

# With how often each is drawn. A hang takes 15 s to detect, and a lost node restarts the job.
KINDS = {
    "kill": 30,
    "segfault": 16,
    "two": 14,
    "in_recovery": 14,
    "damaged_checkpoint": 10,
    "lost_tier": 8,
    "damaged_tier": 8,
    "disk_full": 7,
    "hang": 3,
    "hangup": 3,
    "node": 2,
    "divergence": 3,
    "damaged_journal": 2,
    "damaged_mark": 2,
}
GOING_BACK = "divergence", "damaged_journal", "damaged_mark"  # these send the job to a snapshot
OF_THE_TIER = "lost_tier", "damaged_tier"
_SHARE_OF_THE_DRIVER = 0.08


@dataclass(frozen=True)
class Fault:
    kind: str
    step: int
    moment: float  # how far into the step, as a share of its undisturbed time
    targets: list[str]

    def __str__(self) -> str:
        joined = (", then " if self.kind == "in_recovery" else " and ").join(self.targets)
        return f"{self.kind}{f' of {joined}' * bool(joined)}"


def schedule(
    seed: int, count: int, steps: int, actors: Sequence[str], kinds: Collection[str]
) -> list[Fault]:
    """Draw at most one fault a step, with each kind once before any comes again.

    The first step has none, which shows what differs with no fault.
    """
    draw = random.Random(seed)
    chosen = sorted(draw.sample(range(1, steps), min(count, steps - 1)))
    allowed = [kind for kind in KINDS if kind in kinds]
    drawn = draw.sample(allowed, min(len(allowed), len(chosen))) if count >= len(allowed) else []
    drawn += draw.choices(allowed, [KINDS[kind] for kind in allowed], k=len(chosen) - len(drawn))
    draw.shuffle(drawn)
    return [
        Fault(kind, step, round(draw.random(), 3), _targets(kind, actors, draw))
        for kind, step in zip(drawn, chosen, strict=True)
    ]


def _targets(kind: str, actors: Sequence[str], draw: random.Random) -> list[str]:
    workers = [*actors, WATCHDOG]
    match kind:
        case "hangup" | "node":
            return []
        case "damaged_mark":
            return [DRIVER]
        case "damaged_checkpoint" | "damaged_journal" | "divergence" | "lost_tier" | "damaged_tier":
            return [draw.choice(actors)]
        case "two":
            return draw.sample(workers, 2)
        case "in_recovery":
            first = draw.choice(actors)
            return [first, draw.choice([first, draw.choice(workers)])]
    return [DRIVER if draw.random() < _SHARE_OF_THE_DRIVER else draw.choice(workers)]
