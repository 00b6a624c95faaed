"""Defines the errors of saving and loading a checkpoint."""

from raykeep.errors import RaykeepError


class CheckpointError(RaykeepError):
    """A checkpoint cannot be saved or loaded. The message names the file or the key."""


class Damaged(CheckpointError):
    """The stored bytes are not those that were saved, so an older checkpoint is worth a try."""


class Unreadable(Damaged):
    """The disk keeps giving an error. The bytes may be sound, so nothing is removed for this."""
