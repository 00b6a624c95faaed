"""Defines what the rollout actor needs of an engine."""

from collections.abc import Sequence
from typing import NamedTuple, Protocol

import raykeep


class Completion(NamedTuple):
    tokens: list[int]  # with the one that ended it
    logprobs: list[float]  # of those, at the sampling temperature


class Engine(Protocol):
    def generate(self, prompts: Sequence[list[int]], seed: int | None) -> list[Completion]:
        """Sample one completion per prompt from the whole distribution; greedy with no seed."""

    def load(self, version: raykeep.Version) -> None:
        """Load weights in place. Nothing computed with earlier ones is used afterwards.

        An engine that is asleep stays so.
        """

    def sleep(self) -> None:
        """Give up the GPU's memory, until the next request."""
