"""Does the supervisor's part of a drill: no alerts, and nothing written to the user's folders."""

import os
from collections.abc import Sequence
from dataclasses import replace

from raykeep.drill.folder import VARIABLE
from raykeep.store.launching import Launch


def alert_urls(_: Sequence[str]) -> Sequence[str]:
    return []


def launch(given: Launch) -> Launch:
    return replace(given, scratch=os.environ[VARIABLE])
