"""No file of a run or of its mirror, and no report, has a secret in the clear."""

import os
import shutil
import sys

import pytest
import ray

import raykeep
from raykeep import RaykeepError
from raykeep.cli.main import main
from raykeep.redaction import known
from tests.support.runs import cli, kill_actor, metrics, run_python, status

HOOK = "https://chat.example.org/in/MadeUpHook0003"
LITERAL = "hf_MadeUpMadeUpMadeUpMadeUp0004"


def holders(root, *secrets):
    files = [path for path in root.rglob("*") if path.is_file()]
    assert len(files) > 3
    return [path for path in files if any(each.encode() in path.read_bytes() for each in secrets)]


class Client(raykeep.KeptActor):
    def __init__(self, literal):
        self.session = {"key": os.environ.get("JUDGE_API_KEY"), "literal": literal, "calls": 0}

    @raykeep.setup
    def log_in(self, key):
        self.session["key"] = key

    def ask(self, token):
        self.session["calls"] += 1
        self.token = token
        return self.session, self.token

    @raykeep.readonly
    def complain(self):
        print("no answer for", self.token, self.session, file=sys.stderr, flush=True)


def launch(run_dir, total, token, *, fails=False):
    config = {"rate": 0.1, "judge": {"token": token}, "webhook_url": HOOK}
    with raykeep.start(run_dir, config=config, mirror=run_dir.with_name("mirror")) as run:
        client = Client.remote(LITERAL)
        client.log_in.remote(os.environ.get("JUDGE_API_KEY"))
        held = run.hold("held", {"url": f"{HOOK}?{token}"})
        for step in run.steps(total, progress=False):
            session, _ = ray.get(client.ask.remote(token))
            run.log(note=f"asked with {session['key']} and {token}")
            if fails and step == total - 1:
                ray.get(client.complain.remote())
                kill_actor(run_dir, "Client")
                assert ray.get(client.ask.remote(token))[0]["key"] == session["key"]
                raise OSError(f"403 for {HOOK} with {token} and {session['key']}")
    return session, held.value


def test_they_are_in_no_file_and_may_be_rotated(cluster, run_dir, tmp_path, monkeypatch, capsys):
    keys, tokens = ["made-up-Key-0001", "another-and-longer-Key-0002"], ["Tok3n-one", "Tok3n-two"]
    monkeypatch.setenv("JUDGE_API_KEY", keys[0])
    with pytest.raises(OSError, match="403"):
        launch(run_dir, 3, tokens[0], fails=True)
    capsys.readouterr()
    for words in (["status"], ["status", "--json"], ["explain"], ["panel", "--html", "a.html"]):
        monkeypatch.chdir(tmp_path)
        assert main([*words, str(run_dir)]) == 0
    everything = *keys, *tokens, "MadeUpHook", LITERAL
    said = capsys.readouterr().out
    assert [each for each in everything if each in said] == []
    assert "403 for [hidden] with [hidden] and [hidden]" in said
    assert "no answer for [hidden]" in status(run_dir)["incidents"][0]["stderr"]
    assert holders(tmp_path, *everything) == []

    monkeypatch.delenv("JUDGE_API_KEY")
    monkeypatch.setattr(known, "_named", {})  # as in a new process
    with pytest.raises(RaykeepError, match="holds the secret in JUDGE_API_KEY"):
        launch(run_dir, 3, tokens[0])

    monkeypatch.setenv("JUDGE_API_KEY", keys[1])
    session, held = launch(run_dir, 3, tokens[1])
    assert session == {"key": keys[1], "literal": LITERAL, "calls": 3}
    assert held == {"url": f"{HOOK}?{tokens[1]}"}
    now = status(run_dir)
    assert (now["check"], now["changes"], now["steps_lost"]) == ("identical", [], 0)

    shutil.rmtree(run_dir)
    monkeypatch.setenv("JUDGE_API_KEY", keys[0])
    assert launch(run_dir, 4, tokens[0])[0] == {"key": keys[0], "literal": LITERAL, "calls": 4}
    assert len(metrics(run_dir)) == 4
    assert holders(tmp_path, *everything) == []


@pytest.mark.slow
def test_guard_stores_and_shows_none_of_its_commands(run_dir):
    script = "import sys; raise OSError('refused: ' + ' '.join(sys.argv[2::2]))"
    words = "--wandb_key", "0123456789abcdef", "--hf-token", "plainword", "--webhook", HOOK
    assert (
        cli("guard", "--dir", run_dir, "--", sys.executable, "-c", script, *words).returncode == 1
    )
    shown = cli("status", run_dir).stdout + cli("explain", run_dir).stdout
    assert ("refused: [hidden]" in shown, [w for w in words[1::2] if w in shown]) == (True, [])
    assert holders(run_dir, *words[1::2]) == [run_dir / "output.log"]  # which the job wrote


DIES = """
import os, sys, raykeep
key = "0123456789" + "abcdef"
with raykeep.start(sys.argv[1], config={"wandb_key": key}):
    print("denied:", key, file=sys.stderr, flush=True)
    os.kill(os.getpid(), 9)
"""


def test_guard_knows_those_of_its_scripts_config(cluster, run_dir, tmp_path):
    words = "-m", "raykeep", "guard", "--dir", tmp_path / "guard", "--", sys.executable, "-c", DIES
    (logs := tmp_path / "logs").mkdir()
    run_python(logs, *words, run_dir, env={"RAY_ADDRESS": cluster}, code=137)
    assert "denied: [hidden]" in status(run_dir)["incidents"][0]["stderr"]
    assert set(holders(tmp_path, "0123456789abcdef")) == {
        tmp_path / "guard/output.log",
        logs / "stderr",
    }
