"""Finds what a read-only call has changed, within a small share of the time, and how to keep it.

The state is compared with the journal's last fingerprint and digest. A method's first call gets
both, and later ones what can be afforded. What is left unchecked is compared at the step's end.
"""

import logging
import time
from collections import defaultdict
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from enum import Enum, IntEnum
from typing import NamedTuple

from raykeep import timeouts
from raykeep.actor.checking.file_holders import HolderFinder
from raykeep.actor.checking.fingerprinter import Allowance, Fingerprinter
from raykeep.actor.checking.state_check import Recorded
from raykeep.replay.records import Record
from raykeep.state import samples, trees
from raykeep.state.mendable import Mendable
from raykeep.state.trees import Path

logger = logging.getLogger(__name__)

DEAR_SECONDS = timeouts.DEFAULT.dear  # such a call is not made again only for being unchecked
_SECONDS_A_CALL = 2e-4  # about what it costs to journal a call instead
_LEFT_FOR_FINGERPRINTS = 0.25  # seconds of the allowance
_CLEAN_CALLS = 4  # in a row, after which a method is no longer expected to need a replay


class Depth(IntEnum):
    """How far the state is looked at."""

    NONE = 0
    FINGERPRINT = 1
    DIGEST = 2


class Keep(Enum):
    """What it takes to keep the changes of a call."""

    NOTHING = "it has made none"
    RECORD = "its record, from which a replay mends plain values and generators"
    UNCHECKED = "the same, as far as is known"
    REPLAY = "a replay of it, as of a changing call"
    SAVE = "a checkpoint, as no replay can make them again"


class Plan(NamedTuple):
    """How a call that is about to run will be checked."""

    least: Depth  # whatever that costs
    expects_a_replay: bool  # so that it is journalled like a changing call from its start


@dataclass
class _Method:
    owed: Depth = Depth.DIGEST  # to its next call, which must be the only one since the last look
    has_changed: bool = False  # anything, ever
    has_changed_much: bool = False  # that could not be mended
    suspicion: int = 0  # the clean calls that must yet follow the last such change
    is_dear: bool = False  # its last call
    unhashed_seconds: float = 0.0  # of its calls since the last digest


