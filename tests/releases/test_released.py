"""What a release has stored opens whole. `freeze.py` says how the archives are made."""

import hashlib
import json
import re
import shutil
import time
from dataclasses import replace

import pytest
import torch
from safetensors.torch import load_file

from raykeep import RaykeepError, checkpoint
from raykeep.cli.main import main
from raykeep.driver.hooks.mirroring import Mirroring
from raykeep.history import postmortem
from raykeep.mirror.address import Address
from raykeep.store.folder import RunFolder
from raykeep.store.supervision import read_heartbeat
from tests.releases import jobs, later_jobs
from tests.releases.freeze import LATER_SCRIPTS, SCRIPTS
from tests.support import verl_job
from tests.support.bwrap import needs_bwrap
from tests.support.grpo import train_here
from tests.support.releases import ARCHIVES, FIRST, SECOND, names_in, unpack_release
from tests.support.runs import metrics, run_python, status
from tests.support.states import assert_same

pytestmark = pytest.mark.fit

of_the_second = pytest.mark.parametrize("home", [SECOND], ids=["0282e6c"], indirect=True)


def cases(*rows):
    """Each row has an archive, a folder's name, and any marks."""
    named = [pytest.param(a, n, marks=marks, id=f"{a.name[:7]}-{n}") for a, n, *marks in rows]
    return pytest.mark.parametrize(("home", "name"), named, indirect=["home"])


@pytest.fixture(params=ARCHIVES, ids=lambda path: path.name[:7])
def home(request, tmp_path):
    """The folders of one release, and what it made of them."""
    return unpack_release(tmp_path, request.param)


@pytest.fixture
def as_on_its_machine(monkeypatch):
    """Shows `status` the machine and time zone that wrote a folder, as its answer has both."""

    def move_to(path, **changes):
        then = read_heartbeat(RunFolder(path))
        monkeypatch.setattr(postmortem, "heartbeat", lambda *_: replace(then, **changes))

    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TZ", "UTC")
        time.tzset()
        yield move_to
    time.tzset()


def expected(home, name):
    return json.loads((home / "expected.json").read_text())[name]


def assert_holds(found, then, where="", tolerance=0.0):
    """Every field is there with its value. Later releases may add fields."""
    if isinstance(then, dict):
        for key, value in then.items():
            assert_holds(found[key], value, f"{where}.{key}", tolerance)
    elif isinstance(then, list):
        assert len(found) == len(then), where
        for n, pair in enumerate(zip(found, then, strict=True)):
            assert_holds(*pair, f"{where}[{n}]", tolerance)
    elif isinstance(then, float):
        assert found == pytest.approx(then, rel=tolerance, abs=tolerance / 10), where
    else:
        assert found == then, where


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@cases(*((archive, name) for archive in ARCHIVES for name in names_in(archive)))
def test_the_commands_answer_as_that_release_did(
    home, name, as_on_its_machine, monkeypatch, capsys
):
    def ask(command, *arguments):
        assert main([command, name, *arguments]) == then[command]["code"]
        return "".join(capsys.readouterr())

    monkeypatch.chdir(home)
    as_on_its_machine(home / name)
    then, before = expected(home, name), contents(home / name)
    for command in ("status", "verify"):
        said = ask(command, "--json")
        if then[command]["code"] == 0:
            assert_holds(json.loads(said), json.loads(then[command]["said"]))

    ask("panel", "--html", "report.html")
    if then["panel"]["code"] == 0:
        state = json.loads(then["status"]["said"])["state"]
        assert f'"state":"{state}"' in (home / "report.html").read_text()
    assert contents(home / name) == before


# The releases exported an older step of these, or something that the actor had published.
NOT_SAVED = "lone", "group", "handles", "failed", "patches", "payloads", "server", "fallback"


