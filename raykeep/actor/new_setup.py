"""Makes a resumed script's `__init__` and setup calls take effect, or refuses them by name.

They take the place of the stored ones, which settles the transient attributes. A kept value that is
a copy of a changed argument or run setting, or is a setting of a model, takes the new value if no
call has changed it since it was built. Whatever else they now build differently would be
overwritten by the checkpoint, and is refused, unless it differs at every build, as a uuid does. A
second build shows that.
"""

import math
import os
import pickle
import socket
from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any

from raykeep.actor.user_object import UserObject
from raykeep.calls.outbox import Replies
from raykeep.calls.serialization import has_dead_handle
from raykeep.errors import Refused
from raykeep.log import ignoring
from raykeep.replay.records import Record
from raykeep.replay.writer import JournalWriter
from raykeep.state import mending, trees
from raykeep.state.fingerprint import of_value, top_level
from raykeep.state.samples import Sample
from raykeep.state.schedules import FOLLOWERS, rescaled
from raykeep.state.styles import Style, style_of
from raykeep.state.trees import Fingerprint, Path, named
from raykeep.store.documents import UnreadableFile

_SHORTEST_TEXT = 4  # that is not in another by chance


def built_by(setups: Iterable[Record]) -> Fingerprint:
    """Return the fingerprint of what these calls built."""
    built: Fingerprint = {}
    for record in setups:
        trees.apply(built, record.fingerprint or {})
    return built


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
    """Matches the script's setup calls with the `stored` ones, by their method and its count."""

    def __init__(
        self,
        stored: Mapping[float, Record],
        rehearsed: Iterable[Record],
        new_settings: Mapping[str, Any],
        *,
        is_new_code: bool,
    ) -> None:
        self.substitutes: dict[float, Record] = {}
        self._is_new_code = is_new_code or bool(new_settings)  # which it may read from anywhere
        self._changes: list[str] = []  # in words
        self._new_values: set[bytes] = set()
        self._new_texts: set[str] = set()
        self._old: list[Record] = []
        self._new = list(rehearsed)
        for key, value in new_settings.items():
            self._note(f"the new {key}", [of_value(key, value)])
        counts: Counter[str] = Counter()
        at = 0.0
        for new in self._new:
            matches = [each for each, old in stored.items() if old.method == new.method]
            counts[new.method] += 1
            if counts[new.method] <= len(matches):
                at = matches[counts[new.method] - 1]
                self._substitute(at, stored[at], new)
            else:
                later = (each for each in (*stored, *self.substitutes) if each > at)
                at = (at + min([math.floor(at) + 1, *later])) / 2
                self.substitutes[at] = new
                self._note(f"the new call of {new.method}", (new.given or {}).values())

    def _substitute(self, at: float, old: Record, new: Record) -> None:
        self._old.append(old)
        then, now = old.given, new.given or {}
        for name in now:
            if then is not None and then.get(name) != now[name]:
                self._note(f"the argument {name} of {new.method}", [now[name]])
                self._new_texts |= _texts(now[name]) - _texts(then.get(name, {}))
        is_stale = old.arguments is not None and has_dead_handle(old.arguments)
        if then != now or is_stale or self._is_new_code or old.arguments != new.arguments:
            exchanges = {"sent": old.sent, "replies": old.replies, "published": old.published}
            self.substitutes[at] = replace(new, before=old.before or new.before, **exchanges)  # type: ignore[arg-type]

    def _note(self, change: str, arguments: Iterable[Fingerprint]) -> None:
        self._changes.append(change)
        for each in arguments:
            self._new_values.update(map(trees.encode, _leaves(each)))

    def _is_a_copy(self, leaf: Any) -> bool:
        """Say whether a value is from a changed argument. A path may have been made longer."""
        text = _as_text(leaf)
        is_longer = text is not None and any(each in text for each in self._new_texts)
        return is_longer or trees.encode(leaf) in self._new_values

    def _is_comparable(self) -> bool:
        return all(each.fingerprint is not None for each in self._old)

    def needs_a_second_build(self) -> bool:
        """Say whether the changes seem to have built something that is no copy of them."""
        if not self._is_comparable() or not self._changes:
            return False
        old, new = built_by(self._old), built_by(self._new)
        leaves = (leaf for _, after, _ in _differences(new, old) for leaf in trees.leaves(after))
        return not all(map(self._is_a_copy, leaves)) or bool(_differing_tensors(new, old))

    def apply(self, user_object: UserObject, second_build: Fingerprint | None) -> list[str]:
        """Give the restored actor its new values. Returns what the user should know of that."""
        if not self._is_comparable() or not (self._changes or self._is_new_code):
            return []
        old, new = built_by(self._old), built_by(self._new)
        now = user_object.fingerprint().fingerprint
        pending = [each for each in _differences(new, old) if not _is_at(now, each[0], each[1])]
        if not self._changes:
            kept = [path for path, _, before in pending if _is_at(now, path, before)]
            text = f"its edited code builds {named(kept)} differently; the run's own value is kept"
            return [text] if kept else []
        wanted, again, models = dict(now), second_build or new, _models(user_object.actor)
        scheduled: dict[Path, Any] = {}
        for path, after, before in pending:
            is_a_setting = path[0] in models and not _varies(again, path, after)
            follows = is_a_setting or all(map(self._is_a_copy, trees.leaves(after)))
            if follows and _is_at(now, path, before):
                _set(wanted, path, after)
                if (rate := _scheduled_rate(path)) and trees.at(now, rate) != trees.ABSENT:
                    scheduled[rate] = rescaled(trees.at(now, rate), before, after)
        for path, value in scheduled.items():
            _set(wanted, path, value)
        mending.mend(user_object.actor, user_object.live_objects, now, wanted, set())
        now = user_object.fingerprint().fingerprint
        varies = _overwritten(old, new, again, now)
        varies = {p: v for p, v in varies.items() if not _is_at(now, p, scheduled.get(p, ...))}
        changes = " and ".join(self._changes)
        if dropped := [path for path, always in varies.items() if not always]:
            raise Refused(
                f"a resume would drop {changes}: {named(sorted(dropped, key=str))} is now built "
                "differently, and the run's own value would replace that. Put it back as it was, "
                "or make that attribute transient, or change it with a call inside the loop"
            )
        notes = []
        if taken := [path for path, *_ in pending if path not in varies]:
            notes.append(f"new values from {changes}: {named(taken)}")
        if varies:
            varying = named(sorted(varies, key=str))
            notes.append(f"{varying} differs at every build, so the run's own value is kept")
        return notes


