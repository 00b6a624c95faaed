"""Samples problems in a repeatable order."""

import random
from array import array
from collections.abc import Sequence
from typing import Any, Generic, TypeVar

from raykeep import RaykeepError

T = TypeVar("T")


class PromptSampler(Generic[T]):
    """Goes through the problems over and over, in a new order each epoch.

    `settings` stands for those of the run, which a resume has already compared. If they have
    changed on purpose, other problems are accepted, and are gone through from their start.
    """

    def __init__(
        self, problems: Sequence[T], seed: int, fingerprint: str = "", settings: str = ""
    ) -> None:
        if not problems:
            raise RaykeepError("there is no prompt to train on")
        self._settings = settings
        self.has_new_settings = False
        self._problems = problems
        self._seed = seed
        self._fingerprint = fingerprint
        self._dealt = 0
        self._epoch = -1
        self._order = array("Q")

    def next_batch(self, count: int) -> list[T]:
        hand: list[T] = []
        while len(hand) < count:
            epoch, start = divmod(self._dealt + len(hand), len(self._problems))
            if epoch != self._epoch:
                self._epoch, self._order = epoch, array("Q", range(len(self._problems)))
                random.Random(f"{self._seed}/{epoch}").shuffle(self._order)
            hand += [self._problems[n] for n in self._order[start : start + count - len(hand)]]
        self._dealt += count
        return hand

    def state_dict(self) -> dict[str, Any]:
        return {"dealt": self._dealt, "fingerprint": self._fingerprint, "settings": self._settings}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.has_new_settings = state.get("settings", self._settings) != self._settings
        is_same = state["fingerprint"] == self._fingerprint
        if not is_same and not self.has_new_settings:
            raise RaykeepError(
                "the data has other rows than when this run began; put them back to resume it, "
                "or choose a new run folder"
            )
        self._dealt = state["dealt"] if is_same else 0

    def on_change(self, old: object, new: object) -> None:
        """Keep the place. `load_state_dict` has already seen to other problems."""
