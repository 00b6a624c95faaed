"""What every process of one launch of a run shares."""

from dataclasses import dataclass

from raykeep.store.drill import TrialFolder
from raykeep.store.folder import RunFolder
from raykeep.timeouts import DEFAULT, Timeouts


@dataclass(frozen=True)
class Launch:
    folder: RunFolder
    number: int
    namespace: str  # of its actors in Ray
    budget: int
    keep: int
    journal_limit: int
    several_nodes: bool  # at its start
    driver_node: str
    audit: TrialFolder | None = None  # in a drill's undisturbed run
    timeouts: Timeouts = DEFAULT


# Set in the driver during `raykeep.start`, and in each kept actor. A handle or a version that is
# unpickled here belongs to this launch, whichever launch stored it.
current: Launch | None = None
