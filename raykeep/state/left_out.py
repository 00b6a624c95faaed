"""Keeps the attributes that calls have changed, of an object that has a `state_dict`.

Few such methods return everything. So those attributes are saved beside the state, and are set once
`load_state_dict` has run. A tensor that both hold is stored once.
"""

from collections.abc import Callable, Collection
from typing import Any, NamedTuple

from raykeep.state.attributes import ATOMS, assign, attributes_of, remove
from raykeep.state.signatures import Signature
from raykeep.state.user_code import code_hash
from raykeep.util.ownership import by_class

Sign = Callable[[Any], Signature]
_hash_of = by_class(code_hash)


class LeftOut(NamedTuple):
    changed: dict[str, Any]
    plain: dict[str, Any]  # the other numbers and text, in case the load sets them wrongly
    removed: list[str]
    unsaved: list[str]  # they cannot be saved or read, so only `load_state_dict` can restore them
    code: str  # the hash of its class's functions, without the values, which calls may change
    is_inner: bool  # it lies in another such object, whose `load_state_dict` may load it


class AsBuilt:
    """The signatures of an object's attributes, of those that no call has changed."""

    def __init__(self) -> None:
        self._signatures: dict[str, Signature] = {}
        self._changed: set[str] = set()

    def after_setup(self, attributes: dict[str, Any], sign: Sign) -> None:
        self._signatures = {n: sign(e) for n, e in attributes.items() if n not in self._changed}

    def notice(self, attributes: dict[str, Any], sign: Sign) -> None:
        for name in (attributes.keys() | self._signatures.keys()) - self._changed:
            built = self._signatures.get(name)
            if built is None or name not in attributes or sign(attributes[name]) != built:
                self._changed.add(name)

    def loaded(self, left_out: LeftOut) -> None:
        """A saved value may equal this process's built one, and still not the next process's."""
        self._changed.update(left_out.changed, left_out.removed)

    def left_out(
        self,
        value: Any,
        attributes: dict[str, Any],
        can_save: Callable[[Any], bool],
        *,
        is_inner: bool,
    ) -> LeftOut:
        changed = {n: e for n, e in attributes.items() if n in self._changed}
        saved = {name: each for name, each in changed.items() if can_save(each)}
        opaque = {name for name, each in self._signatures.items() if each.is_opaque}
        unsaved = ((changed.keys() | opaque) & attributes.keys()) - saved.keys()
        removed = sorted(self._changed - attributes.keys())
        plain = {n: e for n, e in attributes.items() if type(e) in ATOMS and n not in changed}
        return LeftOut(saved, plain, removed, sorted(unsaved), _hash_of(type(value)).code, is_inner)


class Loading:
    """One object's part in a restore. It is made before any `load_state_dict` has run.

    `left_out` is None if it was not recorded.
    """

    def __init__(
        self,
        value: Any,
        state: Any,
        left_out: LeftOut | None,
        sign: Sign,
        transient: Collection[str],
    ) -> None:
        self._value, self._state, self._sign, self._transient = value, state, sign, transient
        self._left_out = left_out = left_out or LeftOut({}, {}, [], [], "", False)
        self._before, self.is_inner = attributes_of(value), left_out.is_inner
        # Otherwise the load may have rebuilt something, or have converted an old state for new
        # code, and so what it sets must stay.
        self.is_exact = not left_out.unsaved and _hash_of(type(value)).is_of(left_out.code)
        names = () if self.is_exact else left_out.changed.keys() & self._before.keys()
        self._signatures = {name: sign(self._before[name]) for name in names}

    def load(self) -> None:
        """An inner object is left alone if it needs no load, or its owner's has seen to it."""
        now = attributes_of(self._value)
        if not (self.is_inner and (self.is_exact or any(self._is_touched(n, now) for n in now))):
            self._value.load_state_dict(self._state)

    def finish(self) -> None:
        now, left_out = attributes_of(self._value), self._left_out
        wanted, gone = dict(left_out.changed), set(left_out.removed)
        if self.is_exact:
            wanted |= {n: each for n, each in left_out.plain.items() if self._is_touched(n, now)}
            gone |= now.keys() - self._before.keys() - wanted.keys()
            wanted = {n: each for n, each in wanted.items() if not self._is_filled(n, each, now)}
        else:
            wanted = {n: each for n, each in wanted.items() if not self._is_touched(n, now)}
        for name in (gone & now.keys()).difference(self._transient):
            remove(self._value, name)
        assign(self._value, {n: each for n, each in wanted.items() if n not in self._transient})

    def _is_touched(self, name: str, now: dict[str, Any]) -> bool:
        if now.get(name, ...) is not self._before.get(name, ...):
            return True
        return name in self._signatures and self._sign(now[name]) != self._signatures[name]

    def _is_filled(self, name: str, saved: Any, now: dict[str, Any]) -> bool:
        """Say whether the load has rightly filled the built object, which others may hold too."""
        if name not in now or now[name] is not self._before.get(name, ...):
            return False
        return now[name] is saved or self._sign(now[name]) == self._sign(saved)
