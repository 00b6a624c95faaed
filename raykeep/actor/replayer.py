"""Replays one journalled call, with the RNG states and replies that it had the first time."""

import logging
from collections.abc import Callable, Collection
from typing import Any

from raykeep.actor.user_object import UserObject
from raykeep.calls.messages import Arguments
from raykeep.calls.methods import Kind
from raykeep.calls.outbox import Outbox, Replies, refs_for
from raykeep.calls.scope import CallScope
from raykeep.calls.serialization import are_equal
from raykeep.calls.stream import Address, CallRequest
from raykeep.distributed.peers import Peers
from raykeep.errors import RaykeepError
from raykeep.replay.lookahead import Lookahead
from raykeep.replay.records import Record
from raykeep.state import rng
from raykeep.weights.store import VersionStore

logger = logging.getLogger(__name__)


class ReplayFailed(Exception):
    """A call that once succeeded raised when it was made again. Another start may do better."""


class CallReplayer:
    """Of the versions that a replayed call publishes, only `needed_versions` are written again."""

    def __init__(
        self,
        user_object: UserObject,
        outbox: Outbox,
        version_store: VersionStore,
        peers: Peers,
        needed_versions: Collection[str],
    ) -> None:
        self._user_object = user_object
        self._outbox = outbox
        self._version_store = version_store
        self._peers = peers
        self._needed_versions = needed_versions

    def replay(
        self, record: Record, position: int, rng_states: rng.RngStates, ahead: Lookahead
    ) -> bool:
        """Run the call again, and say whether its outcome is the recorded one."""
        header, kind, recorded = record.header, record.kind, record.outcome
        assert header is not None
        assert kind is not None
        assert recorded is not None
        logger.info(
            "replaying %s, record %d; it took %.2f s", record.method, position, record.seconds
        )
        rng.restore(rng_states)
        publish = None if kind == Kind.READONLY else self._publisher(record, position)
        scope = CallScope(self._sender(record, ahead.replies), publish)
        arguments = Arguments(record.arguments) if record.arguments else None
        with self._peers.tracking(header, replayed=True):
            outcome, error = self._user_object.call(header, kind, arguments, scope)
        if error is not None:
            self._peers.check_error(error)
            if not recorded.failed:
                message = f"{record.method} raised {error!r} when it was replayed"
                raise ReplayFailed(message) from error
            if position >= ahead.last_barrier:
                self._peers.resolve_error(recorded, repr(error))
            return True
        if kind == Kind.READONLY:
            return True  # its result may rightly differ, as a process's id does
        return not recorded.failed and all(map(are_equal, outcome.values, recorded.values))

    def _sender(self, record: Record, replies: Replies) -> Callable[[Address, CallRequest], Any]:
        """Answer its calls to other actors from the journal, and send again those unanswered."""
        unsent = list(record.sent)

        def send(address: Address, request: CallRequest) -> Any:
            call = next((call for call in unsent if call[0] == address.name), None)
            if call is None:
                raise RaykeepError(f"it calls {address.name} more often than it did at first")
            unsent.remove(call)
            if call in replies:
                return refs_for(replies[call])
            return self._outbox.send(address, request, call[1])

        return send

    def _publisher(self, record: Record, position: int) -> Callable[[Any, int], Any]:
        """Give what it publishes the names that those versions had."""
        names = [name for name, _ in record.published]

        def publish(state: Any, keep: int) -> Any:
            if not names:
                raise RaykeepError("it publishes more often than it did at first")
            name = names.pop(0)
            number, needed = int(name.rpartition(".")[2]), name in self._needed_versions
            return self._version_store.publish(state, number, position, needed=needed)

        return publish
