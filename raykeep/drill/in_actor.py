"""Does an actor's part of a drill: it finds changes to transient state, and in read-only calls."""

import time
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from raykeep.actor.process.observer import ActorObserver
from raykeep.calls.methods import Kind
from raykeep.checkpoint.sharded import local_of
from raykeep.distributed.identity import ActorIdentity
from raykeep.drill.folder import Changes, Fingerprints, TrialFolder, differing
from raykeep.state import adapters, libraries
from raykeep.state.attributes import ObjectKind, attributes_of, has_own_state, kept_attributes, walk
from raykeep.state.full_hashes import fingerprints_of
from raykeep.state.transient import omitted
from raykeep.store import documents

_FIRST_CALLS, _CHEAP_SECONDS = 4, 0.05


def _kept(actor: Any) -> dict[Any, Any]:
    state = actor.state_dict() if has_own_state(actor) else kept_attributes(actor)
    return state if isinstance(state, dict) else {"state_dict()": state}


class Audit(ActorObserver):
    def __init__(self, trial: TrialFolder, identity: ActorIdentity) -> None:
        super().__init__(identity)
        self._trial = trial
        self._has_faults = trial.permission.exists()
        self._found = Changes(identity.label)
        self._calls: Counter[str] = Counter()
        self._seconds: dict[str, float] = {}

    @contextmanager
    def during_call(self, actor: Any, method: str, kind: Kind) -> Iterator[None]:
        """Note what a call changes but should not. If hashing is slow, later calls are sampled."""
        if self._has_faults or kind == Kind.LATEST:  # a restart makes such a call again
            yield
            return
        self._calls[method] += 1
        nth, began = self._calls[method], time.monotonic()
        is_due = (
            nth <= _FIRST_CALLS or not nth & (nth - 1) or self._seconds[method] < _CHEAP_SECONDS
        )
        if not is_due:
            yield
            return
        before = self._look(actor, kind)
        self._seconds[method] = time.monotonic() - began
        yield
        lists = self._found.in_readonly, self._found.transient
        count = sum(map(len, lists))
        for found, then, now in zip(lists, before, self._look(actor, kind), strict=True):
            for name in differing(then, now):
                found.setdefault(name, method)
        if sum(map(len, lists)) > count:
            documents.write(self._trial.changes(self.identity.label), self._found)

    def after_load(self, actor: Any) -> bool:
        """Change one kept tensor, if the drill asks for a divergence."""
        if not (request := self._trial.divergence(self.identity.label)).exists():
            return False
        for _, value, kind in walk(actor).values():
            if kind is ObjectKind.ARRAY and value.dtype.kind == "f" and value.flags.writeable:
                memory = value
            elif kind is ObjectKind.TENSOR and value.is_floating_point():
                memory = local_of(libraries.own_shard(value))
            else:
                continue
            if 0 not in memory.shape:
                memory += 1
                request.unlink()
                return True
        return False

    def report(self, actor: Any) -> Fingerprints:
        """Hash each kept attribute."""
        libraries.release_gathered(value for _, value, _ in walk(actor).values())
        return fingerprints_of(_kept(actor), omitted(actor))

    def _look(self, actor: Any, kind: Kind) -> tuple[Fingerprints, Fingerprints]:
        own, attributes = has_own_state(actor), attributes_of(actor)
        # A rank's own `state_dict` may hold collectives, and this call may be to one rank alone.
        kept = _kept(actor) if kind == Kind.READONLY and not (own and self.identity.size) else {}
        kept = {name: each for name, each in kept.items() if not adapters.for_generator(each)}
        names = attributes.keys() - (set() if own else kept_attributes(actor).keys())
        return fingerprints_of(kept), fingerprints_of(
            {name: attributes[name] for name in sorted(names)}
        )
