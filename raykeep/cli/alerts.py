"""Has a supervised job's alerts sent from a process beside the supervisor, which outlives both."""

import os
import pickle
import time
from collections.abc import Callable, Sequence
from functools import partial

from raykeep.events import sidecar
from raykeep.events.sidecar import Sidecar
from raykeep.events.sources import Subject, old_records
from raykeep.integrations import Alerts
from raykeep.store.folder import RunFolder
from raykeep.util import plugin

VARIABLE = "RAYKEEP_ALERTS"


def observer_for(folder: RunFolder, given: Sequence[str]) -> Callable[[], Sidecar] | None:
    """Check the URLs of `--alert`, or else of the variable, and return what starts that process."""
    urls = given or os.environ.get(VARIABLE, "").split()
    if not (urls := plugin.amended("in_supervisor:alert_urls", urls)):
        return None
    callbacks = sidecar.pickled([Alerts(urls)], pickle.dumps)
    return partial(Sidecar, callbacks, Subject(folder, None, old_records(folder), time.time()))
