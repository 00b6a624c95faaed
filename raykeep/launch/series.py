"""Keeps a series of trainings, each a process that goes on from the model of the one before.

They take turns in one run folder, so the disk holds the state of one, and the steps and metrics
count on through all. A training saves its model to a draft. The draft's hash is recorded before it
replaces the output, which may be the training's own input. So after a kill at any point, the
output is known to be the input, the result, or someone else's.
"""

import os
import shutil
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from raykeep.checkpoint import drafting
from raykeep.driver.launch.claim import lock_folder
from raykeep.errors import RaykeepError
from raykeep.history.settings import Settings
from raykeep.history.succession import make_way
from raykeep.launch.outer_loop import saved_in
from raykeep.launch.training import Training
from raykeep.store import launching
from raykeep.store.launching import RESTARTS, SAVED, Launch
from raykeep.store.mark import finished_steps
from raykeep.store.predecessors import read_predecessors
from raykeep.util import disk, model_hash
from raykeep.util.log import ignored

_TRAINER = "trainer"


class Series(Training):
    """One training of a series. Call `with_actors`, then `begin`, and last `publish`."""

    def __init__(self, trainer: str, advice: str) -> None:
        """`advice` ends the refusal of a training that does not follow the one before."""
        self._follows_another = _release_the_finished(trainer)  # in this start of the command
        super().__init__({_TRAINER: trainer})
        self._trainer, self._advice = trainer, advice
        if saved := self._saved:  # a kill may have cut its `publish` short
            draft = _draft_of(output := Path(saved["output"]))
            if draft.exists() and _weights_in(draft) == saved["weights"]:
                _move(draft, output)

    @property
    def first_step(self) -> int:
        """How many steps the earlier trainings have finished."""
        return read_predecessors(self._folder).step

    @property
    def draft(self) -> Path:
        """Where the trainer is to save its model, in place of the output."""
        return _draft_of(self._output)

    def begin(
        self, settings: Mapping[str, Any], model: Mapping[str, str], output: Path
    ) -> dict[str, Any]:
        """Go on with the folder's training if this is the same, and else take its place.

        `model` has the input's hashes from `model_hash.of_folder`. Returns the run's config.
        """
        saved, self._model, self._output = self._saved, dict(model), output.resolve()
        is_from_the_result = bool(saved) and saved["weights"] in model.values()
        own = {**settings, _TRAINER: self._trainer}
        if is_from_the_result and self._is_saved and not self._follows_another:
            # The same command finds its own result where its input was.
            self._model = saved["model"] if self._holds(own | saved["model"]) else self._model
        config = own | self._model
        if not self._holds(config):
            self._require_replaceable(config)
            if saved and not (is_from_the_result or self._follows_another or self._allows_change):
                raise RaykeepError(
                    f"{self.path} has trained up to the model that it saved in {saved['output']}, "
                    f"and this training starts from another one. {self._advice}"
                )
            with self._folder.writing():
                held = lock_folder(self._folder)
                make_way(self._folder)
                held.release()
        disk.remove_tree(self.draft)
        return config

    def publish(self) -> None:
        """Record the model in `draft` as this training's result, and move it to the output."""
        saved = {"trainer": self._trainer, "first_step": self.first_step, "model": self._model}
        saved |= {"output": str(self._output), "weights": _weights_in(self.draft)}
        self._record = replace(self._record, notes_of_trainer={SAVED: saved})
        with self._launch.folder.writing():
            launching.write_training(self._launch.folder, self._record)
        if self.draft.exists():
            _move(self.draft, self._output)

    def with_restarts(self, reasons: Sequence[str]) -> None:
        """Take the level Restarts, since those reasons rule out a higher one."""
        why = "; ".join(reasons)
        if self._has_steps and not (self._is_saved or self._allows_change):
            raise RaykeepError(
                f"{self.path} holds an unfinished training at the level Actors, and this start "
                f"cannot go on with it, as {why}. Put that back, or give --allow-change"
            )
        if self.scratch and not self._launch.is_doctors:
            raise RaykeepError(f"a drill needs the level Actors, which this job lacks, as {why}")
        self._take(RESTARTS, f"not Actors, as {why}")

    @property
    def _saved(self) -> dict[str, Any]:
        """What `publish` has last recorded, in this training or an earlier one."""
        return saved_in(self._record, self._trainer)

    @property
    def _is_saved(self) -> bool:
        return self._saved.get("first_step") == self.first_step

    @property
    def _has_steps(self) -> bool:
        return self.has_kept_steps and finished_steps(self._folder) > self.first_step

    @property
    def _allows_change(self) -> bool:
        return bool(self._launch.options.get("allow_change"))

    def _holds(self, config: Mapping[str, Any]) -> bool:
        """Say whether the folder has the training with that config, and some work of it."""
        info, settings = self._folder.read_info(), Settings.of(config, None, False)
        has_work = self._has_steps or self._is_saved
        return has_work and bool(info and settings and info.config == settings.config)

    def _require_replaceable(self, config: Mapping[str, Any]) -> None:
        """Refuse to drop the steps of another job, or of an unsaved training unasked."""
        info, settings = self._folder.read_info(), Settings.of(config, None, False)
        if info is None or settings is None or not self._has_steps:
            return
        if info.config.get(_TRAINER) != self._trainer:
            raise RaykeepError(f"{self.path} holds the run of another job; give --dir a new folder")
        if not (self._is_saved or self._allows_change):
            settings.require_allowed(self.path, info.config)


def _release_the_finished(trainer: str) -> bool:
    """Free the record of a training that this start has finished, and say whether there is one."""
    if (launch := Launch.of_this_process()) is not None:
        for record in launching.read_trainings(launch.folder):
            if record.is_of(launch) and record.is_finished and saved_in(record, trainer):
                with launch.folder.writing():
                    launching.write_training(launch.folder, replace(record, launch=""))
                return True
    return False


def _draft_of(output: Path) -> Path:
    return output.with_name(f".{output.name}.raykeep-trained")


def _weights_in(folder: Path) -> str:
    return model_hash.of_folder(str(folder)).get(model_hash.WEIGHTS_KEY, "")


def _move(draft: Path, output: Path) -> None:
    """The draft stays whole until the output is, so this can be done again after a kill."""
    with drafting(output) as folder:
        shutil.copytree(draft, folder, copy_function=_link_or_copy, dirs_exist_ok=True)
    disk.remove_tree(draft)


def _link_or_copy(source: str, target: str) -> None:
    try:
        os.link(source, target)
    except OSError as error:
        ignored(error)
        shutil.copyfile(source, target)