@pytest.mark.slow
@cases(*((archive, name) for archive in ARCHIVES for name in names_in(archive)))
def test_an_export_is_the_last_finished_step_or_is_refused(home, name, monkeypatch, capsys):
    monkeypatch.chdir(home)
    (home / "no-model").mkdir()
    (home / "no-model/config.json").write_text("{}")
    base = {"grpo": "tiny", "lora": "tiny", "scored": "tiny", "cure": "coder"}.get(name, "no-model")
    then, before = expected(home, name)["export"], contents(home / name)
    code = main(["export", name, f"{name}-model", "--base", base])
    said = "".join(capsys.readouterr())
    if name in (*NOT_SAVED, "verl-run"):
        assert (code, "with a total of" in said) == (1, True)
    elif name == "rolling":  # whose rollback was cut short
        assert (code, "give --step" in said) == (1, True)
    elif name == "lora":
        paths = home / "lora-model", home / "lora/adapter"
        ours, its = (load_file(each / "adapter_model.safetensors") for each in paths)
        torch.testing.assert_close(ours, its, rtol=0, atol=0)
    else:
        assert (code, said) == (then["code"], then["said"])
        if code == 0:
            weights = (home / f"{name}-model/model.safetensors").read_bytes()
            assert hashlib.sha256(weights).hexdigest() == then["sha256"]
    assert contents(home / name) == before


@pytest.mark.parametrize(
    ("changes", "cause"),
    [({"boot_id": "later"}, "node_lost"), ({"boot_id": "other", "host": "other"}, "unknown")],
    ids=["after a reboot", "on another machine"],
)
def test_a_silent_death_is_not_called_a_kill(home, as_on_its_machine, changes, cause, capsys):
    as_on_its_machine(home / "guard", **changes)
    main(["status", str(home / "guard"), "--json"])
    assert json.loads(capsys.readouterr().out)["cause"] == cause


def test_a_plain_checkpoint_loads(home):
    state = checkpoint.load({}, home / "checkpoint")
    assert_same(state, jobs.plain_state())
    assert state["model"]["tied"].data_ptr() == state["model"]["weight"].data_ptr()


# The stored results come from one processor and one release of torch. Others round differently.
ROUNDING = 1e-4
# What release 0282e6c itself resumes its verl run to on an AMD EPYC, where it rounds by more.
VERL_ON_ANOTHER_PROCESSOR = "a8f6af434920070214cbfc6988403970cb4b1f8644d6249dc303e1de64fd538c"


def resume_scripts(cluster, home, module, names):
    script = shutil.copy(module.__file__, home.parent)
    job = run_python(home.parent, script, ".", *names, cwd=home, env={"RAY_ADDRESS": cluster})
    # Only `train` returns a float, which may be rounded differently here.
    assert set(re.findall(r"(\w+) gave another result", job.stderr)) <= {"train"}
    for name, line in zip(names, job.stdout.splitlines(), strict=True):
        found = {"result": json.loads(line)[name], "metrics": metrics(home / name)}
        then = expected(home, name)
        assert_holds(found, {key: then[key] for key in found}, name, ROUNDING)
        assert main(["verify", str(home / name)]) == 0
    return job.stderr


def test_the_scripts_resume_to_the_results_of_undisturbed_runs(cluster, home):
    said = resume_scripts(cluster, home, jobs, SCRIPTS)
    assert said.count(f"after step {jobs.CUT_IN_STEP} of") == len(SCRIPTS)


@of_the_second
def test_the_later_scripts_do_too(cluster, home):
    said = resume_scripts(cluster, home, later_jobs, LATER_SCRIPTS)
    assert said.count(f"after step {jobs.CUT_IN_STEP} of") == len(LATER_SCRIPTS) - 1
    assert status(home / "fallback")["steps_lost"] == 1
    steered = status(home / "steered")
    assert {n: e["step"] for e in steered["snapshots"] for n in e["names"]} == {
        "first": 1,
        "best": 2,
    }
    assert (len(steered["changes"]), steered["mirror"]["step"]) == (1, later_jobs.STEPS)
    assert later_jobs.TOKEN not in (home / "steered/run.json").read_text()


@of_the_second
@pytest.mark.long
@pytest.mark.parametrize("name", ["forked", "rolling", "steered/set-aside/1-step-6"])
def test_a_fork_and_both_sides_of_a_rollback_go_on(cluster, home, name):
    (home / name).rename(home / "chosen")
    shutil.rmtree(home / "steered")
    (home / "chosen").rename(home / "steered")
    resume_scripts(cluster, home, later_jobs, ["steered"])


