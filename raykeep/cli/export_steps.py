"""Finds the stored weights that are certainly those of one step of a run.

A checkpoint is, if no call lies between it and the step's end. A published version may be anything,
such as a moving average, so only those of the recipes' own policy count.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path

from raykeep.checkpoint.errors import Damaged
from raykeep.checkpoint.manifest import read_manifest
from raykeep.checkpoint.reader import Checkpoint
from raykeep.checkpoint.stored_models import StoredModel, model_in
from raykeep.errors import RaykeepError
from raykeep.recipes import registry
from raykeep.replay.records import Record
from raykeep.store import journal, snapshots
from raykeep.store.documents import UnreadableFile
from raykeep.store.folder import RunFolder, RunInfo, file_name, publisher_of
from raykeep.store.mark import Mark
from raykeep.util.log import ignored, ignoring

_RECIPES_ROLES = "raykeep.recipes.roles."


def actor_in(mark: Mark, asked: str | None) -> str:
    actor = asked or (next(iter(mark.positions)) if len(mark.positions) == 1 else "policy")
    if actor not in mark.positions:
        raise RaykeepError(
            f"the run has no actor {actor!r}; --actor takes {', '.join(mark.positions)}"
        )
    return actor


@dataclass(frozen=True)
class Step:
    """One actor at the end of the step that `mark` commits."""

    folder: RunFolder
    info: RunInfo
    mark: Mark
    actor: str

    def copies(self, key: str | None, dtype: str | None) -> list[Path]:
        """List what holds its weights. A cast counts only if `dtype` asks for that one."""
        history, ranks = self.folder.actor(self.actor).history, self.mark.ranks.get(self.actor, 1)
        earlier = [at for at in history.checkpoints() if at <= self.mark.positions[self.actor]]
        found = [
            history.checkpoint(at)
            for at in reversed(earlier)
            if all(self._has_no_call_from(at, rank) for rank in range(ranks))
        ]
        if key in (None, "model"):
            found += [path for path, cast in self._current_versions() if cast in (None, dtype)]
        return found

    def open(self, path: Path, key: str | None) -> StoredModel:
        if path.parent == self.folder.versions:
            return model_in(Checkpoint(path), None)
        if not (self.info.config.get("lora.rank") and self._is_a_recipes_policy() is not False):
            return model_in(Checkpoint(path), key)
        # Its checkpoint has the adapter's weights by number, and any version has their names.
        numbered = model_in(Checkpoint(path), key or "adapter")
        shapes = [each.shape for each in numbered.weights.values()]
        for version in self._versions():
            with ignoring(Damaged):
                named = model_in(Checkpoint(version), None).weights
                if [each.shape for each in named.values()] == shapes:
                    weights = dict(zip(named, numbered.weights.values(), strict=True))
                    return replace(numbered, weights=weights)
        if not self.mark.step:
            raise RaykeepError("at step 0 the adapter changes nothing, so that is the base model")
        raise Damaged(f"{self.folder.path} holds no sound adapter of step {self.mark.step}")

    def other_ways(self) -> str:
        """Say what can be exported, and how to get this step."""
        step, listed = self.mark.step, snapshots.listing(self.folder, self.mark)
        ways = [
            f"--dtype {cast} gives them as the policy published them"
            for _, cast in self._current_versions()
            if cast
        ][:1]
        if trained := [each for each in listed if 0 < each["step"] < step]:
            ways.append(f"--step takes {', '.join(map(snapshots.describe, trained))}")
        ways.append(
            f"to save step {step}, resume the run with a total of {step} steps; a run that is "
            "going on saves its last step at `raykeep stop`"
        )
        return "; ".join(ways)

    def _has_no_call_from(self, position: int, rank: int = 0) -> bool:
        path = self.folder.actor(self.actor, rank).history.journal
        records = journal.read_records(path, position, self.mark.positions[self.actor])
        try:
            return all(Record.type_of(data) in ("note", "answer") for _, data in records)
        except (UnreadableFile, FileNotFoundError) as error:  # it is damaged, or pruned
            ignored(error)
            return False

    def _versions(self) -> list[Path]:
        publishers = {file_name(self.actor), file_name(f"{self.actor}/0")}
        names = (name for name in self.mark.versions if publisher_of(name) in publishers)
        return [self.folder.versions / name for name in names]

    def _current_versions(self) -> Iterator[tuple[Path, str | None]]:
        """Yield what a recipe's policy has published in its last call, with the cast if any."""
        for path in self._versions() if self._is_a_recipes_policy() else ():
            with ignoring(Damaged):
                layout = read_manifest(path).layout
                is_before = 0 <= layout["position"] < self.mark.positions[self.actor]
                if is_before and self._has_no_call_from(layout["position"] + 1):
                    yield path, layout.get("dtype")

    def _is_a_recipes_policy(self) -> bool | None:
        """None for a user's recipe, which may have a policy of its own, if nothing says."""
        config, history = self.info.config, self.folder.actor(self.actor).history
        if self.actor != "policy" or not {"recipe", "lora.rank"} <= config.keys():
            return False
        if not registry.is_own(config["recipe"]):
            return True
        for at in reversed(history.checkpoints()):
            with ignoring(Damaged):
                cls = Checkpoint(history.checkpoint(at)).manifest.layout.get("class")
                return None if cls is None else bool(cls.startswith(_RECIPES_ROLES))
        return None
