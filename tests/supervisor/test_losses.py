"""What a restart has cost, by the steps in a job's output."""

import sys
from types import SimpleNamespace

import pytest

from raykeep.diagnose.step_counts import StepCounts
from raykeep.panel.figures import Figures
from raykeep.rules.restart_point import Offer
from raykeep.store.folder import RunFolder
from raykeep.store.incidents import Incident, incident_paths, read_incidents
from raykeep.store.warnings import read_warnings
from raykeep.supervisor import losses
from tests.support.runs import cli, run_python, status


def bar(counts, total=20, label=""):
    return [
        f"\r{label} {n * 100 // total}%|## | {n}/{total} [00:01<00:02, 2.0it/s]" for n in counts
    ]


def words(counts, before=""):
    return [f"{before}step {n} loss 0.5\n" for n in counts]


def trainer(*steps):
    """A Hugging Face Trainer's bars, with an evaluation before the training and after each step."""
    lines = bar(range(40), 39, "Loading weights:") + bar(range(10), 9, "Map:") + bar(range(31), 30)
    for step in (0, *steps):
        lines += [*bar([step]), "\n{'loss': 0.1}\n", *bar(range(4), 3), "\n{'eval_loss': 1}\n"]
    return lines + bar(range(2), 1, "Writing model shards:")


def epochs(*spans):
    return [line for n, counts in spans for line in bar([0, *counts], 5, f"Epoch {n}:")]


def offer(step):
    return Offer(f"saved-{step}", 0.0, step)


@pytest.fixture
def starts(tmp_path, monkeypatch):
    """Follows a job's starts, each with its lines, a second apart. A restart takes 10 s."""
    clock = SimpleNamespace(time=lambda: clock.now, now=100.0)
    monkeypatch.setattr(losses, "time", clock)
    (folder := RunFolder(tmp_path)).supervisor.mkdir()

    def starts(given, *outputs):
        counted = losses.Losses(folder, print)
        for number, lines in enumerate(outputs, 1):
            counts = StepCounts()
            for line in lines:
                clock.now += 1
                counts.read(line, clock.now)
                counted.update(counts)
            if number < len(outputs):
                died = Incident("the job", number, 0, clock.now, 0, 1, "", "killed", "", [], "")
                counted.on_restart(died, counts, given)
                clock.now += 10
        counted.on_end(counts)
        return read_incidents(incident_paths(folder)), read_warnings(folder)

    return starts


SEVEN, TWO_EPOCHS = range(1, 8), epochs((0, range(1, 6)), (1, [1, 2]))
UNEVEN = words(n for n in range(1, 901) if n % 100 == 0 or n % 250 == 0)
BANNER = ["  Gradient Accumulation steps = 16\n", "  Total optimization steps = 20\n"]
CASES = {
    "two intervals, anew": (None, UNEVEN, UNEVEN, "anew", 900),
    "two intervals, ignored": (offer(500), UNEVEN, UNEVEN, "anew", 900),
    "two intervals, resumed": (offer(500), UNEVEN, UNEVEN[6:], "seen", 400),
    "a banner": (offer(5), BANNER + trainer(*SEVEN), BANNER + trainer(6, 7), "seen", 2),
    "a setting": (offer(5), ["steps: 16\n", *bar(SEVEN)], ["steps: 16\n", *bar([6])], "seen", 2),
    "a Trainer resumes": (offer(5), trainer(*SEVEN), trainer(6, 7, 8), "seen", 2),
    "a Trainer does not": (offer(5), trainer(*SEVEN), trainer(*SEVEN, 8), "anew", 7),
    "from step 1": (offer(1), trainer(1, 2), trainer(2, 3), "seen", 1),
    "a bar that begins there": (offer(1), bar(range(4)), bar(range(1, 5)), "seen", 2),
    "an older checkpoint": (offer(5), words(SEVEN), words(range(3, 9)), "earlier", 5),
    "no checkpoint": (None, words(SEVEN), words(SEVEN), "anew", 7),
    "its own checkpoint": (None, words(SEVEN), words([5, 6, 7]), "seen", 3),
    "its own, far on": (None, words([501]), words([501, 502]), "seen", 1),
    "a name with no step": (Offer("last", 0.0), words(SEVEN), words([6, 7]), "seen", 2),
    "every tenth step": (offer(20), words([10, 20, 30]), words([30, 40]), "seen", 10),
    "every tenth, anew": (offer(10), words([10, 20, 30]), words([10, 20]), "anew", 30),
    "every tenth, either": (offer(5), words([10]), words([10, 20]), "unknown", 0),
    "a later epoch": (offer(5), TWO_EPOCHS, epochs((1, [1])), "unknown", 0),
    "the first epoch": (offer(5), TWO_EPOCHS, epochs((0, [1])), "anew", 7),
    "unnamed epochs": (offer(3), words([1, 2, 3, 1, 2]), words([1, 2, 3]), "unknown", 0),
    "a bar of what is left": (offer(5), bar(range(8)), bar(range(4), 15), "unknown", 0),
    "a model's own steps": (offer(5), bar(range(8)), ["Step 1: add\n", *bar([0, 6])], "seen", 2),
    "no step": (offer(5), ["working\n"], ["working\n"], "unknown", 0),
}  # fmt: skip


