"""Snapshots are kept, and a run can be rolled back to one or forked from it."""

import itertools
import json
import os
import shutil
import signal
import subprocess
import sys

import pytest

import raykeep
from raykeep import RaykeepError, Snapshots
from raykeep.cli.main import main
from raykeep.history import snapshot_files
from raykeep.rules.health import StepLog
from raykeep.store.folder import RunFolder
from raykeep.store.mark import Mark
from tests.support.local_job import LocalJob
from tests.support.runs import metrics, status
from tests.support.steered import train

SCORES = [1, 2, 9, 3, 4, 5, 6, 7, 8, 8]
KEPT = Snapshots(every=2, keep=3, best="score")


def score_and_name(run, step):
    run.log(score=SCORES[step])
    if step in (0, 4):
        run.snapshot("mine")


@pytest.fixture(scope="module")
def undisturbed(cluster, tmp_path_factory):
    path = tmp_path_factory.mktemp("steering") / "run"
    return path, train(path, 10, snapshots=KEPT, each_step=score_and_name, keep=1)


@pytest.fixture
def finished(undisturbed, run_dir):
    """A copy of that run. Returns its final bits."""
    shutil.copytree(undisturbed[0], run_dir)
    return undisturbed[1]


def go_on(path, **options):
    return train(path, 10, snapshots=KEPT, each_step=score_and_name, keep=1, **options)


def raykeep_says(capsys, *words, code=0):
    capsys.readouterr()
    assert main([*map(str, words)]) == code
    return "".join(capsys.readouterr())


def test_the_kept_snapshots_are_bounded_and_listed(finished, run_dir, capsys):
    listed = {each["step"]: each for each in status(run_dir)["snapshots"]}
    (healthy,) = (step for step, each in listed.items() if each["last_healthy"])
    assert healthy >= 8
    assert set(listed) == {3, 5, 6, 8, 10, healthy}
    assert [step for step, each in listed.items() if each["periodic"]] == [6, 8, 10]
    assert (listed[3]["names"], listed[3]["scores"]) == (["best"], {"score": 9})
    assert listed[5]["names"] == ["mine"]
    assert len(RunFolder(run_dir).actor("fit").history.checkpoints()) <= len(listed) + 2
    assert "step 3 (best, score 9), 5 (mine), 6" in raykeep_says(capsys, "status", run_dir)


def test_a_run_that_is_rolled_back_ends_with_the_same_bits(finished, run_dir, capsys):
    rows = metrics(run_dir)
    said = raykeep_says(capsys, "rollback", run_dir, "--step", "best")
    assert "rolled back from step 10 to step 3" in said
    now, aside = status(run_dir), run_dir / "set-aside/1-step-10"
    assert (now["state"], now["step"], now["summary"]) == ("stopped", 3, {})
    assert [each["step"] for each in now["snapshots"]] == [3]
    assert (metrics(run_dir), metrics(aside)) == (rows[:3], rows)
    assert go_on(run_dir) == finished
    assert metrics(run_dir) == rows
    # Nothing was destroyed: what was set aside is a run, with its own snapshots.
    for path in (run_dir, aside):
        raykeep_says(capsys, "verify", path)
    raykeep_says(capsys, "rollback", aside, "--step", 8)
    assert go_on(aside) == finished


def test_a_fork_shares_the_past_then_differs_and_outlives_its_parent(
    finished, run_dir, tmp_path, capsys
):
    rows, same, other = metrics(run_dir), tmp_path / "same", tmp_path / "other"
    for path in (same, other):
        raykeep_says(capsys, "fork", run_dir, path, "--step", 6)
    assert all(path.stat().st_nlink == 3 for path in same.rglob("*.safetensors"))
    ids = {json.loads((path / "run.json").read_text())["id"] for path in (run_dir, same, other)}
    assert len(ids) == 3
    shutil.rmtree(run_dir)
    assert go_on(same) == finished
    assert go_on(other, rate=0.05, allow_change=True) != finished
    assert metrics(other)[:6] == rows[:6]
    assert [row["rate"] for row in metrics(other)[5:]] == [0.1, *[0.05] * 4]
    assert status(other)["forked_from"] == {"path": str(run_dir), "step": 6}


