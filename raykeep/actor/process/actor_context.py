"""Holds what one process of a kept actor has for its whole life, which its other parts share."""

from dataclasses import dataclass
from functools import cached_property

from raykeep.actor.process.gone_callers import GoneCallers
from raykeep.actor.process.user_object import UserObject
from raykeep.actor.process.watchdog_client import WatchdogClient
from raykeep.calls.outbox import Outbox
from raykeep.context import Launch
from raykeep.diagnose.errors import may_pass_here
from raykeep.distributed.coordinator import Coordinator
from raykeep.distributed.identity import ActorIdentity
from raykeep.distributed.peers import Peers
from raykeep.fast_tier.client import Space
from raykeep.replay.effects import PlainCalls
from raykeep.store.folder import ActorFolder, History
from raykeep.store.lease import Lease
from raykeep.store.pulse import PulseWriter
from raykeep.weights.store import VersionStore


@dataclass(frozen=True)
class ActorContext:
    launch: Launch
    identity: ActorIdentity
    user_object: UserObject
    watchdog: WatchdogClient
    lease: Lease
    coordinator: Coordinator
    outbox: Outbox  # its calls to kept actors
    plain_calls: PlainCalls  # and to plain ones
    gone_callers: GoneCallers

    @property
    def peers(self) -> Peers:
        return self.watchdog.peers

    @property
    def pulse(self) -> PulseWriter:
        return self.watchdog.pulse

    @property
    def folder(self) -> ActorFolder:
        return self.launch.folder.actor(self.identity.name, self.identity.rank)

    @cached_property
    def _space(self) -> Space | None:
        launch, checkpoints = self.launch, self.folder.history.checkpoint(0).parent
        if launch.fast_tier is None:
            return None
        label, monitor = self.identity.label, self.watchdog.monitor
        return Space(launch.folder, launch.fast_tier, label, checkpoints, monitor)

    def retries(self, error: BaseException) -> bool:
        """Say whether a live call's error counts as a death, by the option `retry_errors`.

        Another actor's error does not: it is journalled, so a second try would get it again.
        """
        return self.watchdog.enrolment.retry_errors and bool(may_pass_here(error, own_only=True))

    def space(self, history: History) -> Space | None:
        """Return its place in the fast tier. A rehearsal has none."""
        return None if self.is_rehearsal(history) else self._space

    def version_store(self, history: History) -> VersionStore:
        owner = self.launch, self.identity, self.lease, self.coordinator
        return VersionStore(*owner, rehearsal=self.is_rehearsal(history))

    def is_rehearsal(self, history: History) -> bool:
        return history == self.folder.rehearsal
