import itertools
import pickle

from hypothesis import given, settings
from hypothesis import strategies as st

import raykeep
from raykeep.actor.process.control import SaveNow
from raykeep.actor.saving import retention
from raykeep.actor.saving.retention import to_keep
from raykeep.calls.messages import Header
from raykeep.context import Launch
from raykeep.distributed.coordinator import Barrier
from raykeep.driver.launch.claim import claimed
from raykeep.store.folder import RunFolder
from raykeep.util import log
from tests.support.in_process import IDENTITY, ActorProcess, write_spec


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


class Counter(raykeep.KeptActor):
    def add(self):
        self.count = getattr(self, "count", 0) + 1


def test_an_error_in_pruning_is_reported_and_the_next_save_prunes(run_dir, monkeypatch, caplog):
    def refuse(*_):
        raise PermissionError("not yours")

    monkeypatch.setattr(log, "_logged_at", {})
    with claimed(folder := RunFolder(run_dir), None):
        launch = Launch(folder, 1, "", 1 << 22, 1, 1 << 20, False, "")
        write_spec(launch, Counter, resuming=False)
        with ActorProcess(launch, 1) as process:
            numbers = itertools.count()

            def add_and_save():
                process.call(Header("driver", next(numbers), "add"))
                header = Header("driver", next(numbers), SaveNow.method())
                saved = process.call(header, SaveNow(Barrier("", 0.0)))
                while process.has_work:
                    process.work()
                assert pickle.loads(pickle.dumps(saved.result())) is True
                return folder.actor(IDENTITY.name).history.checkpoints()

            with monkeypatch.context() as broken:
                broken.setattr(retention, "_remove_checkpoint", refuse)
                assert len(add_and_save()) == 2
            assert "deleting old checkpoints of actor failed" in caplog.text
            assert "not yours" in caplog.text
            assert len(add_and_save()) == 1
