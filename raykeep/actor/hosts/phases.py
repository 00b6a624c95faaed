"""Defines the phases of a kept actor's process, each with what it has then.

    a new actor, or one that has died   ────────────────────────────────> Training
    an actor of a resumed run           ──> Rehearsing ──> OnTrial ─────> Training
                                                │           │   ▲  commit
                                                ▼           ▼   │ an earlier snapshot
                                                └───────> TrialFailed

Until `Training` the real journal is not cut, so a resume that one actor refuses has cost the others
nothing.
"""

from dataclasses import dataclass

from raykeep.actor.recovery.reasons import AtResume
from raykeep.actor.recovery.recovered import Recovered
from raykeep.actor.running.services import Services


@dataclass(frozen=True)
class Rehearsing:
    """The script makes its calls before `run.steps`, to a journal that will be thrown away."""

    services: Services


@dataclass(frozen=True)
class OnTrial:
    """The object is back at a mark, and waits to hear that every other actor is too."""

    services: Services  # still the rehearsal's
    resume: AtResume
    recovered: Recovered


@dataclass(frozen=True)
class TrialFailed:
    """The object is neither what the script built nor at a mark, and must be built again."""

    services: Services  # still the rehearsal's


@dataclass(frozen=True)
class Training:
    """Calls go to the actor's real journal."""

    services: Services


Phase = Rehearsing | OnTrial | TrialFailed | Training
