"""Replays one journalled call, with the RNG states and replies that it had the first time."""

import logging
from collections.abc import Callable, Collection
from enum import Enum
from typing import Any

from raykeep.actor.process.actor_context import ActorContext
from raykeep.actor.recovery.replay_watch import ReplayWatch
from raykeep.calls.messages import Arguments, Outcome
from raykeep.calls.methods import Kind
from raykeep.calls.outbox import Replies, refs_for
from raykeep.calls.scope import CallScope
from raykeep.calls.serialization import are_equal, unpack
from raykeep.calls.stream import Address, CallRequest
from raykeep.checkpoint.errors import Damaged
from raykeep.diagnose.causes import DEEP
from raykeep.diagnose.errors import cause_of_exception, chain
from raykeep.errors import Diverged, RaykeepError
from raykeep.replay.effects import CallEffects
from raykeep.replay.lookahead import Lookahead
from raykeep.replay.records import Record
from raykeep.state import rng
from raykeep.util import disk
from raykeep.weights.store import VersionStore

logger = logging.getLogger(__name__)

_RETRIES = 4  # of a replay that lacks memory or space


class ReplayFailed(Exception):
    """A call that once succeeded raised when it was made again. Another start may do better."""


class Replayed(Enum):
    AS_RECORDED = "it ended as it did at first, as far as that was looked at"
    OTHER_RESULT = "it returned something else, and has no fingerprint to judge it by"
    SUCCEEDED = "it got past the point where it had raised"


class CallReplayer:
    """Of the versions that a replayed call publishes, only `needed_versions` are written again."""

    def __init__(
        self,
        context: ActorContext,
        version_store: VersionStore,
        needed_versions: Collection[str],
        watch: ReplayWatch,
    ) -> None:
        self.user_object = context.user_object
        self.watch = watch
        self._context = context
        self._version_store = version_store
        self._needed_versions = needed_versions
        self._may_retry = context.watchdog.deaths_in_a_row < _RETRIES

    def replay(
        self,
        record: Record,
        position: int,
        rng_states: rng.RngStates,
        ahead: Lookahead,
        *,
        builds: bool = False,
        restoring: bool = False,
    ) -> Replayed:
        """Run the call again. `builds` is for one that a snapshot would need as well.

        `restoring` says that a checkpoint will be loaded into what it builds.
        """
        header, kind, recorded = record.header, record.kind, record.outcome
        assert header is not None
        assert kind is not None
        assert recorded is not None
        logger.info(
            "replaying %s, record %d; it took %.2f s", record.method, position, record.seconds
        )
        rng.restore(rng_states)
        publish = None if kind == Kind.READONLY else self._publisher(record, position)
        scope = CallScope(self._sender(record, ahead.replies), publish, is_restoring=restoring)
        scope.effects = CallEffects(
            header,
            kind,
            ahead.effects,
            self._context.plain_calls,
            None,
            is_complete=position >= ahead.first_with_effects,
        )
        arguments = Arguments(record.arguments) if record.arguments else None
        with self._context.peers.tracking(header, replayed=True):
            outcome, error = self.user_object.call(header, kind, arguments, scope)
        had_raised = recorded.failed and not record.refused
        if error is not None:
            self._context.peers.check_error(error)
            if not had_raised:
                raise self._failure(record, error, builds=builds) from error
            if position >= ahead.last_barrier:
                self._context.peers.resolve_error(recorded, repr(error))
            is_judged = record.fingerprint is not None and kind != Kind.READONLY and not builds
            if is_judged and _kind(outcome) != _kind(recorded):
                return Replayed.SUCCEEDED
        elif kind != Kind.READONLY and not record.refused:  # whose result may be a process's id
            if record.fingerprint is not None or builds:
                return Replayed.SUCCEEDED if had_raised and not builds else Replayed.AS_RECORDED
            if had_raised or not all(map(are_equal, outcome.values, recorded.values)):
                return Replayed.OTHER_RESULT
        return Replayed.AS_RECORDED

    def _failure(self, record: Record, error: BaseException, *, builds: bool) -> Exception:
        message = f"{record.method} raised {error!r} when it was replayed"
        may_pass = cause_of_exception(error) in DEEP or any(map(disk.is_transient, chain(error)))
        if (may_pass and self._may_retry) or (builds and not isinstance(error, Damaged)):
            return ReplayFailed(message)
        return Diverged(message)

    def _sender(self, record: Record, replies: Replies) -> Callable[[Address, CallRequest], Any]:
        """Answer its calls to other actors from the journal, and send again those unanswered."""
        unsent = list(record.sent)

        def send(address: Address, request: CallRequest) -> Any:
            call = next((call for call in unsent if call[0] == address.name), None)
            if call is None:
                raise RaykeepError(f"it calls {address.name} more often than it did at first")
            unsent.remove(call)
            if reply := record.replies.get(call) or replies.get(call):
                return refs_for(reply)
            return self._context.outbox.send(address, request, call[1])

        return send

    def _publisher(self, record: Record, position: int) -> Callable[..., Any]:
        """Give what it publishes the names that those versions had."""
        names = [name for name, _ in record.published]

        def publish(state: Any, keep: int, dtype: str | None) -> Any:
            if not names:
                raise RaykeepError("it publishes more often than it did at first")
            name = names.pop(0)
            number, needed = int(name.rpartition(".")[2]), name in self._needed_versions
            return self._version_store.publish(state, dtype, number, position, needed=needed)

        return publish


def _kind(failure: Outcome) -> str:
    """Name the class of the exception that a call raised."""
    return type(unpack(failure.values[0]).cause).__name__
