"""Compares a recovering actor with the journal's record of it, and mends its small plain values."""

import math
from collections.abc import Callable, Collection, Iterable
from typing import NamedTuple

from raykeep.actor.checking.noise_check import NoiseCheck, differs
from raykeep.actor.process.user_object import UserObject
from raykeep.errors import Diverged
from raykeep.state import mending, trees
from raykeep.state.attributes import may_be_saved
from raykeep.state.capture import may_come_back
from raykeep.state.digest import NOTHING, UNREAD, Digest, Entry
from raykeep.state.digest_walker import LOOSE, STRICT
from raykeep.state.fingerprint import Taken
from raykeep.state.noise import Difference
from raykeep.state.samples import ELEMENTS, Sample, contents
from raykeep.state.surroundings import is_key
from raykeep.state.trees import Fingerprint, Path, named
from raykeep.store.states import Check
from raykeep.util.ownership import is_user_code

_MENDS = 3  # a thread of the user's may change a value again


class Recorded(NamedTuple):
    """What is known of the state at one point of the journal."""

    fingerprint: Fingerprint
    digest: Fingerprint | None  # None if none was taken there


class _Found(NamedTuple):
    plain: list[Path]  # that could not be mended
    samples: list[Path]  # the keys that differ
    entries: list[Path]  # and those of the digest
    taken: Taken
    digest: Digest

    @property
    def paths(self) -> list[Path]:
        return self.plain + [key[1:] for key in (*self.samples, *self.entries)]


