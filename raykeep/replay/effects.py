"""Records what a call does outside its actor, and answers its replay from that record."""

import sys
from collections import Counter
from collections.abc import Callable
from typing import Any, TypeVar

import ray

from raykeep._ray import submissions
from raykeep.calls import scope
from raykeep.calls.effects import Effect, EffectKey, Effects
from raykeep.calls.messages import Header
from raykeep.calls.methods import Kind
from raykeep.calls.outbox import refs_for
from raykeep.calls.serialization import fetch, pack, pack_error, storable, unpack
from raykeep.errors import Diverged, RaykeepError
from raykeep.state import rng
from raykeep.util.log import ignoring

T = TypeVar("T")
_OWN_REFERENCES = 2  # from the tuple that holds a ref, and as the argument of `getrefcount`


def _observer() -> "CallEffects | None":
    effects = running.effects if (running := scope.current()) else None
    return effects if effects is not None and effects.records_replies else None


class PlainCalls:
    """An actor's calls to plain actors and tasks whose replies are not in its journal yet.

    A replay makes those again. Nothing waits for them, as a task may well outlast a step.
    """

    def __init__(self) -> None:
        submissions.observe(_observer)
        self._pending: dict[EffectKey, tuple[ray.ObjectRef[Any], ...]] = {}
        self._passed_on: set[str] = set()  # the ids of those refs that other calls were given

    def add(self, key: EffectKey, refs: Any, arguments: list[Any]) -> None:
        self.pass_on(arguments)
        refs = tuple(refs) if isinstance(refs, list) else (refs,)
        if refs and all(isinstance(each, ray.ObjectRef) for each in refs):  # and not a stream
            self._pending[key] = refs

    def pass_on(self, arguments: Any) -> None:
        if self._pending:
            self._passed_on.update(a.hex() for a in arguments if isinstance(a, ray.ObjectRef))

    def names(self) -> list[str]:
        """Name the methods and tasks that have not answered. Any thread may ask."""
        return [name for _, name, _ in list(self._pending)]

    def arrived(self) -> Effects:
        """Take the replies that are here."""
        if not self._pending:
            return {}
        keys = {refs[0]: key for key, refs in self._pending.items()}
        ready, _ = ray.wait(list(keys), num_returns=len(keys), timeout=0, fetch_local=False)
        found = {}
        for key in map(keys.__getitem__, ready):
            refs = self._pending.pop(key)
            with ignoring(Exception):  # it cannot be stored, so a replay asks again
                found[key] = Effect(tuple(fetch(each, wait_for_inner=False) for each in refs))
        return found

    def settled(self) -> Effects:
        """Take those too, and the calls whose refs the user has dropped, as after a log line."""
        found = self.arrived()
        for key in [key for key, refs in self._pending.items() if self._is_dropped(refs)]:
            error = RaykeepError(f"the reply of {key[1]} was not recorded, as nothing held its ref")
            found[key] = Effect((pack_error(key[1], error),) * len(self._pending.pop(key)))
        if not self._pending:
            self._passed_on.clear()
        return found

    def _is_dropped(self, refs: "tuple[ray.ObjectRef[Any], ...]") -> bool:
        return all(
            sys.getrefcount(refs[n]) <= _OWN_REFERENCES and refs[n].hex() not in self._passed_on
            for n in range(len(refs))
        )