@pytest.mark.parametrize(("given", "before", "after", "resume", "lost"), CASES.values(), ids=CASES)
def test_a_resume_is_claimed_only_if_it_is_seen(starts, given, before, after, resume, lost):
    (incident,), warnings = starts(given, before, after)
    assert (incident.resume, incident.steps_lost) == (resume, lost)
    assert [each.kind for each in warnings] == ["not_resumed"] * (resume in ("anew", "earlier"))


@pytest.mark.parametrize(
    ("outputs", "steps", "seconds"),
    [
        ([words(SEVEN), words(range(6, 10))], [2], 12),
        ([words(range(1, 6)), words(range(6, 10))], [0], 10),
        ([words(SEVEN), words(range(1, 10))], [7], 17),
        ([words(SEVEN), words([1, 2, 3]), words(range(1, 10))], [7, 3], 30),
        ([words(SEVEN), ["loading\n"], words(range(6, 10))], [2, 0], 23),
    ],
)
def test_the_time_is_counted_once_until_the_job_is_back(starts, outputs, steps, seconds):
    incidents, _ = starts(offer(5), *outputs)
    assert [each.steps_lost for each in incidents] == steps
    assert sum(each.seconds_lost for each in incidents) == seconds


@pytest.mark.parametrize(
    ("line", "step"),
    [(BANNER[0], None), ("  Logging steps = 5\n", None), ("global step = 5\n", 5)],
)
def test_a_setting_is_no_step(line, step):
    (counts := StepCounts()).read(line, 0.0)
    assert (counts.steps and counts.steps.last) == step


def test_the_steps_that_a_later_launch_repeats_are_counted(tmp_path):
    (folder := RunFolder(tmp_path)).supervisor.mkdir()
    for given, steps in ((None, range(1, 91)), (offer(50), range(51, 60))):
        (counted := losses.Losses(folder, print)).at_first_launch(given)
        (counts := StepCounts()).read("".join(words(steps)), 0.0)
        counted.update(counts)
    assert [(each.kind, each.steps_lost) for each in read_warnings(folder)] == [("went_back", 40)]


IGNORES_ITS_FLAG = """
import os, pathlib, time
for step in range(1, 6):
    time.sleep(0.1)
    print("step", step)
    if step == 2:
        pathlib.Path("saved-2").write_text("state")
    if step == 4 and not os.path.exists("once"):
        os.mkdir("once"), os.kill(os.getpid(), 9)
"""


def ignoring_its_flag(tmp_path, command, restarts, code=0):
    flags = "--dir=run", f"--restarts={restarts}", "--checkpoints=saved-*", "--resume-with=--resume"
    job = "--", sys.executable, "-c", IGNORES_ITS_FLAG
    return run_python(tmp_path, "-m", "raykeep", command, *flags, *job, cwd=tmp_path, code=code)


@pytest.mark.slow
@pytest.mark.parametrize("command", ["guard", "launch"])
def test_a_restart_from_step_1_is_told_everywhere_with_the_same_totals(tmp_path, run_dir, command):
    job, text = (
        ignoring_its_flag(tmp_path, command, 1),
        "began again from step 1, and not from saved-2",
    )
    now, panel = status(run_dir), Figures(RunFolder(run_dir)).summary()
    (incident,), (warning,) = now["incidents"], now["warnings"]
    assert all(
        text in each for each in (incident["done"], warning["text"], job.stderr.splitlines()[-1])
    )
    assert incident["steps_lost"] == now["steps_lost"] == panel["steps_lost"] == 4
    assert incident["seconds_lost"] == pytest.approx(panel["seconds_lost"], abs=0.01)
    assert incident["seconds_lost"] > 0.3
    totals = f"1 incident, {incident['seconds_lost']:.1f} s lost, and 4 finished steps"
    assert totals in cli("status", run_dir).stdout
    assert totals in job.stderr


@pytest.mark.slow
def test_a_later_launch_that_begins_again_is_warned_of(tmp_path, run_dir):
    ignoring_its_flag(tmp_path, "guard", 0, code=137)
    assert "began again from step 1" in ignoring_its_flag(tmp_path, "guard", 0).stderr
    assert status(run_dir)["steps_lost"] == 4
