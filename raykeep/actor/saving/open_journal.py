"""Holds a journal that takes calls, with what the parts that append to it share."""

from typing import NamedTuple

from raykeep.actor.checking.fingerprinter import Fingerprinter
from raykeep.replay.writer import JournalWriter
from raykeep.store.folder import History
from raykeep.weights.store import VersionStore


class OpenJournal(NamedTuple):
    history: History
    writer: JournalWriter
    fingerprinter: Fingerprinter
    version_store: VersionStore
