"""Holds the long waits of the rules for hangs and restarts."""

from typing import NamedTuple


class Timeouts(NamedTuple):
    """In seconds. The driver reads them once and passes them to its watchdog and probes."""

    stopped: float = 15.0  # a process that has been stopped for this long has hung
    still: float = 30.0  # the least time without activity that makes an overdue call a hang
    spinning: float = 120.0  # the same for ranks that spin
    stuck: float = 60.0  # the least time without progress in the job that makes a call a hang
    stalled: float = 120.0  # the same where the case is less clear, and for the watchdog
    working: float = 3600.0  # and where a core or a disk is busy meanwhile
    overdue: float = 10.0  # no shorter call is overdue
    silent: float = 15.0  # without a report, after which a node's probe is warned of
    back_off: float = 0.25  # before the second restart in a row; it doubles with each later one
    service: float = 30.0  # that a service which has stopped answering gets to come back
    callback: float = 60.0  # in one method, after which a callback is reported
    last_events: float = 10.0  # for which the end of a launch waits for its callbacks
    mirror: float = 30.0  # of silence, after which its store is reported. A new run waits twice
    dear: float = 0.2  # the shortest call after which the state is copied to the fast tier
    node: float = 600.0  # for which a job's nodes wait for one that is lost or not yet launched
    rejoin: float = 90.0  # for which a node that shares no folder waits after its link broke


DEFAULT = Timeouts()
current = DEFAULT  # of this process. Read it as `timeouts.current`, since a test may replace it
