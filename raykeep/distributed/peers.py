"""Handles a rank's exception, which may come of a peer's death or may leave a peer stuck.

If a peer waits in a collective that this rank will now never join, the call is abandoned: it takes
effect on no rank, each answers it with the exception, and the group restarts without it.
"""

import threading
import time
import uuid
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal, NamedTuple, NoReturn

import ray

from raykeep.calls.messages import Header, Outcome
from raykeep.calls.outbox import Outbox
from raykeep.context import Launch
from raykeep.distributed.broken_links import LinkBroken, is_broken_link, require_none_given_up
from raykeep.distributed.coordinator import Barrier, Coordinator
from raykeep.distributed.identity import ActorIdentity
from raykeep.distributed.pace import Pace, PaceRecorder
from raykeep.store.folder import file_name
from raykeep.util import disk, pickling

_ARRIVAL_SECONDS = 0.25  # between the calls that a caller makes to each rank in turn
_STUCK_SECONDS = 1.0
# Point-to-point messages and subgroups can put a stuck rank's count of collectives behind ours.
_STUCK_SECONDS_IF_BEHIND = 60.0
_REMEMBERED = 1000
_WAIT_FOR_PEERS = 0.25  # seconds, and as a share of the call's own
_NOTHING = nullcontext()


class CallAbandoned(Exception):
    """Ends the rank that raised, which restarts its group."""


class CallKey(NamedTuple):
    """Matches the ranks' calls: by method name, and call count since the last step."""

    barrier_at: int
    method: str
    nth: int


class PeerStatus(NamedTuple):
    """How far one rank is, as to the call that a peer asks about."""

    rendezvous: str | None
    stage: Literal["absent", "coming", "inside", "past"] = "absent"  # as to the call asked about
    call_id: str | None = None  # of that call on this rank
    collectives: int = 0
    in_collectives: bool = False  # the call that it is running has begun some
    resolving: bool = False
    sent: tuple[tuple[str, int], ...] = ()
    may_meet: bool = False  # it is past that call, but has yet to journal it


class Abandoned(NamedTuple):
    outcome: Outcome
    sent: tuple[tuple[str, int], ...]  # the numbers of its last calls to other actors


@dataclass
class _Calls:
    barrier_at: int = 0
    counts: Counter[str] = field(default_factory=Counter)
    call_ids: dict[CallKey, str] = field(default_factory=dict)


class Peers:
    """The peers of a lone actor, which has none. `RankPeers` says what each method is for."""

    def __init__(self) -> None:
        self.abandoned: dict[str, Abandoned] = {}  # in this launch, by call id

    def passed_barrier(self, position: int) -> None:
        pass

    def tracking(self, header: Header, *, replayed: bool) -> AbstractContextManager[None]:
        return nullcontext()

    def until_journalled(self) -> AbstractContextManager[None]:
        return _NOTHING

    def meet(self, coordinator: Coordinator, seconds: float) -> bool:
        return True

    def progress(self) -> tuple[int | None, bool]:
        return None, False

    def pace(self, step: int) -> Pace | None:
        return None

    def status(self, key: CallKey | None, *, expected: bool) -> PeerStatus:
        return PeerStatus(None)

    def require_alive(self) -> None:
        pass

    def check_error(self, error: BaseException) -> None:
        pass

    def resolve_error(self, outcome: Outcome, error: str) -> None:
        pass