KILLED_AT_A_CHANGE = """
import os, signal, sys
from raykeep.cli import steer
from raykeep.cli.main import main

def count(event, arguments, left=[0]):
    if event in ("os.rename", "os.remove", "os.mkdir", "os.link"):
        left[0] += 1
        if left[0] == at:
            os.kill(os.getpid(), signal.SIGKILL)

for line in sys.stdin:
    if not (pid := os.fork()):
        at = int(line)
        sys.stdout = sys.stderr
        sys.addaudithook(count)
        os._exit(main(sys.argv[1:]))
    print(os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]), flush=True)
"""


def kills(*words):
    """Runs the command again at each turn, with a SIGKILL one change to the disk later."""
    command = [sys.executable, "-c", KILLED_AT_A_CHANGE, *map(str, words)]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as job:
        for at in itertools.count(1):
            print(at, file=job.stdin, flush=True)
            if (code := int(job.stdout.readline())) == 0:
                assert at > 10
                return
            assert code == -signal.SIGKILL
            yield


def test_a_kill_anywhere_in_a_rollback_leaves_a_whole_run(
    finished, undisturbed, run_dir, tmp_path, capsys
):
    rows, halfway = metrics(run_dir), tmp_path / "halfway"
    for _ in kills("rollback", run_dir, "--step", 8):
        raykeep_says(capsys, "verify", run_dir)
        step = status(run_dir)["step"]
        assert metrics(run_dir)[:step] == rows[:step]
        if (run_dir / "rollback.json").exists() and step == 10:
            shutil.rmtree(halfway, ignore_errors=True)
            shutil.copytree(run_dir, halfway)
        raykeep_says(capsys, "rollback", run_dir, "--step", 8)
        assert (metrics(run_dir), len(status(run_dir)["rollbacks"])) == (rows[:8], 1)
        assert metrics(run_dir / "set-aside/1-step-10") == rows
        shutil.rmtree(run_dir)
        shutil.copytree(undisturbed[0], run_dir)
    assert go_on(halfway) == finished  # a launch finishes one too
    assert [each["step"] for each in status(halfway)["rollbacks"]] == [8]


def test_a_kill_anywhere_in_a_fork_leaves_all_of_it_or_none(finished, run_dir, tmp_path, capsys):
    new = tmp_path / "new"
    for _ in kills("fork", run_dir, new, "--step", "mine"):
        if new.exists():
            raykeep_says(capsys, "verify", new)
            shutil.rmtree(new)
    assert (status(new)["step"], len(metrics(new))) == (5, 5)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["new", "run"]
    raykeep_says(capsys, "verify", run_dir)


def test_a_fork_is_copied_where_it_cannot_be_linked(
    finished, run_dir, tmp_path, monkeypatch, capsys
):
    def refuse(*_):
        raise OSError(18, "Invalid cross-device link")

    monkeypatch.setattr(os, "link", refuse)
    raykeep_says(capsys, "fork", run_dir, tmp_path / "new")
    assert "none damaged" in raykeep_says(capsys, "verify", tmp_path / "new")


def test_what_cannot_be_done_is_refused_and_changes_nothing(finished, run_dir, tmp_path, capsys):
    def refused(*words):
        return raykeep_says(capsys, *words, code=1)

    assert "no snapshot of step 4; --step takes 3 (best" in refused(
        "rollback", run_dir, "--step", 4
    )
    assert "no snapshot named 'x'" in refused("fork", run_dir, tmp_path / "a", "--step", "x")
    assert "does not exist" in refused("rollback", tmp_path / "none")
    assert "lies inside" in refused("fork", run_dir, run_dir / "a")
    (tmp_path / "full").mkdir(), (tmp_path / "full/notes").touch()
    assert "is not empty" in refused("fork", run_dir, tmp_path / "full")
    shard = next(min((run_dir / "actors/fit/checkpoints").iterdir()).glob("*.safetensors"))
    shard.write_bytes(shard.read_bytes()[:-1] + b"?")
    assert "is damaged" in refused("rollback", run_dir, "--step", 3)
    assert "is damaged" in refused("fork", run_dir, tmp_path / "a", "--step", 3)
    assert (status(run_dir)["step"], (tmp_path / "a").exists()) == (10, False)


