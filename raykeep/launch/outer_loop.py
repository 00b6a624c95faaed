"""Serves a script that runs a series of trainings, and spends the time between them otherwise."""

from pathlib import Path
from typing import Any

from raykeep.launch import in_driver
from raykeep.store import launching
from raykeep.store.launching import ACTORS, SAVED, Launch, TrainingRecord


def announce(trainer: str) -> None:
    """Give the job the level that its trainings are to have, as the first may be an hour away."""
    if (launch := Launch.of_this_process()) is None:
        return
    if launch.is_doctors:
        unchecked = "its trainer has not been looked at: give doctor the training's own command"
        in_driver.end_with(ACTORS, f"it runs {trainer}", ("warning", unchecked))
    if (level := launching.read_level(launch.folder)) is None or level.launch != launch.id:
        launching.write_level(launch, ACTORS, f"it runs {trainer}")


def last_output(trainer: str) -> Path | None:
    """Return where this launch's series has last saved a model, unless that may be given up."""
    launch = Launch.of_this_process()
    if launch is None or launch.options.get("allow_change"):
        return None
    found = (saved_in(each, trainer) for each in launching.read_trainings(launch.folder))
    return next((Path(each["output"]) for each in found if each), None)


def saved_in(record: TrainingRecord, trainer: str) -> dict[str, Any]:
    """Return what `Series.publish` has last noted for that trainer. It is empty if nothing."""
    saved: dict[str, Any] = record.notes_of_trainer.get(SAVED, {})
    return saved if saved.get("trainer") == trainer else {}
