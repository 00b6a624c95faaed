"""Takes a kept actor's process from one of its `phases` to the next."""

from collections.abc import Callable
from dataclasses import replace

from raykeep.actor.hosts.phases import OnTrial, Phase, Rehearsing, Training, TrialFailed
from raykeep.actor.process.actor_context import ActorContext
from raykeep.actor.process.control import Reached, Unreachable
from raykeep.actor.recovery.reasons import AfterDeath, AtNewSize, resume_for
from raykeep.actor.recovery.recovered import Recovered
from raykeep.actor.running.services import Services
from raykeep.context import Launch
from raykeep.distributed.coordinator import Coordinator
from raykeep.distributed.identity import ActorIdentity
from raykeep.errors import Diverged, RaykeepError
from raykeep.replay.records import Record
from raykeep.replay.resize import Resize
from raykeep.state import trees
from raykeep.store import documents
from raykeep.store.documents import UnreadableFile
from raykeep.store.folder import History, Owner
from raykeep.store.journal import Journal
from raykeep.store.mark import Mark, read_mark
from raykeep.store.pulse import IDLE
from raykeep.util.log import ignoring


def must_rehearse(launch: Launch, identity: ActorIdentity, coordinator: Coordinator) -> bool:
    """Say, for an actor of a resumed run, whether the driver has yet to enter `run.steps`."""
    path, owner = launch.folder.actor(identity.name).owner, Owner(launch.number, identity.size)
    return coordinator.on_rank_zero(lambda: documents.read_if_sound(Owner, path) != owner)


class ActorLifecycle:
    """Recovers the user's object when its process starts, and again when its run resumes.

    It runs on the user's thread, and calls `on_recovered` when new calls may be let in.
    """

    phase: Phase  # from `start` on

    def __init__(self, context: ActorContext, on_recovered: Callable[[Recovered], None]) -> None:
        self._context = context
        self._on_recovered = on_recovered

    @property
    def services(self) -> Services:
        return self.phase.services

    def start(self, *, is_new: bool, is_rehearsal: bool) -> Recovered:
        """Build or recover the user's object. One that `is_new` has no past, whatever marks say."""
        context, mark = self._context, None
        history = context.folder.rehearsal if is_rehearsal else context.folder.history
        with ignoring(UnreadableFile):  # the next step replaces it
            mark = None if is_rehearsal or is_new else read_mark(context.launch.folder)
        try:
            recovery = AfterDeath(context, history, journal := self._open(history), mark)
        except UnreadableFile as error:
            raise Diverged(str(error)) from error
        services = Services(context, history, journal, recovered := recovery.run())
        self.phase = Rehearsing(services) if is_rehearsal else Training(services)
        services.begin()
        self._on_recovered(recovered)
        return recovered

    def resume(self, mark: Mark, *, commit: bool) -> Reached | Unreachable:
        """Recover the object as it was at `mark`, and with `commit` cut the real journal there."""
        phase = self.phase
        if isinstance(phase, Training):  # the process that committed it has died since
            recovered = phase.services.recovered
            return Reached([], recovered.check, recovered.verdict)
        if not isinstance(phase, OnTrial) or phase.resume.mark != mark:
            try:
                phase = self.phase = self._try(mark)
            except Diverged as error:
                return Unreachable(str(error))
            finally:
                self._context.pulse.between_calls(IDLE)
        recovered = phase.recovered
        warnings = recovered.warnings() + (self._commit(phase) if commit else [])
        return Reached(warnings, recovered.check, recovered.verdict, recovered.arguments)

    def _try(self, mark: Mark) -> OnTrial:
        rehearsal, user_object = self.services, self._context.user_object
        rehearsal.checkpointer.wait()
        user_object.is_rehearsing = False
        if not isinstance(self.phase, Rehearsing):
            self.phase = TrialFailed(rehearsal)
            user_object.reset()
        resume = resume_for(self._context, mark, rehearsal.writer)
        try:
            return OnTrial(rehearsal, resume, resume.run())
        finally:
            if resume.has_begun:
                self.phase = TrialFailed(rehearsal)

    def _commit(self, trial: OnTrial) -> list[str]:
        """Cut the real journal at the mark, and go on in it. Returns what to warn of."""
        context, recovered, position = self._context, trial.recovered, trial.resume.goal.position
        trial.services.writer.journal.close()
        journal = self._open(history := context.folder.history, cut_at=position)
        for later in history.checkpoints() if history.rank == 0 else ():
            if later > position:
                context.lease.remove(history.checkpoint(later))
        recovered.state.answer_cache.drop_callers_of_earlier_launches()
        self.phase = Training(Services(context, history, journal, recovered))
        self.services.begin()
        warnings = []
        if isinstance(trial.resume, AtNewSize):
            warnings = self._save_at_new_size(trial.resume.resize)
        else:
            self._journal_what_is_new()
        context.coordinator.on_rank_zero(self._end_the_rehearsal)
        context.user_object.live_objects.release()
        self._on_recovered(recovered)
        return warnings

    def _open(self, history: History, cut_at: int | None = None) -> Journal:
        return Journal(
            history.journal,
            self._context.lease,
            cut_at=cut_at,
            may_be_new=True,  # a recovery reads the records that it needs
            several_nodes=self._context.watchdog.spans_nodes(),
        )

    def _note_of_the_resume(self, *, is_due: bool) -> Record | None:
        """Return the record of what the resume has changed: code, setup calls or state.

        None if it has changed nothing on any rank, unless the record `is_due`.
        """
        user_object, agree = self._context.user_object, self._context.coordinator.agree
        recovered, taken = self.services.recovered, user_object.fingerprint()
        note = Record("note", code=user_object.code, setups=recovered.setups, after=recovered.drawn)
        note.fingerprint = trees.changes(taken.fingerprint, recovered.state.fingerprint)
        note.changed = agree(lambda: recovered.is_altered, any)
        is_due |= bool(note.changed or note.fingerprint)
        if not agree(lambda: is_due, any):
            return None
        note.digest = trees.changes(user_object.digest(taken, {}).entries, recovered.state.digest)
        return note

    def _journal_what_is_new(self) -> None:
        services, agree = self.services, self._context.coordinator.agree
        recovered, code = services.recovered, self._context.user_object.code
        is_built_anew = bool(recovered.setups) or code != recovered.state.code
        if note := self._note_of_the_resume(is_due=is_built_anew):
            services.writer.append(note)
        if note and note.changed:
            self._save_or_raise("with its new settings")
        elif recovered.is_a_copy and agree(lambda: is_built_anew, any):
            services.saves.save_now()  # as no replay may reach this state any more

    def _save_at_new_size(self, resize: Resize) -> list[str]:
        """Save, so that no recovery has to go back past where the new ranks' journals begin."""
        identity, writer = self._context.identity, self.services.writer
        note = self._note_of_the_resume(is_due=True)
        assert note is not None
        path = self._context.folder.history.checkpoint(writer.position)
        warnings = resize.warnings(path, identity.size) if identity.rank == 0 else []
        writer.append(replace(note, resized=True))
        self._save_or_raise("at its new size")
        return warnings

    def _save_or_raise(self, how: str) -> None:
        """Save a state that no replay can reach. A death before that makes the resume again."""
        if not self.services.saves.save_now():
            error = self.services.checkpointer.error
            raise RaykeepError(f"{self._context.identity.name} cannot save {how}: {error}")

    def _end_the_rehearsal(self) -> None:
        context = self._context
        owner = Owner(context.launch.number, context.identity.size)
        context.lease.write(context.folder.owner, documents.encode(owner) + b"\n")
        context.lease.remove(context.folder.rehearsal.path)