def test_a_running_run_can_be_forked_but_not_rolled_back(cluster, run_dir, tmp_path, capsys):
    def meddle(run, step):
        if step == 3:
            assert "raykeep stop" in raykeep_says(capsys, "rollback", run_dir, code=1)
            raykeep_says(capsys, "fork", run_dir, tmp_path / "new", "--step", 2)
            for name in ("7", "", None, "best"):
                with pytest.raises(RaykeepError, match="name"):
                    run.snapshot(name)
            for n in range(16):
                run.snapshot(f"name {n}")
            with pytest.raises(RaykeepError, match="at most 16 named"):
                run.snapshot("one more")

    options = {"snapshots": Snapshots(every=2, best="absent", mode="max"), "each_step": meddle}
    assert train(run_dir, 4, **options) == train(tmp_path / "new", 4)
    (warning,) = status(run_dir)["warnings"]
    assert "snapshots.best is 'absent', and no step" in warning["text"]


@pytest.mark.parametrize("torn", [b"", b'{"step": 9, "te'])
def test_the_samples_are_cut_at_a_steps_first_row(run_dir, torn):
    rows = [json.dumps({"step": n // 2 * 2, "text": "x" * n}).encode() + b"\n" for n in range(8)]
    run_dir.mkdir(), (folder := RunFolder(run_dir)).samples.write_bytes(b"".join(rows) + torn)
    for step in range(9):
        size = snapshot_files.log_sizes(folder, Mark(step, {}, [], {}, [], 0))[folder.samples]
        assert size == len(b"".join(rows[: (step + 1) // 2 * 2]))


@pytest.mark.parametrize(
    ("options", "words"),
    [
        (lambda: {"snapshots": Snapshots(every=-1)}, "snapshots.every must be a whole number"),
        (lambda: {"snapshots": Snapshots(best="a", mode="up")}, "snapshots.mode must be auto"),
        (lambda: {"snapshots": {"every": 2}}, "must be a raykeep.Snapshots"),
        (lambda: {"divergence": raykeep.Divergence(watch="loss")}, "must be a list of names"),
        (lambda: {"allow_change": "yes"}, "must be True, False or a list"),
        (lambda: {"callbacks": [print]}, "no instance of raykeep.Callback"),
        (lambda: {"mirror": "http://user:hunter2@host/x"}, "mirror http://host/x must be s3://"),
        (lambda: {"mirror": "/"}, "must lie apart from the run folder"),
    ],
)
def test_a_wrong_option_is_refused_before_anything_is_made(run_dir, options, words):
    with pytest.raises(RaykeepError, match=words), raykeep.start(run_dir, **options()):
        pass
    assert not run_dir.exists()


def test_a_named_snapshot_whose_save_a_death_has_cut_short_is_taken_again(run_dir):
    class Counter(raykeep.KeptActor):
        count = 0

        def add(self):
            self.count += 1
            return self.count

    with LocalJob(run_dir, Counter) as job:
        job.begin(), job.call("add")
        job.committer.commit(0, StepLog(names=["mine"]))
        job.actors.drain()
    history = RunFolder(run_dir).actor("actor").history
    shutil.rmtree(history.checkpoint(history.checkpoints()[-1]))
    assert [each["step"] for each in status(run_dir)["snapshots"]] == [0]
    with LocalJob(run_dir, Counter) as job:
        for step in range(job.begin(), 5):
            job.call("add"), job.commit(step), job.committer.end_on_a_snapshot()
    assert main(["rollback", str(run_dir), "--step", "mine"]) == 0
    with LocalJob(run_dir, Counter) as job:
        assert (job.begin(), job.call("add")) == (1, 2)
