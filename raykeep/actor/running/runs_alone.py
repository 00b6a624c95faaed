"""Warns of an `async` method that keeps other calls waiting, which Ray would run beside it."""

from collections.abc import Callable

from raykeep.actor.process.waits import warn_once
from raykeep.calls.methods import Kind, Method
from raykeep.context import Launch
from raykeep.distributed.identity import ActorIdentity

_AS_A_SERVER = (
    'create the actor with options(recovery="restart"), which makes it a server: its calls '
    "overlap, and a death loses its state"
)


class RunsAlone:
    """`others` counts the user's calls that have arrived and are not running."""

    def __init__(self, launch: Launch, identity: ActorIdentity, others: Callable[[], int]) -> None:
        self._launch = launch
        self._identity = identity
        self._others = others
        self._warned: set[str] = set()

    def while_it_waits(self, name: str, method: Method) -> Callable[[], None] | None:
        """Return what to call whenever this method's call is waiting, if there is a need."""

        def look() -> None:
            if name not in self._warned and self._others():
                self._warned.add(name)
                warn_once(self._launch, self._identity.group, self._text(name), "runs_alone")

        is_candidate = method.is_async and method.kind != Kind.SETUP
        return look if is_candidate and name not in self._warned else None

    def _text(self, name: str) -> str:
        why, lone = "as its calls are journalled in order", ""
        if self._identity.size:
            why, lone = "as every method of a rank does", " in an actor that is no group's"
        return (
            f"{self._identity.group}: {name} is async, but runs one call at a time, {why}, and "
            "other calls are waiting that Ray would run beside it. To have them overlap, mark it "
            f"@raykeep.readonly{lone}, if it changes no kept state, or {_AS_A_SERVER}"
        )
