"""Makes a resumed script's `__init__` and setup calls take effect, or refuses them by name.

They take the place of the stored ones, which settles the transient attributes. If an argument or a
setting of the run has changed, the kept state is then merged with what they have built.
"""

import math
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from functools import partial
from typing import Any

from raykeep.actor.process import given
from raykeep.actor.process.user_object import INIT, UserObject
from raykeep.calls.outbox import Replies
from raykeep.calls.serialization import has_dead_handle
from raykeep.change import merge, schedules
from raykeep.change.chance import GLOBAL, IN_A_LIBRARY, Chance
from raykeep.change.merge import Merge, Merged
from raykeep.change.values import NewSettings, Values
from raykeep.change.whole import Description, differences, parts_of
from raykeep.distributed.coordinator import Coordinator
from raykeep.errors import Refused
from raykeep.replay.records import Record, built_by
from raykeep.replay.writer import JournalWriter
from raykeep.state import trees
from raykeep.state.samples import Sample
from raykeep.state.trees import Fingerprint, Path, named
from raykeep.store.documents import UnreadableFile
from raykeep.util.log import ignoring

_GENERATORS = "python", "numpy", "torch", "cuda"


def _description_after(setups: list[Record]) -> Description:
    if not setups or any(each.built is None or each.digest is None for each in setups):
        return Description(built_by(setups))
    digest: Fingerprint = {}
    for record in setups:
        trees.apply(digest, record.digest or {})
    return Description(built_by(setups), digest, (setups[-1].built or {})["details"])


def rehearsed_setups(writer: JournalWriter) -> list[Record]:
    """Return the script's setup calls, each with the replies that came after it had ended."""
    setups = list(writer.state.setup_calls.setups.values())
    replies: Replies = {}
    if any(each.sent for each in setups):
        with ignoring(UnreadableFile):  # a save has pruned it
            for _, data in writer.journal.read(0):
                replies |= Record.decode(data, writer.journal.folder).replies
    return [
        replace(each, replies={c: replies[c] for c in each.sent if c in replies} | each.replies)
        for each in setups
    ]


