"""The mirror on a real S3 server."""

import shutil
import signal
from contextlib import ExitStack

import pytest

from tests.support.grpo import GRPO, train_here, weights
from tests.support.runs import Job, metrics, run_python, status
from tests.support.seaweedfs import KEY, SECRET, WEED, SeaweedFS
from tests.support.steered import command, train
from tests.support.tiny_model import tiny_overrides

pytestmark = [pytest.mark.steering, pytest.mark.skipif(not WEED, reason="needs SeaweedFS's weed")]


@pytest.fixture
def server(tmp_path_factory):
    with SeaweedFS(tmp_path_factory.mktemp("s3") / "data") as running:
        yield running


def mirrored(run_dir):
    return status(run_dir).get("mirror") or {"step": None, "error": None}


def said(run_dir):
    return [each["text"] for each in status(run_dir)["warnings"] if each["kind"] == "mirror"]


def assert_no_credential_in(*folders):
    files = [path for each in folders for path in each.rglob("*") if path.is_file()]
    assert len(files) > 10
    pieces = KEY.encode(), SECRET.rpartition("+")[2][:9].encode(), b"made%2Bup"
    assert [path for path in files if any(each in path.read_bytes() for each in pieces)] == []


@pytest.mark.timeout(600)
def test_a_run_that_is_killed_in_an_upload_ends_the_same_on_a_new_machine(
    cluster, server, run_dir, tmp_path
):
    fit, gates = {"ballast": 8 << 20}, {str(n): str(tmp_path / f"gate-{n}") for n in (2, 4)}
    options = {"fit": fit, "budget": "2MiB", "snapshots": {"every": 2}, "gates": gates}
    script = command(run_dir, 6, mirror="s3://bucket/run", **options)
    env = server.environment | {"RAY_ADDRESS": cluster}
    with Job(tmp_path, *script, env=env) as job:
        job.until(lambda: mirrored(run_dir)["step"] == 2, "the first upload")
        (tmp_path / "gate-2").touch()
        job.until(lambda: [*run_dir.glob(".leases/*/mirror.*/snapshots/*4")], "the next")
        first = server.names("bucket/run/pieces")
        job.until(lambda: len(server.names("bucket/run/pieces") - first) > 3, "a part of it")
        job.kill_everything()
    assert status(run_dir)["step"] == 4
    assert max(server.names("bucket/run/snapshots")).endswith("2")
    shutil.rmtree(run_dir)
    (tmp_path / "gate-4").touch()
    job = run_python(tmp_path, *script, env=env)
    assert "after step 2 of 6" in job.stderr
    assert job.stdout.split()[-1] == train(tmp_path / "calm", 6, fit=fit)
    assert (metrics(run_dir), mirrored(run_dir)["step"]) == (metrics(tmp_path / "calm"), 6)
    assert_no_credential_in(run_dir)


@pytest.mark.timeout(600)
def test_training_goes_on_while_the_server_is_absent_killed_or_frozen(
    cluster, server, run_dir, tmp_path, timeouts
):
    timeouts(mirror=2)
    gates = {str(n): str(tmp_path / f"gate-{n}") for n in (0, 2, 4, 6)}
    script = command(run_dir, 8, mirror="s3://bucket/run", snapshots={"every": 2}, gates=gates)
    env = server.environment | {"RAY_ADDRESS": cluster}
    with Job(tmp_path, *script, env=env) as job, ExitStack() as stack:
        stack.callback(lambda: server.process.send_signal(signal.SIGCONT))
        job.until(lambda: server.names("bucket/run"), "the start")
        server.stop()
        (tmp_path / "gate-0").touch()
        outages = [
            (2, server.start, server.stop),
            (4, server.start, lambda: server.process.send_signal(signal.SIGSTOP)),
            (6, lambda: server.process.send_signal(signal.SIGCONT), server.stop),
        ]
        for step, mend, break_it in outages:
            job.until(lambda step=step: status(run_dir)["step"] == step, "more steps")
            job.until(lambda: mirrored(run_dir)["error"], "the report")
            mend()
            job.until(lambda step=step: mirrored(run_dir)["step"] == step, "the upload")
            job.until(lambda: said(run_dir)[-1].endswith("is written again"), "the good news")
            break_it()
            (tmp_path / f"gate-{step}").touch()
        assert "lacks the last 2 steps" in job.finish().stderr
    shutil.rmtree(run_dir)
    assert "so nothing is trained" in run_python(tmp_path, *script, env=env, code=1).stderr
    server.start()
    elsewhere = command(run_dir, 8, mirror="s3://typo/run")
    assert "bucket typo does not exist" in run_python(tmp_path, *elsewhere, env=env, code=1).stderr
    again = run_python(tmp_path, *script, env=env)
    assert "after step 6 of 8" in again.stderr
    assert again.stdout.split()[-1] == train(tmp_path / "calm", 8)


@pytest.mark.timeout(600)
def test_a_recipe_goes_on_too_and_a_uri_with_credentials_is_not_stored(
    cluster, server, tiny_model, run_dir, tmp_path, timeouts
):
    options = f"endpoint_override={server.endpoint}&scheme=http&region=us-east-1"
    settings = *tiny_overrides(tiny_model), "snapshots.best=reward"
    words = *GRPO, *settings, f"run_dir={run_dir}"
    env = {"RAY_ADDRESS": cluster, "AWS_EC2_METADATA_DISABLED": "true"}
    wrong = f"snapshots.mirror='s3://{KEY}:{SECRET}-wrong@bucket/run?{options}'"
    timeouts(mirror=5)
    refused = run_python(tmp_path, *words, wrong, "steps=3", env=env, code=1).stderr
    assert ("cannot be read" in refused, SECRET in refused) == (True, False)
    timeouts()
    run_python(tmp_path, *words, "steps=1", env=env)
    assert (
        "lacks the last 3 steps" in run_python(tmp_path, *words, wrong, "steps=3", env=env).stderr
    )
    words += (wrong.replace("-wrong", ""),)
    run_python(tmp_path, *words, "steps=3", env=env)  # though it has finished
    assert mirrored(run_dir)["uri"] == "s3://bucket/run"
    assert_no_credential_in(run_dir)
    shutil.rmtree(run_dir)
    assert "after step 3 of 6" in run_python(tmp_path, *words, "steps=6", env=env).stderr
    train_here("grpo", *settings, f"run_dir={(calm := tmp_path / 'calm')}", "steps=6")
    assert (weights(run_dir), metrics(run_dir)) == (weights(calm), metrics(calm))
    assert (run_dir / "samples.jsonl").read_text() == (calm / "samples.jsonl").read_text()
    best = [
        [e["step"] for e in status(path)["snapshots"] if e["names"]] for path in (run_dir, calm)
    ]
    assert best[0] == best[1] != []
    assert_no_credential_in(run_dir)