class CallEffects:
    """The effects of one call. `recorded` has those of its earlier runs: all, if `is_complete`.

    `journal` stores new ones at once, so that they survive a death later in the same call. It is
    None in the replay of a finished call. A setup or `latest` call is made again to rebuild
    something, so its calls to plain actors and tasks are really made each time.
    """

    def __init__(
        self,
        header: Header,
        kind: Kind,
        recorded: Effects,
        plain_calls: PlainCalls,
        journal: Callable[[Effects], None] | None,
        *,
        is_complete: bool = False,
    ) -> None:
        self._header = header
        self._recorded = recorded
        self._plain_calls = plain_calls
        self._journal = journal
        self._is_complete = is_complete
        self._counts: Counter[str] = Counter()
        self.records_replies = kind in (Kind.CHANGING, Kind.READONLY)
        self.for_the_record: Effects = {}  # what the finished call's own record must hold
        # What must be in the journal before anything that may depend on it leaves the running call.
        self._unjournalled: Effects = {}

    def _next_key(self, name: str) -> EffectKey:
        self._counts[name] += 1
        return self._header.call_id, name, self._counts[name]

    def once(self, name: str, run: Callable[[], Any]) -> Any:
        key = self._next_key(f"once({name})")
        with scope.suspended():
            if (effect := self._recorded.get(key)) is None:
                return self._run(key, name, run)
            self._note(key, effect)
            rng.restore(effect.generators or {})
            value = unpack(effect.values[0])
        if effect.raised:
            raise value.cause
        return value

    def _note(self, key: EffectKey, effect: Effect) -> None:
        if not self.records_replies:  # a checkpoint keeps such a call's record, and no other
            self.for_the_record[key] = effect

    def _run(self, key: EffectKey, name: str, run: Callable[[], Any]) -> Any:
        journal, before = self._journal, rng.capture()
        if journal is None and not self.records_replies:  # edited code, which must still build
            return run()
        if journal is None:
            raise Diverged(f"it asks for {key[1]} more often than it did at first")

        def record(packed: Any, *, raised: bool) -> None:
            self._note(key, effect := Effect((packed,), raised, rng.changes(rng.capture(), before)))
            journal(self.take_unjournalled() | {key: effect})

        try:
            value = run()
        except Exception as error:
            record(pack_error(name, error), raised=True)
            raise
        try:
            unpack(packed := storable(pack(value)))
        except Exception as error:
            refusal = RaykeepError(f"what {name} returns cannot be journalled: {error}")
            record(pack_error(name, refusal), raised=True)
            raise refusal from error
        record(packed, raised=False)
        return value

    def submit(self, label: str, arguments: list[Any], send: Callable[[], Any]) -> Any:
        key = self._next_key(label)
        with scope.suspended():
            effect = self._recorded.get(key)
            if effect is not None and effect.values:
                return refs_for(effect.values)
            if effect is None and self._is_complete:  # it might take from a queue, say
                raise Diverged(f"it calls {label} more often than it did at first")
            self.for_the_record[key] = Effect(())
            self._plain_calls.add(key, refs := send(), arguments)
            return refs

    def add_try(self, label: str, own: T) -> list[T]:
        """Note a request for a stream, and return it after those that dead processes made for it.

        Its items are not journalled. So an earlier request counts if the call then did something
        that outlasts a death, since the rest of the call must go with the same items.
        """
        key = self._next_key(f"tries({label})")
        earlier = self._recorded.get(key) if self._journal is not None else None
        tries: list[T] = [*(unpack(earlier.values[0]) if earlier else ()), own]
        self._unjournalled[key] = Effect((pack(tries),))
        return tries

    def take_unjournalled(self) -> Effects:
        taken, self._unjournalled = self._unjournalled, {}
        return taken

    def fetched(self) -> None:
        if self._journal is not None:
            with scope.suspended():
                if arrived := self._plain_calls.arrived():
                    self._journal(self.take_unjournalled() | arrived)


class UnrecordedEffects:
    """Takes the place of `CallEffects` in a read-only call, and only notes whether it has any."""

    records_replies = True

    def __init__(self) -> None:
        self.has_any = False  # so that no replay could give the call what it got

    def once(self, name: str, run: Callable[[], Any]) -> Any:
        self.has_any = True
        return run()

    def submit(self, label: str, arguments: list[Any], send: Callable[[], Any]) -> Any:
        return self.once(label, send)

    def add_try(self, label: str, own: T) -> list[T]:
        return [own]

    def take_unjournalled(self) -> Effects:
        return {}

    def fetched(self) -> None:
        pass