def _set(fingerprint: Fingerprint, path: Path, value: Any) -> None:
    tree = trees.with_subtree(trees.tree_of(fingerprint, path[0]), path[1:], value)
    fingerprint[path[:1]] = trees.encode(tree)


def _scheduled_rate(path: Path) -> Path | None:
    """Return where the current learning rate is, if `path` is that of its schedule's base."""
    rate = tuple(FOLLOWERS.get(each, each) for each in path)
    return None if rate == path else rate


def _overwritten(
    old: Fingerprint, new: Fingerprint, again: Fingerprint, now: Fingerprint
) -> dict[Path, bool]:
    """Find what is newly built and is not in the state, and say of each if it always varies."""
    found = {
        path: _varies(again, path, after)
        for path, after, _ in _differences(new, old)
        if not _is_at(now, path, after)
    }
    for key in _differing_tensors(new, old):
        if not _is_same_sample(new[key], now.get(key)):
            has_same_form = Sample.decode(new[key])[:2] == Sample.decode(old[key])[:2]
            found[key[1:]] = has_same_form and not _is_same_sample(new[key], again.get(key))
    return found


def _models(actor: Any) -> set[str]:
    attributes = top_level(actor).items()
    return {name for name, value in attributes if style_of(type(value)) is Style.MODULE}


def _varies(again: Fingerprint, path: Path, built: Any) -> bool:
    return not _is_at(again, path, built) or _names_this_process(built)


def _differences(new: Fingerprint, old: Fingerprint) -> list[tuple[Path, Any, Any]]:
    """Leave out a cached `hash`, as transformers' configs have: each process salts it anew."""

    def is_a_hash(name: object, value: object) -> bool:
        return type(value) is int and str(name).startswith("_") and str(name).endswith("hash")

    return [
        each for each in trees.plain_differences(new, old) if not is_a_hash(each[0][-1], each[1])
    ]


def _differing_tensors(new: Fingerprint, old: Fingerprint) -> list[Path]:
    both = (key for key in new.keys() & old.keys() if len(key) > 1)
    return [key for key in both if not _is_same_sample(new[key], old[key])]


def _names_this_process(leaf: Any) -> bool:
    """Say whether a value is this process's id or host, or text that holds one."""
    own, text = (str(os.getpid()), socket.gethostname()), _as_text(leaf) or ""
    return str(leaf) in own or any(len(each) >= _SHORTEST_TEXT and each in text for each in own)


def _leaves(argument: Fingerprint) -> list[Any]:
    roots = (trees.tree_of(argument, key[0]) for key in argument if len(key) == 1)
    return [leaf for root in roots for leaf in trees.leaves(root)]


def _as_text(leaf: Any) -> str | None:
    is_value = type(leaf) is tuple and leaf[0] == trees.VALUE
    value = pickle.loads(leaf[1]) if is_value else leaf
    return os.fsdecode(value) if isinstance(value, str | os.PathLike) else None


def _texts(argument: Fingerprint) -> set[str]:
    texts = map(_as_text, _leaves(argument))
    return {each for each in texts if each is not None and len(each) >= _SHORTEST_TEXT}


def _is_at(fingerprint: Fingerprint, path: Path, tree: object) -> bool:
    return trees.encode(trees.at(fingerprint, path)) == trees.encode(tree)


def _is_same_sample(one: bytes, other: bytes | None) -> bool:
    return other is not None and Sample.decode(one).is_same(Sample.decode(other))
