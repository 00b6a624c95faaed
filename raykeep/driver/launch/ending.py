"""Records in the run folder how a launch has ended."""

from raykeep.diagnose.causes import MAY_PASS
from raykeep.diagnose.errors import cause_of_exception, line_that_tells
from raykeep.driver.launch.claim import Claim
from raykeep.driver.launch.stop_handler import StopHandler, Stopped
from raykeep.errors import ActorLost, RaykeepError, TrainingDiverged
from raykeep.redaction.hiding import redact
from raykeep.store.lease import Fenced
from raykeep.store.states import Ending, RunState
from raykeep.util.log import ignoring


class StartingAgain(Stopped):
    """Ends the launch between two steps, for its supervisor to start one that has not leaked."""

    def __init__(self, evidence: str) -> None:
        super().__init__()
        self.evidence = evidence


class EndRecorder:
    """Surrounds the launch. After a stop it raises, as the script's next lines are not wanted."""

    def __init__(self, claim: Claim, stop_handler: StopHandler) -> None:
        self._claim = claim
        self._stop_handler = stop_handler
        self.state = RunState.STOPPED  # that the loop has reached, if nothing else goes wrong

    def __enter__(self) -> "EndRecorder":
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        self._stop_handler.close()
        ending = self._stop_handler.ending()
        if error is not None:
            with ignoring(OSError, Fenced):  # a full disk must not hide the error that it caused
                self._claim.end(ending or self._ending_of(error))
        elif ending and self.state != RunState.FINISHED:
            self._claim.end(ending)
        else:
            self._claim.update(state=self.state)
        self._stop_handler.raise_if_asked()

    def _ending_of(self, error: BaseException) -> Ending:
        if isinstance(error, KeyboardInterrupt):
            return Ending(RunState.STOPPED, "interrupted", ["KeyboardInterrupt"])
        if isinstance(error, StartingAgain):
            return Ending(RunState.STOPPED, "creep", [error.evidence])
        if isinstance(error, SystemExit):
            return Ending(RunState.STOPPED, "exit") if error.code else Ending(self.state)
        if isinstance(error, TrainingDiverged):
            return Ending(RunState.FAILED, "diverged", error=str(error))
        cause = error.cause if isinstance(error, ActorLost) else cause_of_exception(error)
        text = str(error) if isinstance(error, RaykeepError) else f"{type(error).__name__}: {error}"
        evidence = []
        if cause in MAY_PASS and not isinstance(error, ActorLost):
            if isinstance(error, RaykeepError) and error.__cause__ is None:
                cause = "exception"  # a refusal, which came while the script handled that error
            else:
                evidence = [line_that_tells(error)]
        return Ending(RunState.FAILED, cause, evidence, error=redact(text)[-4000:])
