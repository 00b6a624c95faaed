"""Estimates what a replay from the newest checkpoint would cost, which decides when to save."""

from raykeep.calls.methods import Kind
from raykeep.replay.records import Record

_SECONDS_A_RECORD = 1e-4


class ReplayCost:
    def __init__(self) -> None:
        self.start = 0  # the position of that checkpoint
        self.seconds = 0.0
        self.bytes = 0
        self.payload_bytes = 0
        self.since_a_copy = 0.0  # those of the seconds that the fast tier does not spare either
        self._skippable_seconds = 0.0  # of a `latest` call, until another call depends on it

    def add(self, record: Record, size: int) -> None:
        self.bytes += size
        self.payload_bytes += record.payload_bytes
        seconds = _SECONDS_A_RECORD
        if record.may_be_skipped:
            self._skippable_seconds = record.seconds
        elif record.type == "call" and record.kind != Kind.READONLY:
            seconds += record.seconds + self._skippable_seconds
            self._skippable_seconds = 0.0
        self.seconds += seconds
        if record.kind != Kind.SETUP:  # which a recovery makes again in any case
            self.since_a_copy += seconds

    def subtract(self, seconds: float, size: int, payloads: int) -> None:
        """Take off what a new checkpoint covers."""
        self.seconds -= seconds
        self.since_a_copy = min(self.since_a_copy, self.seconds)
        self.bytes -= size
        self.payload_bytes -= payloads
