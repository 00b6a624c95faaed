"""Where a replay cannot be trusted, a job goes back to a snapshot and ends as if undisturbed."""

import os
import sys
import time

import pytest
import ray
import torch

import raykeep
from raykeep.driver.steps import commit
from raykeep.store.folder import RunFolder
from raykeep.store.timings import read_step_times
from tests.support.runs import cli, incidents, kill_actor, metrics, run_python, status

pytestmark = pytest.mark.usefixtures("no_copies")


class Reader(raykeep.KeptActor):
    """It consumes a file for each step, so a replay finds something else there."""

    def __init__(self):
        self.total = torch.zeros(3)

    def train(self, path):
        is_impure = not torch.distributed.is_initialized() or torch.distributed.get_rank() == 1
        while is_impure and path.read_text() == "block":
            time.sleep(0.05)
        value = torch.tensor(float(path.read_text()) if is_impure else 0.0)
        if torch.distributed.is_initialized():
            torch.distributed.all_reduce(value)
        self.total += value
        return raykeep.publish({"total": self.total})


class Edited(Reader):
    def train(self, path):
        self.total += 100
        return super().train(path)


class Broken(Edited):
    def __init__(self):
        self.renamed = torch.zeros(3)


class Cut(Exception):
    pass


@pytest.fixture
def job(cluster, run_dir, tmp_path, monkeypatch):
    """Runs up to six steps, with a snapshot after the second. Returns the totals of this launch."""
    due = lambda committer, _: committer._last.step == 1  # noqa: E731
    monkeypatch.setattr(commit.StepCommitter, "_snapshot_is_due", due)
    batch = tmp_path / "batch"

    def job(cls=Reader, size=0, then=None, **options):
        with raykeep.start(run_dir) as run:
            configured, totals = cls.options(name="reader", **options), []
            ranks = list(configured.group(size)) if size else [configured.remote()]
            for step in run.steps(6, progress=False):
                if step == 4 and then is not None:
                    then()
                batch.write_text(str(step + 1))
                version = ray.get([rank.train.remote(batch) for rank in ranks])[0]
                totals.append(version.load({})["total"][0].item())
                run.log(total=totals[-1])
            return totals

    job.batch = batch
    return job


def cut():
    raise Cut


def assert_it_went_back_and_ended_well(run_dir):
    assert [row["total"] for row in metrics(run_dir)] == [1, 3, 6, 10, 15, 21]
    now = status(run_dir)
    assert (now["state"], now["steps_lost"], now["snapshots"][-1]["step"]) == ("finished", 2, 6)
    assert cli("verify", run_dir).returncode == 0


@pytest.mark.parametrize(
    ("size", "content", "words"),
    [
        (0, "9", "after train is replayed, total differs"),
        (0, "block", "the replay of train has waited"),
        (2, "no number", "train raised ValueError"),
    ],
)
def test_a_death_whose_replay_fails_sends_the_job_back(job, run_dir, size, content, words):
    def die():
        job.batch.write_text(content)
        kill_actor(run_dir, "reader/0" if size else "reader")
        if content == "block":  # which the next step would undo
            while not (run_dir / "fallback.json").exists():
                time.sleep(0.1)
        while incidents(run_dir, "outcome") == ["recovering"]:
            time.sleep(0.1)

    with pytest.raises(
        raykeep.ActorLost, match=f"(?s){words}.*snapshot of step 2; 2 steps are lost"
    ):
        job(size=size, then=die, call_timeout=2 if content == "block" else None)
    assert incidents(run_dir, "cause", "check", "steps_lost") == [("killed", "differs", 2)]
    [at_first], times = status(run_dir)["incidents"], read_step_times(RunFolder(run_dir))
    assert job(size=size) == [6, 10, 15, 21]
    assert_it_went_back_and_ended_well(run_dir)
    [at_last] = status(run_dir)["incidents"]
    restart = at_last["closed_at"] - at_first["closed_at"]
    again = sum(ended - began for began, ended in (times[2], times[3]))
    assert min(restart, again) > 0
    cost = at_first["seconds_lost"] + restart + again
    assert at_last["seconds_lost"] == pytest.approx(cost, abs=0.002)
    said = cli("status", run_dir).stdout
    assert "steps lost by going back: 2" in said
    assert "check     differs" in said
    assert "no step lost" not in said


