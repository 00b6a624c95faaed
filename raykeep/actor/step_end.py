"""Does an actor's part of committing a step: it syncs its journal, and saves if that is due."""

from collections.abc import Callable

from raykeep.actor.control import MemoryUsage, PrepareCommit, PrepareResult
from raykeep.actor.save_scheduler import SaveScheduler
from raykeep.actor.user_object import UserObject
from raykeep.calls.outbox import Outbox
from raykeep.distributed.coordinator import Coordinator
from raykeep.distributed.peers import Peers
from raykeep.replay.records import Record
from raykeep.replay.writer import JournalWriter
from raykeep.store.journal import segments
from raykeep.weights import versions


class StepEnd:
    def __init__(
        self,
        user_object: UserObject,
        writer: JournalWriter,
        saves: SaveScheduler,
        *,
        outbox: Outbox,
        coordinator: Coordinator,
        peers: Peers,
    ) -> None:
        self._user_object = user_object
        self._writer = writer
        self._saves = saves
        self._outbox = outbox
        self._coordinator = coordinator
        self._peers = peers

    def prepare_commit(
        self, message: PrepareCommit, measure: Callable[[], MemoryUsage]
    ) -> PrepareResult:
        """Answer the driver, which asks again until every actor's result is `quiet`."""
        writer, coordinator = self._writer, self._coordinator
        if not coordinator.barrier(message.barrier):
            return PrepareResult(0, False, set(), False, measure())
        self._saves.before_call()
        replies = self._outbox.arrived()
        has_news = bool(replies) or writer.position not in writer.state.marks.values()
        if coordinator.agree(lambda: has_news, any):
            writer.align(coordinator)
            writer.append(Record("note", replies=replies, step=message.step))
            self._peers.passed_barrier(writer.position)
        writer.journal.sync()
        quiet = self._outbox.has_been_quiet()
        if coordinator.agree(lambda: quiet, all):
            self._saves.at_step_end()
        needed = writer.state.version_pins.needed(segments(writer.journal.folder)[0])
        needed |= versions.held_in_this_process()
        stateless = self._user_object.is_stateless()
        return PrepareResult(writer.position, quiet, needed, stateless, measure())
