from hypothesis import given, settings
from hypothesis import strategies as st

from raykeep.actor.checkpointer import to_keep


def test_an_old_mark_holds_its_own_stretch_of_journal_and_no_more():
    positions = [1, 10, 20, 30, 40, 50]
    assert to_keep(positions, [0, *positions], marks=[15], keep=2) == ({10, 40, 50}, {10, 40, 50})


@settings(derandomize=True, database=None, deadline=None)
@given(st.lists(st.sampled_from(["call", "mark", "save", "failed save"])), st.integers(1, 3))
def test_the_last_two_marks_and_the_present_can_always_be_restored(events, keep):
    position, checkpoints, marks, segments = 1, [], [], {0: [0]}
    for event in events:
        if event in ("call", "mark"):
            segments[max(segments)].append(position)
            position += 1
            marks = [*marks, position][-2:] if event == "mark" else marks
        elif position not in checkpoints:
            segments.setdefault(position, [])
            if event == "save":
                kept, needed = to_keep([*checkpoints, position], sorted(segments), marks, keep)
                checkpoints = [each for each in [*checkpoints, position] if each in kept]
                segments = {first: segments[first] for first in needed}
        records = {record for segment in segments.values() for record in segment}
        for target in [*marks, position]:
            base = max((each for each in checkpoints if each <= target), default=0)
            assert records >= set(range(base, target))
        assert len(checkpoints) <= keep + 2