class ReadCheck:
    """It runs on the user's thread, and learns what each method changes."""

    def __init__(self, fingerprinter: Fingerprinter) -> None:
        self._user_object = fingerprinter.user_object
        self._state = fingerprinter.state
        self._fingerprinter = fingerprinter
        self._allowance = Allowance()
        self._methods: dict[str, _Method] = defaultdict(_Method)
        # The methods that have been called since the last fingerprint, and since the last digest.
        self._unseen: set[str] = set()
        self._unhashed: set[str] = set()
        self.last_large_change = "read-only calls change its state"  # in words

    @property
    def has_unchecked(self) -> bool:
        return bool(self._unhashed)

    @property
    def has_seen_changes(self) -> bool:
        return any(each.has_changed for each in self._methods.values())

    def pass_over(self, names: Collection[str]) -> None:
        """Note calls whose changes, if any, a later look has to find."""
        self._unseen.update(names)
        self._unhashed.update(names)

    def forget_unchecked(self) -> None:
        """Note a changing call, from whose changes those of the calls before it cannot be told."""
        self._unseen.clear()
        self._unhashed.clear()

    def plan(self, name: str, *, can_replay: bool) -> Plan:
        if not self._methods:
            self._fingerprinter.compare_with_the_journal()
        method = self._methods[name]
        self._allowance.earn(_SECONDS_A_CALL)
        least, seconds = method.owed, self._fingerprinter.digest_seconds
        if method.is_dear or (method.has_changed and (not can_replay or self._affords())):
            least = max(least, Depth.FINGERPRINT)
        is_earned = Allowance.share_of(method.unhashed_seconds) > seconds
        if is_earned or (method.suspicion and not can_replay):
            least = Depth.DIGEST
        is_expected = method.suspicion > 0 or (method.has_changed and not least)
        return Plan(least, is_expected and can_replay)

    def depth_before(self, name: str, plan: Plan) -> Depth:
        """Say what look a call needs before it, so that its own changes can be told."""
        fingerprinter, owed = self._fingerprinter, self._methods[name].owed
        needs_digest = fingerprinter.is_behind or (owed == Depth.DIGEST and self._unhashed)
        if needs_digest and (plan.least == Depth.DIGEST or self._affords_digests(2)):
            return Depth.DIGEST
        needs_fingerprint = fingerprinter.lacks_a_fingerprint or (owed and self._unseen)
        if needs_fingerprint and (plan.least or self._affords()):
            return Depth.FINGERPRINT
        return Depth.NONE

    def between_calls(self, note: Record, depth: Depth) -> Keep:
        """Give a note the present state, and judge what the unchecked calls have changed."""
        return self._look(note, depth, (), can_replay=False)

    def after(self, record: Record, plans: Mapping[str, Plan], *, can_replay: bool) -> Keep:
        """Judge a call, or several that have overlapped, and give the record what was found."""
        fingerprinter, is_dear = self._fingerprinter, record.seconds >= DEAR_SECONDS
        methods = [self._methods[name] for name in plans]
        for method in methods:
            method.is_dear = is_dear
            method.unhashed_seconds += record.seconds
        is_suspect = any(each.suspicion for each in methods)
        depth = max(each.least for each in plans.values())
        may_spare_a_replay = (
            is_suspect and is_dear and fingerprinter.digest_seconds < record.seconds
        )
        if may_spare_a_replay or self._affords_digests(1, record.seconds):
            depth = Depth.DIGEST
        elif is_dear or self._affords():
            depth = max(depth, Depth.FINGERPRINT)
        if fingerprinter.is_behind:
            depth = min(
                depth, Depth.NONE if fingerprinter.lacks_a_fingerprint else Depth.FINGERPRINT
            )
        keep = self._look(record, depth, plans, can_replay=can_replay)
        is_likely = is_suspect or (not depth and any(each.has_changed for each in methods))
        return Keep.REPLAY if keep is Keep.UNCHECKED and can_replay and is_likely else keep

    def glance(self, plan: Plan, *, is_alone: bool) -> Recorded | None:
        """Describe the state around an overlapping call, as far as the plan and allowance say."""
        fingerprinter, began, found = self._fingerprinter, time.perf_counter(), None
        if is_alone and not (self._unseen or fingerprinter.lacks_a_fingerprint):
            is_hashed = not (self._unhashed or fingerprinter.is_behind)
            return Recorded(
                dict(self._state.fingerprint), dict(self._state.digest) if is_hashed else None
            )
        fingerprinter.forget_the_last()
        if plan.least or self._affords():
            is_due = fingerprinter.is_whole() or self._affords_digests(2)
            found = fingerprinter.as_it_is(with_a_digest=is_due)
        self._allowance.spend(time.perf_counter() - began)
        return found

    def is_suspect(self, name: str) -> bool:
        """Say whether a method has lately changed more than a fingerprint can bring back."""
        return self._methods[name].suspicion > 0

    def amid_others(self, record: Record, names: Collection[str]) -> None:
        """Give a record the changes so far, though calls under way may have made some of them.

        Those calls would make them again after a death, which does no harm only to a generator.
        """
        now, old = self._fingerprinter.taken().fingerprint, self._state.fingerprint
        changes, mendable = trees.changes(now, old), self._mendable()
        has_base = not self._fingerprinter.lacks_a_fingerprint
        if has_base and not mendable.left_over(changes):
            record.fingerprint, record.drawn = changes, mendable.drawn
        paths = mendable.of_tensors(trees.differing(now, old))
        if paths or not has_base or any(map(self.is_suspect, names)):
            record.half_made = f"{', '.join(names)} had changed {trees.named(paths) or 'its state'}"

    def _affords(self) -> bool:
        return self._allowance.credit >= 0 and not samples.device_is_busy()

    def _affords_digests(self, count: int, beside: float = 0.0) -> bool:
        spare = max(self._allowance.credit - _LEFT_FOR_FINGERPRINTS, Allowance.share_of(beside))
        return count * self._fingerprinter.digest_seconds < spare

    def _mendable(self) -> Mendable:
        actor, live_objects = self._user_object.actor, self._user_object.live_objects
        return Mendable(actor, live_objects, self._state.fingerprint, self._fingerprinter.taken())

    def _look(
        self, record: Record, depth: Depth, names: Collection[str], *, can_replay: bool
    ) -> Keep:
        """`names` are the methods of the calls that have just ended, if any."""
        had_unseen, had_unhashed = bool(self._unseen), bool(self._unhashed)
        is_expected = all(self._methods[name].has_changed_much for name in names)
        self.pass_over(names)
        if not depth:
            return Keep.UNCHECKED
        fingerprinter, began = self._fingerprinter, time.perf_counter()
        # A difference means nothing if a changing call may have made it.
        tells_plain, tells_all = not fingerprinter.lacks_a_fingerprint, not fingerprinter.is_behind
        fingerprinter.give(record, with_a_digest=depth == Depth.DIGEST)
        sampled, hashed = self._left_over(record, sampled=tells_plain, hashed=tells_all)
        for method in (self._methods[name] for name in names):
            method.owed = Depth.NONE
            method.suspicion -= record.digest is not None and method.suspicion > 0
        if sampled or hashed:
            by = ", ".join(sorted(self._unseen if sampled else self._unhashed))
            self.last_large_change = (
                f"read-only calls of {by} change {trees.named(sampled + hashed)}"
            )
            logger.info("%s", self.last_large_change)
        if record.fingerprint and tells_plain:
            self._blame(self._unseen, Depth.FINGERPRINT, is_much=bool(sampled))
        if hashed and not sampled:
            self._blame(self._unhashed, Depth.DIGEST, is_much=True)
        is_its_own = can_replay and not (had_unseen if sampled else had_unhashed)
        is_its_own &= is_expected  # a change that comes once, as lazy ones do, is saved instead
        if (sampled or hashed) and not is_its_own and record.digest is None:
            fingerprinter.give(record, with_a_digest=True)
        self._unseen.clear()
        while record.digest is not None and self._unhashed:
            self._methods[self._unhashed.pop()].unhashed_seconds = 0.0
        if depth == Depth.FINGERPRINT or self._affords_digests(
            1
        ):  # others come out of no allowance
            self._allowance.spend(time.perf_counter() - began)
        if sampled or hashed:
            return Keep.REPLAY if is_its_own else Keep.SAVE
        if record.digest is None:
            return Keep.UNCHECKED
        return Keep.RECORD if record.fingerprint or record.digest or had_unhashed else Keep.NOTHING

    def _left_over(
        self, record: Record, *, sampled: bool, hashed: bool
    ) -> tuple[list[Path], list[Path]]:
        """Return what cannot be mended of the changes in a record's fingerprint, and its digest."""
        if not record.fingerprint and not record.digest:
            return [], []
        mendable, keys = self._mendable(), list(record.digest or ()) if hashed else []
        owners = self._fingerprinter.taken().self_saving
        keys = [key for key in keys if not _is_a_tokenizer(owners.get(key[1:-1]))]
        found = [
            mendable.left_over(record.fingerprint or {}) if sampled else [],
            mendable.of_tensors(key[1:] for key in keys),
        ]
        record.drawn = mendable.drawn
        if any(found) and self._user_object.files.files:  # which outlive the process
            mapped = set().union(*HolderFinder(self._user_object).holders.values())
            found = [[path for path in each if path not in mapped] for each in found]
        return found[0], found[1]

    def _blame(self, names: Collection[str], depth: Depth, *, is_much: bool) -> None:
        """Where several methods may have made a change, have the next call of each tell."""
        for method in (self._methods[name] for name in names):
            if len(names) > 1:
                method.owed = max(method.owed, depth)
            else:
                method.has_changed = True
                method.has_changed_much |= is_much
                method.suspicion = _CLEAN_CALLS if is_much else method.suspicion


def _is_a_tokenizer(owner: object) -> bool:
    """Say whether it is Hugging Face's, whose padding and truncation each use sets anew."""
    return getattr(owner, "__module__", "").partition(".")[0] == "tokenizers"