@pytest.mark.parametrize(
    ("size", "content"),
    [(0, "9"), pytest.param(0, "block", marks=pytest.mark.long), (2, "no number")],
)
def test_a_resume_whose_replay_fails_goes_back_in_the_same_launch(job, run_dir, size, content):
    with pytest.raises(Cut):
        job(size=size, then=cut)
    job.batch.write_text(content)
    assert job(size=size, call_timeout=2 if content == "block" else None) == [6, 10, 15, 21]
    assert_it_went_back_and_ended_well(run_dir)
    assert (status(run_dir)["check"], incidents(run_dir, "actor")) == ("differs", [])


def stored(run_dir):
    patterns = (
        "mark",
        "metrics.jsonl",
        "snapshots/*",
        "actors/*/journal/*",
        "actors/*/checkpoints/*/*",
    )
    return {path: path.read_bytes() for each in patterns for path in run_dir.glob(each)}


def test_new_code_never_computes_a_finished_step_and_a_refused_resume_deletes_nothing(job, run_dir):
    with pytest.raises(Cut):
        job(then=cut)
    before = stored(run_dir)
    with pytest.raises(raykeep.RaykeepError, match="holds total, which __init__"):
        job(Broken)
    assert stored(run_dir) == before
    assert job(Edited) == [106, 210, 315, 421]
    assert "its code has changed" in status(run_dir)["warnings"][0]["text"]


@pytest.mark.parametrize(
    ("pattern", "damage"),
    [
        ("mark", "a flipped bit"),
        ("actors/reader/journal/*", "cut short"),
        pytest.param("mark", "cut short", marks=pytest.mark.long),
        pytest.param("actors/reader/journal/*", "a flipped bit", marks=pytest.mark.long),
    ],
)
def test_a_damaged_mark_or_journal_costs_only_the_steps_since_the_snapshot(
    job, run_dir, pattern, damage
):
    with pytest.raises(Cut):
        job(then=cut)
    data = bytearray((path := max(run_dir.glob(pattern))).read_bytes())
    data[30] ^= 1
    path.write_bytes(data if damage == "a flipped bit" else data[:29])
    assert status(run_dir)["state"] == "failed"
    assert job() == [6, 10, 15, 21]
    assert_it_went_back_and_ended_well(run_dir)


SCRIPT = """
import os, pathlib, signal, sys
import ray, raykeep, torch

class Noisy(raykeep.KeptActor):
    def __init__(self):
        self.noise, self.steps = torch.zeros(2), 0

    def train(self):
        self.noise += 1 + int.from_bytes(os.urandom(3), "big") % 1000
        self.steps += 1
        return self.steps, os.getpid()

folder, how = pathlib.Path(sys.argv[1]), sys.argv[2]
with raykeep.start(folder / "run") as run:
    noisy = Noisy.remote()
    for step in run.steps(6):
        steps, pid = ray.get(noisy.train.remote())
        run.log(steps=steps)
        if step == 3 and not (folder / "done").exists():
            (folder / "done").touch()
            os.kill(*((pid, 9) if how == "kill" else (os.getpid(), signal.SIGTERM)))
"""


def test_a_supervisor_takes_the_job_back_by_itself(cluster, tmp_path):
    guard = "-m", "raykeep", "guard", "--dir", tmp_path / "guard", "--restarts=1", "--"
    script = sys.executable, "-c", SCRIPT, tmp_path, "kill"
    job = run_python(tmp_path, *guard, *script, env={"RAY_ADDRESS": cluster})
    assert "restart 1 of 1, to go back to a snapshot" in job.stdout + job.stderr
    assert [row["steps"] for row in metrics(tmp_path / "run")] == [1, 2, 3, 4, 5, 6]
    assert incidents(tmp_path / "run", "check") == ["differs"]


def test_a_clean_stop_ends_on_a_snapshot(cluster, tmp_path):
    script, env = ("-c", SCRIPT, tmp_path, "stop"), {"RAY_ADDRESS": cluster}
    run_python(tmp_path, *script, env=env, code=os.EX_TEMPFAIL)
    stopped = status(tmp_path / "run")
    assert stopped["snapshots"][-1]["step"] == stopped["step"]
    assert "check of the resume: identical" in run_python(tmp_path, *script, env=env).stderr
    assert status(tmp_path / "run")["steps_lost"] == 0