class RankPeers(Peers):
    """The other ranks that joined the rendezvous whose id is `rendezvous`."""

    def __init__(
        self,
        launch: Launch,
        identity: ActorIdentity,
        rendezvous: str,
        count_collectives: Callable[[], int],
        outbox: Outbox,
    ) -> None:
        self._launch = launch
        self._identity = identity
        self._rendezvous = rendezvous
        self._collectives = count_collectives
        self._outbox = outbox
        self._handles: dict[str, Any] = {}
        self._lock = threading.Lock()
        self._calls = _Calls()
        self._last: CallKey | None = None
        self._live = False  # whether `_last` is running, and not as a replay
        self._collectives_before: int | None = None  # while a call runs
        self._resolving = False
        self._is_unjournalled = False
        self._unjournalled: CallKey | None = None  # a live call that has returned
        self._missed: Counter[str] = Counter()  # meetings in a row at which it waited in vain
        self._to_skip: Counter[str] = Counter()
        self._pace = PaceRecorder(self._collectives_in_call)
        self.abandoned = _read_abandoned(self._folder, identity.rank)

    @property
    def _folder(self) -> Path:
        return self._launch.watch.path / "abandoned" / file_name(self._identity.group)

    def passed_barrier(self, position: int) -> None:
        """Count calls anew from a step's end, at which all ranks had finished the same calls."""
        with self._lock:
            self._calls = _Calls(position)

    @contextmanager
    def tracking(self, header: Header, *, replayed: bool) -> Iterator[None]:
        """Count a call, and note that it is running. Raise if it gave up on a collective."""
        with self._lock:
            calls = self._calls
            self._last = CallKey(calls.barrier_at, header.method, calls.counts[header.method])
            calls.counts[header.method] += 1
            calls.call_ids[self._last] = header.call_id
            if len(calls.call_ids) > _REMEMBERED:
                del calls.call_ids[next(iter(calls.call_ids))]
            self._live, self._collectives_before = not replayed, self._collectives()
        try:
            yield
            require_none_given_up()
        finally:
            with self._lock:
                collectives = self._collectives_in_call() or 0
                self._unjournalled = self._last if self._is_unjournalled else None
                self._live, self._collectives_before = False, None
                self._pace.after_call(self._last, collectives)

    @contextmanager
    def until_journalled(self) -> Iterator[None]:
        """Span a live call and its record, between which it may `meet` its peers."""
        self._is_unjournalled = True
        try:
            yield
        finally:
            self._is_unjournalled, self._unjournalled = False, None

    def meet(self, coordinator: Coordinator, seconds: float) -> bool:
        """Wait for every rank to finish the call that took these seconds here. True on all or none.

        The wait is short, as a peer may need this rank's reply or its next call first. Each rank
        asks only the next one whether it is coming: if any is not, one that waits learns of it.
        """
        key, identity, began = self._last, self._identity, time.monotonic()
        assert key is not None
        if self._to_skip[key.method] > 0:
            self._to_skip[key.method] -= 1
            return False
        following, ask_at = identity.all()[(identity.rank + 1) % identity.size], began + 0.02

        def is_hopeless() -> bool:
            nonlocal ask_at
            if (now := time.monotonic()) < ask_at:
                return False
            ask_at, peer = now + min(now - began, 1.0), self._ask(key, [following])[following]
            return peer.stage == "absent" or (peer.stage == "past" and not peer.may_meet)

        name, timeout = f"{coordinator.exchanges}/{key}", _WAIT_FOR_PEERS * (1 + seconds)
        if has_met := coordinator.barrier(Barrier(name, timeout, is_hopeless)):
            del self._missed[key.method]
        elif time.monotonic() - began >= timeout:
            self._missed[key.method] += 1
            self._to_skip[key.method] = 2 ** (self._missed[key.method] - 1) - 1
        return has_met

    def _collectives_in_call(self) -> int | None:
        before = self._collectives_before
        return None if before is None else self._collectives() - before

    def progress(self) -> tuple[int | None, bool]:
        """Return how many collectives it has begun, and whether its running call began any."""
        return self._collectives(), bool(self._collectives_in_call())

    def pace(self, step: int) -> Pace | None:
        """Return how far it was during the step. Call it as the ranks leave an agreement."""
        return self._pace.take(step)

    def status(self, key: CallKey | None, *, expected: bool) -> PeerStatus:
        """Answer a peer. `expected` says that such a call has arrived, or a replay may bring it."""
        if key is None:
            return PeerStatus(self._rendezvous)
        with self._lock:
            calls, collectives = self._calls, self._collectives()
            stage: Any = "coming" if expected else "absent"
            if self._live and key == self._last:
                stage = "inside"
            elif (calls.barrier_at, calls.counts[key.method]) > (key.barrier_at, key.nth):
                stage = "past"
            busy = self._collectives_before not in (None, collectives)
            sent = self._outbox.last_numbers()
            call_id, may_meet = calls.call_ids.get(key), key == self._unjournalled
            return PeerStatus(
                self._rendezvous, stage, call_id, collectives, busy, self._resolving, sent, may_meet
            )

    def require_alive(self) -> None:
        """Return only if every peer is alive. Otherwise wait for the watchdog's kill."""
        self._ask(None)

    def check_error(self, error: BaseException) -> None:
        """Return only if the error is the call's own, and so the caller's to see."""
        self.require_alive()
        if is_broken_link(error):
            raise LinkBroken(error)

    def _ask(
        self, key: CallKey | None, only: list[ActorIdentity] | None = None
    ) -> dict[ActorIdentity, PeerStatus]:
        others = only or [
            identity for identity in self._identity.all() if identity != self._identity
        ]
        for label in {identity.label for identity in others} - self._handles.keys():
            self._handles[label] = ray.get_actor(label, self._launch.namespace)
        answers = ray.get([self._handles[s.label].peer_status.remote(key) for s in others])
        if any(answer.rendezvous != self._rendezvous for answer in answers):
            wait_to_be_killed()
        return dict(zip(others, answers, strict=True))

    def resolve_error(self, outcome: Outcome, error: str) -> None:
        """Wait until the peers have left a call that raised here, or abandon it if one is stuck.

        This runs before the next call, whose collectives a stuck peer would take for this one's.
        """
        key, began, pause = self._last, time.monotonic(), 0.002
        assert key is not None
        changed: dict[ActorIdentity, tuple[PeerStatus, float]] = {}
        self._resolving = True
        while True:
            answers, now = self._ask(key), time.monotonic()
            changed |= {s: (a, now) for s, a in answers.items() if a != changed.get(s, (None,))[0]}
            waiting = {s for s, (a, since) in changed.items() if self._is_stuck(a, now - since)}
            inside = {s for s, a in answers.items() if a.stage == "inside"}
            # One that waits for us in another call will not come to this one before we go on.
            coming = [s for s, a in answers.items() if a.stage == "coming" and s not in waiting]
            late = now - began < _ARRIVAL_SECONDS and "absent" in {
                a.stage for a in answers.values()
            }
            if not coming and not late:
                if not inside:
                    self._resolving = False
                    return
                if inside & waiting:
                    answers[self._identity] = self.status(key, expected=False)
                    self._abandon(answers, outcome)
                    raise CallAbandoned(
                        f"{key.method} raised {error} while {min(inside & waiting).label} waited "
                        "in a collective, so the call was undone on every rank"
                    )
            time.sleep(pause := min(2 * pause, 0.25))

    def _is_stuck(self, peer: PeerStatus, seconds_still: float) -> bool:
        ahead = peer.collectives > self._collectives()
        limit = _STUCK_SECONDS if ahead or peer.resolving else _STUCK_SECONDS_IF_BEHIND
        return (peer.in_collectives or peer.resolving) and seconds_still >= limit

    def _abandon(self, answers: dict[ActorIdentity, PeerStatus], outcome: Outcome) -> None:
        by_rank = {s.rank: (a.call_id, a.sent) for s, a in answers.items() if a.call_id}
        self._folder.mkdir(parents=True, exist_ok=True)
        data = pickling.dumps((by_rank, outcome.for_journal()))
        disk.replace_file(self._folder / uuid.uuid4().hex, data)


def _read_abandoned(folder: Path, rank: int) -> dict[str, Abandoned]:
    """Read this rank's abandoned calls of this launch, by call id."""
    found = {}
    for path in folder.glob("[!.]*") if disk.exists(folder.parent) and disk.exists(folder) else ():
        by_rank, outcome = pickling.loads(path.read_bytes())
        if rank in by_rank:
            found[by_rank[rank][0]] = Abandoned(outcome, by_rank[rank][1])
    return found


def wait_to_be_killed() -> NoReturn:
    while True:
        time.sleep(3600)
