"""Decides which of a journal's calls a replay may leave out."""

from collections import defaultdict

from raykeep.calls.methods import Kind
from raykeep.checkpoint.manifest import checksum
from raykeep.replay.records import Record
from raykeep.replay.state import ReplayState


class SkipPlan:
    """Skips a `latest` call that has been replaced, and a rank's read-only call.

    In a group either may hold collectives, so it is left out only if all ranks leave it out. That
    is known before the `cut`, a position at which they had all finished the same calls. After it,
    a push is left out if every rank has finished it: its weights may be old by now.
    """

    def __init__(self, state: ReplayState, cut: float) -> None:
        self._cut = cut
        self._is_rank = state.is_rank
        self._replaceable = {record.slot: at for at, record in state.setup_calls.latest.items()}
        self._by_method: dict[str, dict[int, bool]] = defaultdict(dict)
        self._pushes: dict[str, list[int]] = defaultdict(list)  # their positions after the cut
        self._old_pushes: set[int] = set()
        for method, at in self._replaceable.items():
            self._by_method[method][at] = False

    def add(self, at: int, record: Record) -> None:
        if record.pushes and record.type == "call":
            if at < self._cut:
                self._old_pushes.add(at)
            else:
                self._pushes[record.method].append(at)
            return
        if at >= self._cut or record.type != "call":
            return
        calls = self._by_method[record.slot]
        if record.kind == Kind.READONLY and self._is_rank:
            calls[at] = True
        elif record.replaces_earlier:
            calls[at] = False
            if record.slot in self._replaceable:
                calls[self._replaceable.pop(record.slot)] = True
            if record.may_be_skipped:
                self._replaceable[record.slot] = at
        else:
            calls[at] = False  # so that the ranks' read-only calls that changed something line up
            self._replaceable.clear()  # this call may depend on them

    def proposal(self) -> dict[str, str]:
        """Return a hash of each method's skips, for the ranks to compare."""
        return {name: checksum(bytes(calls.values())) for name, calls in self._by_method.items()}

    def push_counts(self) -> dict[str, int]:
        return {method: len(positions) for method, positions in self._pushes.items()}

    def positions(self, methods: list[str], pushes: dict[str, int]) -> set[int]:
        """Return the calls to leave out, given `agreed_methods` and `finished_everywhere`."""
        found = {at for name in methods for at, skip in self._by_method[name].items() if skip}
        return found.union(self._old_pushes, *(self._pushes[m][:n] for m, n in pushes.items()))


def finished_everywhere(counts: list[dict[str, int]]) -> dict[str, int]:
    return {method: min(each.get(method, 0) for each in counts) for method in counts[0]}


def agreed_methods(proposals: list[dict[str, str]]) -> list[str]:
    """Return the methods for which every rank proposes the same skips."""
    first, *others = proposals
    return [name for name in first if all(each.get(name) == first[name] for each in others)]