@of_the_second
def test_a_mirror_is_fetched_once_it_is_said_to_be_the_runs_own(cluster, home):
    shutil.rmtree(path := home / "steered")
    mirroring = Mirroring(RunFolder(path), Address.of(home / "steered-mirror", path), 1 << 22)
    with pytest.raises(RaykeepError, match=r"does not say which run it is of.*adopt_mirror"):
        mirroring.restore_if_new(None)
    mirroring.restore_if_new(None, adopt=True)
    assert [each["step"] for each in status(path)["snapshots"]] == [1, 2, 3, 4, 5, 6]
    resume_scripts(cluster, home, later_jobs, ["steered"])


@cases(
    *((FIRST, "grpo"), (FIRST, "lora"), (FIRST, "cure", needs_bwrap), (SECOND, "scored")),
    *((SECOND, "grpo", pytest.mark.long), (SECOND, "lora", pytest.mark.long)),
    (SECOND, "cure", needs_bwrap, pytest.mark.long),
)
def test_a_recipe_resumes_to_the_result_of_an_undisturbed_run(
    cluster, home, tmp_path, name, monkeypatch, capfd
):
    # An older transformers builds other models, and an older torch draws other tokens.
    pytest.importorskip("transformers", minversion="5.27")
    pytest.importorskip("torch", minversion="2.13")
    then, step = expected(home, name), status(home / name)["step"]
    # As if this key had come in a later release.
    info = json.loads((home / name / "run.json").read_text())
    del info["config"]["training.clip"]
    (home / name / "run.json").write_text(json.dumps(info))

    monkeypatch.chdir(home)
    arguments = [*then["arguments"], f"run_dir={name}"]
    assert main(["run", *arguments, "training.clip=0.3"]) == 1
    assert "training.clip was 0.2 and is now 0.3" in capfd.readouterr().err
    if name == "grpo":  # one of them as a user does it, under a supervisor
        env = {"RAY_ADDRESS": cluster}
        said = run_python(tmp_path, "-m", "raykeep.run", *arguments, cwd=home, env=env).stderr
    else:
        train_here(*arguments)
        said = capfd.readouterr().err
    assert f"after step {step} of" in said
    assert "model_weights" in json.loads((home / name / "run.json").read_text())["config"]
    now = status(home / name)  # the roles' code has changed, so it may have gone back to a snapshot
    changes = [(each["step"] + now["steps_lost"], each["new"]) for each in now["changes"]]
    assert changes == [(step, {"scoring_version": 2})] * (name == "scored")
    assert_holds(metrics(home / name), then["metrics"], tolerance=10 * ROUNDING)
    weights = (
        load_file(home / p) for p in (f"{name}/model/model.safetensors", f"{name}.safetensors")
    )
    torch.testing.assert_close(*weights, rtol=0, atol=ROUNDING)


@of_the_second
@pytest.mark.trainer
@pytest.mark.verl
@pytest.mark.timeout(600)
def test_verl_resumes_to_the_result_of_an_undisturbed_run(home, tmp_path, faults):
    words = "-m", "raykeep", "verl", "--dir", "verl-run", *expected(home, "verl-run")["arguments"]
    job = run_python(tmp_path, *words, cwd=home, env=verl_job.environment(faults))
    assert "after step 2 of 4" in job.stdout + job.stderr
    assert status(home / "verl-run")["check"] == "identical"
    ours, stored = home / "verl-run/model/model.safetensors", home / "verl.safetensors"
    if hashlib.sha256(ours.read_bytes()).hexdigest() != VERL_ON_ANOTHER_PROCESSOR:
        torch.testing.assert_close(load_file(ours), load_file(stored), rtol=0, atol=ROUNDING)


@pytest.mark.slow
def test_guard_goes_on_in_its_folder(home, tmp_path):
    command = "-m", "raykeep", "guard", "--dir", home / "guard", "echo", "step 8"
    assert "last time, the job died" in run_python(tmp_path, *command).stderr
    now = status(home / "guard")
    assert (now["state"], now["signals"][0]["name"]) == ("finished", "SIGHUP")
    assert now["incidents"][0]["outcome"] == "restarted"
    assert (home / "guard/output.log").read_text().count("step ") >= 3
