"""Compares a recovering actor with the journal's fingerprints, and mends its small plain values."""

import math
from collections.abc import Collection, Iterable

from raykeep.actor.user_object import UserObject
from raykeep.errors import Diverged
from raykeep.state import mending, trees
from raykeep.state.attributes import may_be_saved
from raykeep.state.fingerprint import Taken
from raykeep.state.rounding import RoundingJudge
from raykeep.state.samples import ELEMENTS, Sample, contents
from raykeep.state.trees import Fingerprint, Path
from raykeep.state.user_code import is_user_code
from raykeep.store.states import Check

_MENDS = 3  # a thread of the user's may change a value again
_NAMED = 4


def named(paths: Iterable[Path]) -> str:
    names = list(dict.fromkeys(map(trees.shown, paths)))
    return ", ".join(names[:_NAMED]) + f" and {len(names) - _NAMED} more" * (len(names) > _NAMED)


class StateCheck:
    """One pass of one recovery. A method raises `Diverged` if what differs cannot be mended."""

    def __init__(self, user_object: UserObject) -> None:
        self._user_object = user_object
        self._judge = RoundingJudge()
        self._spared: set[Path] = set()  # what no checkpoint brings back
        self._new: set[Path] = set()  # built now, and spared until the journal has it too
        self._last: Fingerprint = {}  # that was compared with
        self._rounded: dict[Path, float] = {}
        self._not_loaded: list[Path] = []
        self._left_out: list[Path] = []
        self._is_compared = True  # as there is no state yet
        self._unchecked_calls = 0

    def leave_out(self, paths: Iterable[Path]) -> None:
        """Compare these no more, as others change them too."""
        self._spared.update(paths)

    def after_load(
        self,
        saved: Fingerprint | None,
        in_state_dicts: Collection[object],
        built: Fingerprint,
        *,
        is_last_resort: bool,
    ) -> None:
        """Compare with the state that was saved. A snapshot has no better one behind it."""
        self._is_compared = False
        if saved is None:
            return
        self._judge.start_from(saved)
        samples = saved.items() if in_state_dicts else ()
        owed = [
            key[1:] for key, data in samples if len(key) > 1 and contents(data) in in_state_dicts
        ]
        lost = self._spare_what_is_not_kept(saved, owed)
        changed = _differing(saved, built) if lost else []
        self._left_out = [p for p in lost if any(p[: len(c)] == c[: len(p)] for c in changed)]
        differing = self._compare(saved)
        if differing and not is_last_resort:
            raise Diverged(f"its checkpoint does not bring back {named(differing)}")
        self._not_loaded = differing
        self._spared.update(differing)

    def after_setup(self, wanted: Fingerprint, changes: trees.Changes) -> None:
        """Compare after a setup call, which may well build something else than it did at first.

        That matters only if a later call has depended on it, and then shows after that call.
        """
        self._judge.follow(changes)
        self._spare_what_is_not_kept(wanted)
        self._is_compared = not self._compare(wanted)

    def after_call(self, wanted: Fingerprint, changes: trees.Changes, method: str) -> None:
        self._judge.follow(changes)
        if differing := self._compare(wanted):
            after = f"after {method} is replayed, " if method else "after its replay, "
            verb = "differs" if len(differing) == 1 else "differ"
            raise Diverged(f"{after}{named(differing)} {verb} from the state that died")

    def passed(self, changes: trees.Changes | None, *, is_call: bool) -> None:
        """Note a record after which nothing can be compared."""
        self._judge.follow(changes or {})
        self._unchecked_calls += is_call

    def _spare_what_is_not_kept(
        self, wanted: Fingerprint, owed: Collection[Path] = ()
    ) -> list[Path]:
        """Spare new attributes, and what an object that saves itself has not brought back.

        The tensors that it had saved, and so `owed`, are not spared. Returns what is worth a word.
        """
        taken, lost = self._user_object.fingerprint(), []
        found = trees.plain_differences(taken.fingerprint, wanted)
        absent = (path for path, _, then in found if then == trees.ABSENT)
        # One that the last fingerprint had is not new: it has been deleted.
        self._new.update(path for path in absent if trees.at(self._last, path) == trees.ABSENT)
        holds_owed = {path[: n + 1] for path in owed for n in range(len(path))}
        for path in _differing(taken.fingerprint, wanted):
            if (attribute := _of_a_self_saving_object(path, taken)) is None:
                continue
            owner = taken.self_saving[attribute[:-1]]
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

    def _compare(self, wanted: Fingerprint) -> list[Path]:
        """Mend what can be mended, and return the paths that still differ."""
        self._new = {path for path in self._new if trees.at(wanted, path) == trees.ABSENT}
        self._last = dict(wanted)
        user_object, spared = self._user_object, self._spared | self._new
        for tries_left in reversed(range(_MENDS + 1)):
            now = (taken := user_object.fingerprint()).fingerprint
            for path in _differing(now, wanted) if taken.self_saving else ():
                attribute = _of_a_self_saving_object(path, taken)
                if attribute and not may_be_saved(taken.self_saving[attribute[:-1]], attribute[-1]):
                    self._spared.add(attribute)  # such as an engine, whose insides no one may set
            spared |= self._spared
            found = trees.plain_differences(now, wanted)
            plain = [path for path, *_ in found if not trees.is_under(path, spared)]
            if not plain or not tries_left:
                break
            mending.mend(user_object.actor, user_object.live_objects, now, wanted, spared)
        judgement = self._judge.judge(now, wanted, spared)
        self._rounded, self._is_compared, self._unchecked_calls = judgement.rounded, True, 0
        return plain + judgement.differing

    @property
    def outcome(self) -> Check | None:
        if self._not_loaded:
            return Check.DIFFERS
        if self._unchecked_calls or not self._is_compared:
            return None
        return Check.ROUNDING if self._rounded else Check.IDENTICAL

    def verdict(self) -> str:
        """Return the end of a notice. Only a state that was compared has lost no step."""
        if self._not_loaded:
            return f"{named(self._not_loaded)} did not come back as saved"
        if not self._is_compared:
            return "its state was not compared with the one that died"
        if count := self._unchecked_calls:
            calls = "call" if count == 1 else f"{count} calls"
            return f"its state was compared only before its last {calls}, which had no fingerprint"
        if not self._rounded:
            return "no step lost"
        path = max(self._rounded, key=self._rounded.__getitem__)
        amount = f"by {self._rounded[path]:.1e} of its size in {trees.shown(path)}"
        return f"its state differs by rounding alone, at most {amount}; no step lost"

    def warnings(self) -> list[str]:
        if not self._left_out:
            return []
        return [f"{named(self._left_out)} had changed, and is left out of what its owner saves"]


def _differing(one: Fingerprint, other: Fingerprint) -> list[Path]:
    tensors = [key[1:] for key in trees.changes(one, other) if len(key) > 1]
    return [path for path, *_ in trees.plain_differences(one, other)] + tensors


def _of_a_self_saving_object(path: Path, taken: Taken) -> Path | None:
    """Return the attribute that holds `path`, if its owner decides for itself what it saves."""
    return next((path[: n + 1] for n in range(len(path)) if path[:n] in taken.self_saving), None)


def is_exhaustive(fingerprint: Fingerprint) -> bool:
    """Say whether it covers every element of every tensor."""
    found = (Sample.decode(data) for key, data in fingerprint.items() if len(key) > 1)
    return all(each.whole is not None or math.prod(each.shape) <= ELEMENTS for each in found)
