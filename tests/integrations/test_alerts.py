"""Alerts reach a local endpoint through Apprise: soon, not too often, and as plain text."""

import json
import os
import signal
import sys
import threading
import time
from dataclasses import asdict
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from raykeep import RaykeepError
from raykeep.events.callback import RunView
from raykeep.integrations import Alerts, alerts
from raykeep.store.folder import RunFolder
from raykeep.store.incidents import Incident
from tests.support.faults import wait_for
from tests.support.grpo import GRPO
from tests.support.runs import Job, actor_status, cli, status
from tests.support.steered import command
from tests.support.tiny_model import tiny_overrides

TOKEN = "a-secret-path"


@pytest.fixture
def endpoint():
    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            server.received.append(body | {"at": time.monotonic()})
            self.send_response(server.code)
            self.end_headers()

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.received, server.code = [], 200
        server.url = f"json://127.0.0.1:{server.server_port}/{TOKEN}"
        server.titles = lambda: [each["title"].partition(": ")[2] for each in server.received]
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield server
        server.shutdown()


def started(run_dir, *urls, **options):
    (callback := Alerts(urls, **options)).on_start(RunView(RunFolder(run_dir)))
    return callback


def death(evidence="SIGKILL"):
    return asdict(
        Incident("a", 1, 0, time.time(), 3, 1, "", "killed", "was killed", [evidence], "")
    )


def test_a_flood_is_held_back_and_summed_up(endpoint, run_dir):
    callback = started(run_dir, endpoint.url, limit=2, seconds=2.0)
    for kind in ("slow_call", "creep"):
        callback.on_warning({"kind": kind, "text": "a grows"})
    for _ in range(50):
        callback.on_incident(death())
    assert endpoint.titles() == ["memory will run out", "a died at step 3"]
    wait_for(lambda: len(endpoint.received) == 3, "the summary")
    assert endpoint.received[2]["message"].startswith("49 more alerts were held back")


def test_a_logs_text_stays_text(endpoint, run_dir):
    text = "\x1b[31m<!channel> <@U1> @everyone <img src=x> ![a](http://127.0.0.1/b) ```"
    started(run_dir, endpoint.url, f"{endpoint.url}?format=html").on_incident(death(text))
    plain, html = (each["message"] for each in endpoint.received)
    assert text[5:] in plain.replace("\N{ZERO WIDTH SPACE}", "")
    for live in ("\x1b", "<!channel", "<@U1", "@everyone", "<img", "](", "```"):
        assert (live in plain, live in html) == (False, False)
    assert "&lt;" in html


def test_a_wrong_url_and_a_failed_delivery_are_named_without_the_token(
    endpoint, run_dir, monkeypatch
):
    refused = cli("guard", "--dir", run_dir, "--alert", f"slak://{TOKEN}", "--", "true")
    assert (refused.returncode, "'slak'" in refused.stderr, TOKEN in refused.stderr) == (1, 1, 0)
    monkeypatch.setattr(alerts, "_PAUSES", (0.0,))
    endpoint.code = 500
    with pytest.raises(RaykeepError, match=r"could not be delivered through JSON$"):
        started(run_dir, endpoint.url).on_incident(death())
    assert len(endpoint.received) == 2


def seconds_until_told(endpoint, pid):
    count, killed_at = len(endpoint.received), time.monotonic()
    os.kill(pid, signal.SIGKILL)
    wait_for(lambda: len(endpoint.received) > count, "the alert")
    return endpoint.received[count]["at"] - killed_at


@pytest.mark.steering
@pytest.mark.alone
def test_under_guard_it_tells_of_a_death_and_even_of_the_supervisors(endpoint, run_dir, tmp_path):
    guard = "-m", "raykeep", "guard", "--dir", run_dir, "--restarts=1", "--alert", endpoint.url
    with Job(tmp_path, *guard, "--", sys.executable, "-c", "import time; time.sleep(600)") as job:
        first = job.until(lambda: status(run_dir).get("driver_pid"), "the command")
        assert seconds_until_told(endpoint, first) < 5
        job.until(lambda: status(run_dir)["driver_pid"] not in (None, first), "the restart")
        assert seconds_until_told(endpoint, status(run_dir)["supervisor"]["pid"]) < 5
        job.finish(1)
    assert endpoint.titles() == [f"process {first} (python -c import) died", "died"]
    assert "restart 1 of 1" in endpoint.received[0]["message"]
    assert not [p for p in run_dir.rglob("*") if p.is_file() and TOKEN.encode() in p.read_bytes()]


@pytest.mark.steering
@pytest.mark.alone
def test_a_bare_script_tells_of_its_own_death_and_of_a_divergence(
    cluster, endpoint, run_dir, tmp_path
):
    options = {"callbacks": {"Alerts": {"urls": endpoint.url}}, "poison": {"1": "nan"}}
    script = command(run_dir, 9, gates={"3": str(tmp_path / "never")}, **options)
    with Job(tmp_path, *script, env={"RAY_ADDRESS": cluster}) as job:
        job.until(lambda: status(run_dir)["step"] == 3 and endpoint.received, "the divergence")
        assert seconds_until_told(endpoint, job.process.pid) < 5
    assert endpoint.titles() == ["training is diverging", "died after step 3 of 9"]


@pytest.mark.steering
@pytest.mark.alone
def test_a_recipe_tells_of_an_actor_its_driver_and_its_end(
    cluster, endpoint, tiny_model, run_dir, tmp_path
):
    words = *GRPO, *tiny_overrides(tiny_model), f"run_dir={run_dir}", "steps=150"
    with Job(tmp_path, *words, env={"RAY_ADDRESS": cluster, "RAYKEEP_ALERTS": endpoint.url}) as job:
        job.until(lambda: status(run_dir)["step"] >= 2, "two steps")
        delays = [seconds_until_told(endpoint, actor_status(run_dir, "policy")["pid"])]
        delays += [seconds_until_told(endpoint, status(run_dir)["driver_pid"])]
        job.finish()
    print(f"seconds from each death to its alert: {delays}")
    assert max(delays) < 5
    titles = [title.partition(" at step")[0] for title in endpoint.titles()]
    assert titles == ["policy died", "driver died", "finished after step 150 of 150"]
