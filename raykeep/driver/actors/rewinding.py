"""Sums up what the actors answer when they are put back to a mark."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from raykeep.actor.process.control import RewindResult
from raykeep.actor.process.given import ArgumentHashes
from raykeep.errors import ActorLost
from raykeep.history.request import Request, describe_going_back, write_request
from raykeep.store.folder import RunFolder
from raykeep.store.mark import finished_steps
from raykeep.store.states import Check


class CannotReach(Exception):
    """An actor's recovery to the end of `step` cannot be trusted."""

    def __init__(self, actor: str, step: int, reason: str) -> None:
        super().__init__(actor, step, reason)
        self.actor, self.step, self.reason = actor, step, reason


class Rewound(NamedTuple):
    warnings: list[str]
    check: Check | None
    verdict: str
    arguments: dict[str, ArgumentHashes]  # by actor, with each rank's under its number


def summed_up(results: Mapping[str, Sequence[RewindResult]], step: int) -> Rewound:
    """Take the results by actor and rank. The worst check stands for all."""
    every = [(name, each) for name, ranks in results.items() for each in ranks]
    for name, each in every:
        if each.divergence is not None:
            raise CannotReach(name, step, each.divergence)
    warnings = dict.fromkeys(f"{name}: {text}" for name, each in every for text in each.warnings)
    check, verdict = Check.worst(each.check for _, each in every), "no step lost"
    if check != Check.IDENTICAL:
        verdict = next(f"{name}: {each.verdict}" for name, each in every if each.check == check)
    arguments = {name: _of_all_ranks(ranks) for name, ranks in results.items()}
    return Rewound(list(warnings), check, verdict, arguments)


def _of_all_ranks(ranks: Sequence[RewindResult]) -> ArgumentHashes:
    joined = ArgumentHashes({}, {})
    for rank, result in enumerate(ranks):
        for hashes, own in zip(joined, result.arguments or (), strict=False):
            hashes.update({(rank, *path): each for path, each in own.items()})
    return joined


def lost_until_next_launch(folder: RunFolder, launch: int, failure: CannotReach) -> ActorLost:
    """Ask the next launch to go back to a snapshot, and return the error that ends this one."""
    text = f"{failure.actor} cannot be brought back to step {failure.step}: {failure.reason}. "
    request = Request.after_failure(launch, failure.actor, failure.step, failure.reason)
    if (snapshot := request.snapshot(folder)) is None:
        folder.fallback.unlink(missing_ok=True)
        text += "There is no earlier snapshot; nothing was changed, so undo the cause and resume"
    else:
        write_request(folder, request)
        going_back = describe_going_back(finished_steps(folder), snapshot)
        text += f"The same command takes the job back to {going_back}"
    return ActorLost(failure.actor, "exception", text)
