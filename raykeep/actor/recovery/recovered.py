"""Defines the result of a recovery, and puts it into words."""

from collections import Counter
from dataclasses import dataclass, field

from raykeep.actor.process.given import ArgumentHashes
from raykeep.actor.saving.arena import Copy
from raykeep.calls.effects import Effects
from raykeep.replay.cost import ReplayCost
from raykeep.replay.records import Record
from raykeep.replay.state import ReplayState
from raykeep.state.rng import RngStates
from raykeep.store.states import Check


@dataclass
class Recovered:
    state: ReplayState
    position: int  # of the checkpoint
    step: int | None  # of the checkpoint; None if there was none
    is_a_copy: bool = False  # in the fast tier
    newest: int = 0  # the position of the newest durable checkpoint that is sound
    copies: list[Copy] = field(default_factory=list)  # that a later recovery may use
    unknown_from: int | None = None  # the first number of a version that no rank has handed out
    cost: ReplayCost = field(default_factory=ReplayCost)
    intent: Record | None = None  # the call that was running, if it had reached outside its actor
    effects: Effects = field(default_factory=dict)  # that this call had had
    setups: dict[float, Record] = field(default_factory=dict)  # that a resume has replaced
    is_altered: bool = False  # by changed settings
    drawn: RngStates = field(default_factory=dict)  # the generators that `on_change` has moved
    arguments: ArgumentHashes | None = None  # of those calls, and of the ones that they replace
    # The `latest` calls whose versions are damaged, by slot. Other calls are refused with this text
    # until each has been made anew.
    unmade: dict[str, str] = field(default_factory=dict)
    replayed: int = 0
    other_results: Counter[str] = field(default_factory=Counter)
    notes: list[str] = field(default_factory=list)
    check: Check | None = None
    verdict: str = ""  # the check in words

    def summary(self) -> str:
        start = "started it anew" if self.step is None else f"restored step {self.step}"
        start += " from the fast tier" * self.is_a_copy
        calls = f"{self.replayed} call{'s' * (self.replayed != 1)}"
        return "; ".join([f"{start} and replayed {calls}", *self.warnings(), self.verdict])

    def warnings(self) -> list[str]:
        return self.notes + [
            f"{method} gave another result than at first in {count} of its replays"
            for method, count in self.other_results.items()
        ]
