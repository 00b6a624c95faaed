"""Keeps the outcomes that a caller may ask for again, so that a retried call never runs twice."""

from collections.abc import Iterable
from dataclasses import dataclass, field

from raykeep.calls.messages import Header, Outcome, is_kept_caller
from raykeep.calls.ordering import numbers_between


@dataclass
class AnswerCache:
    """Each table is by caller. `Header` says what `floor` and `acked` are."""

    floors: dict[str, int] = field(default_factory=dict)
    acked: dict[str, int] = field(default_factory=dict)
    answers: dict[str, dict[int, Outcome]] = field(default_factory=dict)

    def add(self, header: Header, outcome: Outcome) -> None:
        caller = header.caller
        self.floors[caller] = max(self.floors.get(caller, 0), header.floor)
        answers = self.answers.setdefault(caller, {})
        acked = self.acked.get(caller, 0)
        for number in numbers_between(answers, acked, header.acked):
            del answers[number]
        self.acked[caller] = max(acked, header.acked)
        if header.number >= acked:
            answers[header.number] = outcome

    def drop_callers_of_earlier_launches(self) -> None:
        """Keep only the kept actors, since no other caller outlives its launch."""
        self.forget([caller for caller in self.floors if not is_kept_caller(caller)])

    def forget(self, callers: Iterable[str]) -> None:
        for caller in callers:
            for table in (self.floors, self.acked, self.answers):
                table.pop(caller, None)