class NewSetup:
    """Matches the script's setup calls with the `stored` ones, by their method and its count.

    Call `set_aside` when they have built the actor, and `apply` once the run's state is back.
    """

    def __init__(
        self,
        user_object: UserObject,
        stored: Mapping[float, Record],
        rehearsed: Iterable[Record],
        settings: NewSettings,
        *,
        is_new_code: bool,
        is_resized: bool,
    ) -> None:
        if stored and (notes := next(iter(stored.values())).built) is not None:
            settings = settings.since(notes["settings"])
        self._user_object = user_object
        self._settings = settings
        self._is_new_code = is_new_code
        self._is_resized = is_resized
        self._new = list(rehearsed)
        self._old: list[Record] = []
        self._merge: Merge | None = None
        self._changes = list(settings.in_words())
        self._unchanged_calls = 0  # that come before any change
        self._is_in_doubt = False  # only samples of a large argument were recorded
        self.arguments = given.ArgumentHashes({}, {})
        self.substitutes = self._matched(stored)

    def _matched(self, stored: Mapping[float, Record]) -> dict[float, Record]:
        """Return the calls that take the stored ones' places, and those that are added."""
        placed: dict[float, Record] = {}
        counts: Counter[str] = Counter()
        at = 0.0
        for new in self._new:
            matches = [each for each, old in stored.items() if old.method == new.method]
            counts[new.method] += 1
            if counts[new.method] <= len(matches):
                old = stored[at := matches[counts[new.method] - 1]]
                self._compare(old, new, f"{new.method} {counts[new.method]}")
                exchanges = {"sent": old.sent, "replies": old.replies, "published": old.published}
                placed[at] = replace(new, before=old.before or new.before, **exchanges)  # type: ignore[arg-type]
            else:
                later = (each for each in (*stored, *placed) if each > at)
                at = (at + min([math.floor(at) + 1, *later])) / 2
                placed[at] = new
                self._changes.append(f"the new call of {new.method}")
            self._unchanged_calls += not self._changes
        if self._changes or self._is_new_code or any(old.built is None for old in self._old):
            return placed
        # The state stays as the stored calls have built it, so their description of it stays too.
        return {
            at: replace(stored[at], arguments=new.arguments, effects=new.effects)
            for at, new in placed.items()
            if _has_other_bytes(stored[at], new)
        }

    def _compare(self, old: Record, new: Record, call: str) -> None:
        self._old.append(old)
        then, now = given.described(old.given, old.built), given.described(new.given, new.built)
        for name in now if old.given is not None else ():
            if old.built is None:
                self._is_in_doubt |= bool(now[name].digest)
                now[name] = now[name].sampled()
            ours = given.hashes(call, now[name])
            theirs = given.hashes(call, then[name]) if name in then else {}
            self.arguments.old.update(theirs)
            self.arguments.new.update(ours)
            if ours != theirs:
                self._changes.append(f"the argument {name} of {new.method}")

    def set_aside(self) -> None:
        if not (self._changes or self._is_in_doubt) or not self._is_comparable():
            return
        first, built = _description_after(self._old), _description_after(self._new)
        changes = " and ".join(self._changes) or "any change in a large argument"
        may_differ = self._may_differ(built) if self._changes else lambda path: False
        self._merge = Merge(self._user_object, first, built, changes, self._chance(), may_differ)
        # A generator that starts only in `__init__`, as CUDA's does, cannot be set back before it.
        if self._strayed() - {"python", "numpy", *self._old[0].before}:
            samples = ((k[1:], data) for k, data in built.fingerprint.items() if len(k) > 1)
            self._merge.random_weights = {
                p for p, data in samples if Sample.decode(data).is_learned
            }

    def _is_comparable(self) -> bool:
        return all(each.fingerprint is not None for each in self._old)

    def _may_differ(self, built: Description) -> Callable[[Path], bool]:
        """Return a test of whether the changes can be why a value is built differently."""
        now = parts_of(built)
        if self._is_resized:  # which builds other shards, and whatever is made from the rank
            is_asked = bool(self._settings.in_words())
            return lambda p: schedules.is_a_setting(now, p) or (is_asked and not now.at(p).tag)
        before = parts_of(_description_after(self._new[: self._unchanged_calls]))
        return lambda path: not self._unchanged_calls or before.at(path) != now.at(path)

    def _chance(self) -> Chance:
        """A rehearsal begins with the first launch's generators, so the same draws repeat."""
        seen = {each for call in self._new for each in (call.built or {}).get("chance", ())}
        in_arrays = f"{GLOBAL}, and now other ones" if self._strayed() else ""
        anywhere = max(seen - {GLOBAL, IN_A_LIBRARY}, default="")
        return Chance(anywhere, IN_A_LIBRARY if IN_A_LIBRARY in seen else in_arrays)

    def _strayed(self) -> set[str]:
        """Name the global generators that the two builds have left in different states."""
        then, now = (
            {name: state for each in calls for name, state in each.after.items()}
            for calls in (self._old, self._new)
        )
        return {name for name in _GENERATORS if name in now and then.get(name) != now[name]}

    def apply(self, coordinator: Coordinator) -> Merged:
        """Give the restored actor its new values. The ranks all refuse, or all call `on_change`."""
        actor, found = self._user_object.actor, self._merge
        line, hook = merge.a_method_for(type(actor)), None
        is_changed = coordinator.on_each_rank(partial(self._judge, merge.has_on_change(actor)))
        if not coordinator.agree(lambda: is_changed, any):
            return Merged(self._notes_on_new_code(), is_altered=False)
        if merge.has_on_change(actor):
            hook = self._call_on_change
        if found is None:
            nothing = Description({})
            changes = " and ".join(self._changes) or "another rank's new arguments"
            found = Merge(self._user_object, nothing, nothing, changes, Chance())
        merged = coordinator.on_each_rank(partial(found.apply, hook, line))
        if hook is None and not self._is_resized:
            coordinator.on_each_rank(partial(self._require_the_variables, line))
        return merged

    def _require_the_variables(self, line: str) -> None:
        """Refuse if a global that calls have changed is now built differently.

        The others are not restored, and one that an attribute holds too has been merged there.
        """
        surroundings = self._user_object.surroundings
        if not (kept := surroundings.present()) or not self._old:
            return
        first, built = ((e[-1].built or {}).get("variables", {}) for e in (self._old, self._new))
        if keys := [key for key in kept if first.get(key, built.get(key)) != built.get(key)]:
            now, state = given.variable_hashes(surroundings), self._user_object.fingerprint()
            run = parts_of(Description(state.fingerprint))
            paths = [(key,) for key in keys if now.get(key) != built.get(key)]
            if stuck := {p: merge.CHANGED for p in paths if run.at(p).tag != trees.ALIAS}:
                raise merge.refusal(" and ".join(self._changes), stuck, line)

    def _judge(self, has_a_hook: bool) -> bool:
        """Say whether there is a change to take."""
        cls = type(self._user_object.actor)
        if (found := self._merge) is not None:
            found.judge(is_in_doubt=self._is_in_doubt and not self._is_resized)
            if found.stuck and not has_a_hook:
                raise found.refusal(merge.a_method_for(cls))
            return bool(self._changes or found.stuck)
        if self._settings.in_words() and not has_a_hook and not self._user_object.is_stateless():
            raise Refused(
                f"a resume might drop {' and '.join(self._changes)}: the release that began this "
                f"run did not record how {cls.__name__} was built. {merge.AFTER_A_STEP}"
            )
        return bool(self._changes)

    def _call_on_change(self) -> None:
        user_object = self._user_object
        new = [user_object.arguments_of(each) for each in self._new]
        old = []
        for record in self._old:
            values = given.stored_values(record.given, record.built)
            with ignoring(Exception):  # it was given an actor of an earlier job, say
                values = (
                    values if record.method == INIT.method else user_object.arguments_of(record)
                )
            old.append(values)
        same = {
            n: v for n, v in new[0].items() if f"the argument {n} of __init__" not in self._changes
        }
        old[0] |= same
        user_object.call_on_change(
            _values(self._settings.old, self._old, old), _values(self._settings.new, self._new, new)
        )

    def _notes_on_new_code(self) -> list[str]:
        if not self._is_new_code or self._is_resized or not self._is_comparable():
            return []
        first, built = (parts_of(Description(built_by(each))) for each in (self._old, self._new))
        run = parts_of(Description(self._user_object.fingerprint().fingerprint))
        found = (path for path in differences(first, built) if not built.at(path).size)
        kept = [path for path in found if run.at(path) == first.at(path)]
        text = f"its edited code builds {named(kept)} differently; the run's own value is kept"
        return [text] if kept else []


def _has_other_bytes(old: Record, new: Record) -> bool:
    """Equal arguments may still hold the handle of another plain actor."""
    is_stale = old.arguments is not None and has_dead_handle(old.arguments)
    return is_stale or old.arguments != new.arguments


def _values(
    settings: Mapping[str, Any], calls: list[Record], arguments: list[dict[str, Any]]
) -> Values:
    """An argument hides a setting of its name. A later call's is then under `method.name`."""
    found: dict[str, Any] = {}
    for record, values in zip(calls, arguments, strict=True):
        taken = {f"{record.method}.{n}" if n in found else n: v for n, v in values.items()}
        found |= taken
    return Values({**settings, **found})
