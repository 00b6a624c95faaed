"""A request to go back is met whoever made it, whichever release, and wherever a kill comes."""

import itertools
import shutil
from dataclasses import replace

import pytest

import raykeep
from raykeep.history.request import Request, known_reason, read_request, write_request
from raykeep.history.truncation import truncate
from raykeep.store import snapshots
from raykeep.store.folder import RunFolder
from raykeep.store.lineage import DIVERGENCE, RECOVERY, USER
from raykeep.store.mark import read_mark
from tests.support.local_job import LocalJob
from tests.support.runs import metrics, status

ROLLBACK = Request(2, 4, 9.5, USER, 1)
FAILURE = Request.after_failure(1, "actor", 4, "its replay differs")
FIRST_VERSIONS = {
    "fallback.json": '{"version": 1, "launch": 1, "before": 4, "actor": "actor", "reason": "why"}',
    "rollback.json": '{"version": 1, "step": 2, "from_step": 4, "time": 9.5, "by": "divergence", '
    '"launch": 1, "reason": "why", "skipped": [3], "set_aside": "set-aside/1-step-4"}',
}


class Adder(raykeep.KeptActor):
    total = 0

    def add(self, amount):
        self.total += amount
        return self.total


def train(path, amount):
    """Go on to step 4, with snapshots at 2 and 4. Returns the step that it went on from."""
    with LocalJob(path, Adder) as job:
        for step in range(first := job.begin(), 4):
            job.commit(step, total=job.call("add", amount))
            if step % 2:
                job.committer.end_on_a_snapshot()
        job.actors.drain()
    return first


def assert_it_goes_back(folder):
    assert train(folder.path, 10) == 2
    assert [row["total"] for row in metrics(folder.path)] == [1, 2, 12, 22]
    assert read_request(folder) is None


@pytest.fixture
def folder(run_dir):
    train(run_dir, 1)
    return RunFolder(run_dir)


@pytest.mark.parametrize("asked", [ROLLBACK, FAILURE], ids=lambda each: each.by)
def test_only_a_rollback_sets_the_later_history_aside(folder, asked):
    write_request(folder, asked)
    assert_it_goes_back(folder)
    (record,) = status(folder.path)["rollbacks"]
    aside = ["set-aside/1-step-4"] * (asked.by == USER)
    assert [record[key] for key in ("step", "from_step", "by", "launch")] == [2, 4, asked.by, 1]
    assert [*filter(None, [record["set_aside"]])] == aside
    assert [*folder.path.glob("set-aside/*")] == [folder.path / each for each in aside]


def test_a_failed_recoverys_request_of_version_1_is_met(folder):
    folder.fallback.write_text(FIRST_VERSIONS["fallback.json"])
    assert_it_goes_back(folder)
    (warning,), (record,) = (status(folder.path)[key] for key in ("warnings", "rollbacks"))
    assert warning["text"].startswith("actor: why. The job goes back to its snapshot of step 2;")
    assert (warning["steps_lost"], record["by"]) == (2, RECOVERY)


def test_a_rollback_of_version_1_is_met(folder):
    folder.rollback.write_text(FIRST_VERSIONS["rollback.json"])
    assert_it_goes_back(folder)
    assert status(folder.path)["rollbacks"] == [
        {"step": 2, "from_step": 4, "time": 9.5, "by": DIVERGENCE, "launch": 1}
        | {"reason": "why", "skipped": [3], "set_aside": "set-aside/1-step-4"}
    ]


def test_a_failed_recovery_does_not_replace_a_rollback(folder):
    write_request(folder, ROLLBACK)
    write_request(folder, replace(FAILURE, step=0))
    assert_it_goes_back(folder)
    assert [each["by"] for each in status(folder.path)["rollbacks"]] == [USER]


def test_a_damaged_request_is_refused_only_if_it_is_a_rollback(folder):
    folder.fallback.write_text("{")
    assert train(folder.path, 10) == 4
    folder.rollback.write_text("{")
    with pytest.raises(raykeep.RaykeepError, match=r"rollback\.json is damaged"):
        train(folder.path, 10)


def test_a_reason_is_known_only_for_the_same_launch_actor_and_step(folder):
    write_request(folder, FAILURE)
    assert known_reason(folder, 1, "actor", 4) == FAILURE.reason
    for other in ((2, "actor", 4), (1, "another", 4), (1, "actor", 3)):
        assert known_reason(folder, *other) is None


def test_a_failed_recovery_leaves_the_scripts_own_samples(folder):
    folder.samples.write_text(text := '{"step": 300}\n')
    write_request(folder, FAILURE)
    assert_it_goes_back(folder)
    assert folder.samples.read_text() == text


def test_a_kill_anywhere_in_the_truncation_leaves_a_run_that_goes_back(
    folder, tmp_path, monkeypatch
):
    """The folder is copied before each rename, and each copy is resumed."""
    write_request(folder, FAILURE)
    numbers, left = itertools.count(), []

    def after_a_copy(rename):
        def copy_and_rename(*paths):
            left.append(shutil.copytree(folder.path, tmp_path / f"killed-{next(numbers)}"))
            return rename(*paths)

        return copy_and_rename

    def watched(*arguments, **options):
        with monkeypatch.context() as patch:
            for name in ("rename", "replace"):
                patch.setattr(
                    type(folder.path), name, after_a_copy(getattr(type(folder.path), name))
                )
            truncate(*arguments, **options)

    with monkeypatch.context() as patch:
        patch.setattr("raykeep.driver.steps.resume.truncate", watched)
        assert_it_goes_back(folder)
    killed = [*map(RunFolder, left)]
    assert {read_mark(each).step for each in killed} == {2, 4}
    for each in killed:
        assert max(snapshots.stored_steps(each)) <= read_mark(each).step
        assert_it_goes_back(each)
        found = status(each.path)
        assert (found["steps_lost"], len(found["rollbacks"])) == (2, 1)


def test_going_back_over_the_same_steps_again_loses_them_again(folder):
    for _ in range(2):
        write_request(folder, FAILURE)
        assert_it_goes_back(folder)
    found = status(folder.path)
    assert (found["steps_lost"], len(found["rollbacks"])) == (4, 2)
