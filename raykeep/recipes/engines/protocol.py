"""What the rollout actor needs of an engine."""

from collections.abc import Sequence
from typing import NamedTuple, Protocol

import raykeep


class Completion(NamedTuple):
    tokens: list[int]  # with the one that ended it
    logprobs: list[float]  # of those, at the sampling temperature


class Engine(Protocol):
    def generate(self, prompts: Sequence[list[int]], seed: int | None) -> list[Completion]:
        """One for each prompt, from the policy's whole distribution. Greedy without a seed."""

    def load(self, version: raykeep.Version) -> None:
        """In place. Nothing that was computed with earlier weights is used afterwards."""

    def sleep(self) -> None:
        """Gives up the GPU's memory, until it is next asked for anything."""