class StateCheck:
    """One pass of one recovery. A method raises `Diverged` if what differs cannot be mended."""

    def __init__(self, user_object: UserObject) -> None:
        self._user_object = user_object
        self._noise = NoiseCheck()
        self._spared: set[Path] = set()  # what no checkpoint brings back
        self._can_be_kept: dict[Path, bool] = {}  # attributes of objects that save themselves
        self._new: set[Path] = set()  # built now, and spared until the journal has it too
        self._last: Fingerprint = {}  # that was compared with
        self._noisiest: Difference | None = None
        self._not_loaded: list[Path] = []
        self._left_out: list[Path] = []
        self._in_doubt: list[Path] = []  # loose entries that differ, or could not be read
        self._is_compared = True  # as there is no state yet
        self._unchecked_calls = 0  # since every byte was last compared

    def leave_out(self, paths: Iterable[Path]) -> None:
        """Compare these no more, as others change them too."""
        self._spared.update(paths)

    def after_load(
        self,
        recorded: Recorded | None,
        in_state_dicts: Collection[object],
        built: Fingerprint,
        *,
        is_last_resort: bool,
        is_mid_step: bool,
    ) -> None:
        """Compare with the state that was saved. A snapshot has no better one behind it.

        One from before there were digests has still had each byte compared with its checksums.
        """
        self._is_compared = False
        if recorded is None:
            return
        saved = recorded.fingerprint
        samples = saved.items() if in_state_dicts else ()
        owed = [
            key[1:] for key, data in samples if len(key) > 1 and contents(data) in in_state_dicts
        ]
        now, of_files = self._look(recorded), set(self._spared)
        lost = self._spare_what_is_not_kept(recorded, now, owed)
        changed = trees.differing(saved, built) if self._spared else []
        self._left_out = _overlapping(lost, changed)
        differing = self._compare(recorded, now).paths
        if is_mid_step:  # the next call may need even a gradient, or what a library holds
            differing += _overlapping(self._spared - of_files, changed)
        if differing and not is_last_resort:
            raise Diverged(f"its checkpoint does not bring back {named(differing)}")
        self._not_loaded = differing
        self._spared.update(differing)
        self._noise.start_from(saved, recorded.digest or {})
        self._is_compared, self._unchecked_calls = True, 0

    def after_setup(self, recorded: Recorded) -> None:
        """Compare after a setup call, which may well build something else than it did at first.

        That matters only if a later call has depended on it, and then shows after that call.
        """
        now = self._look(recorded)
        self._spare_what_is_not_kept(recorded, now)
        found = self._compare(recorded, now)
        self._is_compared = not found.paths and _is_whole(recorded, found.taken)
        self._noise.start_from(recorded.fingerprint, recorded.digest or {})
        self._unchecked_calls = 0

    def after_a_resume(self, recorded: Recorded) -> None:
        """Compare where a resume went on, with code or arguments that may build something more."""
        now = self._look(recorded)
        self._spare_what_is_not_kept(recorded, now)
        if recorded.digest is not None and not self._compare(recorded, now).plain:
            self.after_call(recorded, "")
        else:
            self.after_setup(recorded)

    def after_call(self, recorded: Recorded, method: str) -> None:
        found, wanted = self._compare(recorded, self._look(recorded)), recorded.fingerprint
        if found.plain:
            raise differs(method, found.paths)
        wrong = self._noise.after_samples(found.taken.fingerprint, wanted, found.samples, method)
        if recorded.digest is not None and (found.entries or not found.samples):
            wrong = self._noise.after_digest(found.digest, recorded.digest, found.entries, method)
        if wrong:
            raise differs(method, wrong)
        if found.entries or (not found.samples and _is_whole(recorded, found.taken)):
            self._is_compared, self._unchecked_calls = True, 0
        else:
            self._unchecked_calls += bool(method) or not self._unchecked_calls

    def passed(self, *, is_call: bool) -> None:
        """Note a record after which nothing can be compared."""
        self._unchecked_calls += is_call

    def finish(self, earlier: Callable[[str], list[Fingerprint]]) -> None:
        """Judge what differs at the end. Raises `ReplayAgain` if `earlier` replays must tell."""
        self._user_object.surroundings.as_recorded(None)
        self._in_doubt += [(key,) for key in sorted(self._user_object.surroundings.stale)]
        self._noisiest = self._noise.worst(earlier)

    def _look(self, recorded: Recorded) -> tuple[Taken, Digest]:
        keys = [key[0] for key in recorded.fingerprint if len(key) == 1 and is_key(key[0])]
        self._user_object.surroundings.as_recorded(keys)
        taken = self._user_object.fingerprint()
        return taken, NOTHING if recorded.digest is None else self._user_object.digest(taken, {})

    def _spare_what_is_not_kept(
        self, recorded: Recorded, now: tuple[Taken, Digest], owed: Collection[Path] = ()
    ) -> list[Path]:
        """Spare new attributes, and what an object that saves itself has not brought back.

        The tensors that it had saved, and so `owed`, are not spared. Returns what is worth a word.
        """
        (taken, digest), wanted, lost = now, recorded.fingerprint, []
        found = trees.plain_differences(taken.fingerprint, wanted)
        absent = (path for path, _, then in found if then == trees.ABSENT)
        # One that the last fingerprint had is not new: it has been deleted.
        self._new.update(path for path in absent if trees.at(self._last, path) == trees.ABSENT)
        holds_owed = {path[: n + 1] for path in owed for n in range(len(path))}
        for path in trees.differing(
            taken.fingerprint | digest.entries, wanted | (recorded.digest or {})
        ):
            if (attribute := _of_a_self_saving_object(path, taken)) is None:
                continue
            owner = type(taken.self_saving[attribute[:-1]])
            if not may_be_saved(owner, attribute[-1]):
                path = attribute
            elif path in holds_owed:
                continue
            self._spared.add(path)
            # Nobody saves a spent gradient, and a library rebuilds its private attributes.
            is_public = is_user_code(owner) or not str(attribute[-1]).startswith("_")
            if is_public and hasattr(owner, "state_dict") and path[-1] != trees.GRAD:
                lost.append(path)
        return list(dict.fromkeys(lost))

    def _compare(self, recorded: Recorded, now: tuple[Taken, Digest]) -> _Found:
        """Mend what can be mended, and return what still differs."""
        wanted, (taken, digest), user_object = recorded.fingerprint, now, self._user_object
        self._new = {path for path in self._new if trees.at(wanted, path) == trees.ABSENT}
        self._last = dict(wanted)
        for tries in range(_MENDS + 1):
            ours = taken.fingerprint
            for path in trees.differing(ours, wanted) if taken.self_saving else ():
                attribute = _of_a_self_saving_object(path, taken)
                if attribute and attribute not in self._can_be_kept:
                    owner = taken.self_saving[attribute[:-1]]
                    self._can_be_kept[attribute] = may_come_back(
                        user_object.actor, user_object.live_objects, owner, attribute[-1]
                    )
            unkept = {path for path, can in self._can_be_kept.items() if not can}
            spared = self._spared | self._new | unkept
            found = trees.plain_differences(ours, wanted)
            plain = [path for path, *_ in found if not trees.is_under(path, spared)]
            if not plain or tries == _MENDS:
                break
            mending.mend(user_object.actor, user_object.live_objects, ours, wanted, spared)
            taken = user_object.fingerprint()
        if tries and recorded.digest is not None:
            digest = user_object.digest(taken, {})
        samples = [
            key
            for key in trees.changes(ours, wanted)
            if len(key) > 1 and not trees.is_under(key[1:], spared)
            if not (key in ours and key in wanted and _is_same(ours[key], wanted[key]))
        ]
        entries = trees.changes(digest.entries, recorded.digest or {})
        if recorded.digest is not None:
            self._in_doubt = self._doubtful(digest, entries)
        strict = [
            key for key in entries if key[0] == STRICT and not trees.is_under(key[1:], spared)
        ]
        return _Found(plain, samples, strict, taken, digest)

    def _doubtful(self, digest: Digest, differing: Collection[Path]) -> list[Path]:
        loose = {key: data for key, data in digest.entries.items() if key[0] == LOOSE}
        unread = (key for key, data in loose.items() if Entry.decode(data).form == UNREAD)
        paths = (key[1:] for key in (*differing, *unread) if key[0] == LOOSE)
        return [path for path in paths if not trees.is_under(path, self._spared | self._new)]

    @property
    def outcome(self) -> Check | None:
        if self._not_loaded:
            return Check.DIFFERS
        if self._unchecked_calls or self._in_doubt or self._left_out or not self._is_compared:
            return None
        return Check.ROUNDING if self._noisiest else Check.IDENTICAL

    def verdict(self) -> str:
        """Return the end of a notice. Only a state that was compared whole has lost no step."""
        if self._not_loaded:
            return f"{named(self._not_loaded)} did not come back as saved"
        if self._left_out:
            return self.warnings()[0]
        if not self._is_compared:
            return "its state was not compared with the one that died"
        if count := self._unchecked_calls:
            calls = "call" if count == 1 else f"{count} calls"
            noise = ", and samples of it differ as noise would" * (self._noisiest is not None)
            return f"its state was compared whole only before its last {calls}{noise}"
        if self._in_doubt:
            return f"{named(self._in_doubt)} may not be as it was, though the rest of its state is"
        if self._noisiest is None:
            return "no step lost"
        where = trees.shown(self._noisiest.key[1:])
        amount = f"by {self._noisiest.share:.1e} of how far the replay moved {where}"
        return f"its state differs by its kernels' noise alone, at most {amount}; no step lost"

    def warnings(self) -> list[str]:
        if not self._left_out:
            return []
        return [f"{named(self._left_out)} had changed, and is left out of what its owner saves"]


def _is_whole(recorded: Recorded, taken: Taken) -> bool:
    """Say whether a comparison has covered every byte. A small state needs no digest for that."""
    if recorded.digest is not None:
        return True
    return not taken.is_partial and is_exhaustive(recorded.fingerprint)


def _overlapping(paths: Iterable[Path], others: list[Path]) -> list[Path]:
    return [p for p in paths if any(p[: len(each)] == each[: len(p)] for each in others)]


def _is_same(one: bytes, other: bytes) -> bool:
    return Sample.decode(one).is_same(Sample.decode(other))


def _of_a_self_saving_object(path: Path, taken: Taken) -> Path | None:
    """Return the attribute that holds `path`, if its owner decides for itself what it saves."""
    return next((path[: n + 1] for n in range(len(path)) if path[:n] in taken.self_saving), None)


def is_exhaustive(fingerprint: Fingerprint) -> bool:
    """Say whether it covers every element of every tensor."""
    found = (Sample.decode(data) for key, data in fingerprint.items() if len(key) > 1)
    return all(each.whole is not None or math.prod(each.shape) <= ELEMENTS for each in found)
