"""What `Run` offers to a trainer that has a loop and a count of its own."""

import math
import threading
from contextlib import suppress
from types import SimpleNamespace

import pytest

from raykeep import Divergence, RaykeepError, Snapshots
from raykeep.cli.main import main
from raykeep.errors import TrainingDiverged
from raykeep.store.folder import RunFolder
from raykeep.store.mark import finished_steps, step_to_show
from tests.support.local_run import local_run
from tests.support.runs import metrics, status


def count(run_dir, first, leave_in=None, nan_in=None, **options):
    seen = []
    with local_run(run_dir, snapshots=Snapshots(every=1, keep=9), **options) as run:
        for step in run.steps(8, first=first):
            if step == leave_in:
                break
            seen.append(step)
            run.log(loss=math.nan if step == nan_in else 1.0)
    return seen


def test_a_run_counts_from_its_first_step(run_dir):
    assert (count(run_dir, 4, leave_in=6), count(run_dir, 0)) == ([4, 5], [6, 7])
    assert [row["step"] for row in metrics(run_dir)] == [4, 5, 6, 7]
    assert main(["rollback", str(run_dir), "--step", "5"]) == 0
    assert (status(run_dir)["step"], count(run_dir, 0)) == (5, [5, 6, 7])


def test_it_starts_over_until_that_step_is_finished(run_dir):
    count(run_dir, 4, leave_in=4)
    assert (step_to_show(RunFolder(run_dir)), finished_steps(RunFolder(run_dir))) == (4, 0)
    assert status(run_dir)["step"] == 4
    assert count(run_dir, 6) == [6, 7]


def test_a_divergence_can_go_back_to_that_step(run_dir):
    guard = Divergence(patience=1, rollbacks=1)
    with pytest.raises(TrainingDiverged, match="snapshot of step 4"):
        count(run_dir, 4, nan_in=4, divergence=guard)
    assert count(run_dir, 0, nan_in=4, divergence=guard) == [5, 6, 7]


def test_other_metrics_that_are_nan_get_one_warning_together(run_dir):
    with local_run(run_dir, divergence=Divergence(patience=1)) as run:
        for step in run.steps(3):
            run.log(**dict.fromkeys("abcde", math.nan if step else 1.0))
    (warning,) = status(run_dir)["warnings"]
    assert warning["text"].startswith("a, b, c and 2 more have been NaN or infinite since step 1")


def test_a_damaged_mark_costs_only_the_runs_own_steps(run_dir):
    count(run_dir, 4, leave_in=6)
    RunFolder(run_dir).mark.write_bytes(b"damaged")
    RunFolder(run_dir).snapshot(6).unlink()
    assert count(run_dir, 0) == [5, 6, 7]
    assert status(run_dir)["steps_lost"] == 1


def test_a_run_can_end_before_its_total(run_dir):
    with local_run(run_dir) as run:
        run.log(stale=1)
        run.clear_summary()
        for step in run.steps(8):
            if step == 3:
                break
        run.end_here()
    shown = status(run_dir)
    assert [shown[key] for key in ("state", "step", "steps", "summary")] == ["finished", 3, 3, {}]
    assert shown["snapshots"][-1]["step"] == 3


def add_up(run_dir, leave_in=None, refuse=None):
    tally = SimpleNamespace(total=0, lock=threading.Lock())  # which would count as a connection
    with local_run(run_dir) as run:
        run.loop_is_in("a_trainer", advice="Ask its authors")
        run.watch("tally", tally, refuse=refuse)
        steps = run.steps(4)
        with suppress(StopIteration):
            while (step := next(steps)) != leave_in:
                tally.total += step
    return tally.total


def test_a_watched_object_comes_back(run_dir):
    assert (add_up(run_dir, leave_in=3), add_up(run_dir)) == (3, 6)


def test_a_change_of_a_watched_object_can_be_refused(run_dir):
    with pytest.raises(RaykeepError, match=r"tally\.total goes .* and it is fixed\..*its authors"):
        add_up(run_dir, refuse="it is fixed")
    assert finished_steps(RunFolder(run_dir)) == 1
