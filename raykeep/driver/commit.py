"""Commits each finished step by writing the mark, and resumes from the last one."""

from collections.abc import Mapping
from typing import Any

from raykeep import jsonl, pickling
from raykeep.calls.serialization import Packed, pack, storable, unpack
from raykeep.driver.actor_manager import ActorManager
from raykeep.driver.claim import Claim
from raykeep.driver.console import say
from raykeep.errors import RaykeepError
from raykeep.state import rng
from raykeep.store.mark import Mark, read_driver_state, write_mark
from raykeep.weights import versions


class StepCommitter:
    """It is made when the loop begins. `kept` has the driver's own stateful objects, by name."""

    def __init__(self, claim: Claim, actors: ActorManager, kept: Mapping[str, Any]) -> None:
        self._claim = claim
        self._folder = claim.folder
        self._actors = actors
        self._kept = kept
        self._early = actors.names  # those that were created before the loop

    def begin(self, total: int) -> None:
        """Wait for the calls before the loop, and on a resume go back to the last mark."""
        mark = self._claim.mark
        self._actors.prepare_commit(mark.step if mark else 0)
        if mark is not None:
            self._resume(mark, total)
        jsonl.truncate(self._folder.metrics, mark.metrics_bytes if mark else 0)

    def _resume(self, mark: Mark, total: int) -> None:
        states, rng_states = pickling.loads(read_driver_state(self._folder))
        left_out = (name for name in mark.early if name not in self._actors.names)
        missing = [f"the actor {name!r}" for name in left_out if name not in mark.stateless]
        missing += [f"run.keep({name!r}, ...)" for name in states if name not in self._kept]
        path = self._folder.path
        if missing:
            raise RaykeepError(
                f"{path} holds the state of {' and '.join(missing)}, which this script "
                "lacks before run.steps; put that back, or choose a new run folder"
            )
        if mark.step < total:
            say(f"resuming {path} after step {mark.step} of {total}")
        else:
            say(f"{path} has already finished {mark.step} steps; nothing to train")
        for warning in self._actors.rewind():
            say(warning)
        for name, state in states.items():
            self._kept[name].load_state_dict(unpack(state))
        rng.restore(rng_states)

    def commit(self, step: int, row: Mapping[str, Any]) -> set[str]:
        """Make the step that is numbered `step` durable. Returns the versions that can go."""
        folder, earlier = self._folder, self._claim.mark
        # Listed first, so that what is published from now on is not judged by this mark.
        stored = versions.names_in(folder.versions)
        results = self._actors.prepare_commit(step + 1)
        needed = versions.held_in_this_process().union(*(r.versions for r in results.values()))
        states = {name: packed_state(name, each) for name, each in self._kept.items()}
        positions = {name: result.position for name, result in results.items()}
        ranks = self._actors.groups
        if earlier is not None:
            # An actor that this launch has not created yet keeps its place, and what it needs.
            for name in earlier.positions.keys() - {*positions, *earlier.early}:
                positions[name], needed = earlier.positions[name], needed.union(earlier.versions)
                if name in earlier.ranks:
                    ranks[name] = earlier.ranks[name]
        mark = Mark(
            step=step + 1,
            positions=positions,
            early=self._early,
            unnamed=dict(self._actors.unnamed),
            versions=sorted(needed),
            metrics_bytes=jsonl.append(folder.metrics, [{"step": step, **row}], sync=True),
            ranks=ranks,
            stateless=[name for name in self._early if results[name].stateless],
        )
        write_mark(folder, self._claim.lease, mark, pickling.dumps((states, rng.capture())))
        return stored - needed


def packed_state(name: str, kept: Any) -> Packed:
    try:
        return storable(pack(kept.state_dict()))
    except Exception as error:
        raise RaykeepError(f"the state_dict of {name!r} cannot be saved: {error}") from error
