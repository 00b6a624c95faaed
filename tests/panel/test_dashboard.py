"""The tab in Ray's real dashboard, during a run."""

import json
import os
import re
import secrets
import signal
import time
from contextlib import suppress

import psutil
import pytest
import ray
from playwright.sync_api import expect

from raykeep._ray import private
from raykeep.panel.gauges import GAUGES
from tests.support.browser import new_page
from tests.support.faults import wait_for
from tests.support.nodes import Nodes
from tests.support.panels import ask, served
from tests.support.runs import ROOT, Job, actor_status, incidents, status, survivors

NAME = "<img src=x onerror=alert(1)>"
LINE = "<b id=bold>a log line</b>"
JOB = f"""
import os, sys, time, ray, raykeep
class Role(raykeep.KeptActor):
    def work(self):
        print({LINE!r}, os.environ.get("SERVICE_TOKEN"), file=sys.stderr)
        time.sleep(0.05)
with raykeep.start(sys.argv[1]) as run:
    print(ray.nodes()[0]["MetricsExportPort"], flush=True)
    roles = [Role.options(name={NAME!r}).remote(), *Role.options(name="policy").group(2)]
    for step in run.steps(10**6):
        ray.get([role.work.remote() for role in roles])
        run.log(reward=step / (step + 9))
        time.sleep(0.3)
"""


def sign_in(page, url, token):
    page.goto(url)
    page.locator("input[type=password]").fill(token)
    with page.expect_navigation():
        page.get_by_role("button", name="Submit").click()


def open_the_tab(page):
    page.get_by_role("link", name="raykeep", exact=True).click()
    panel = page.frame_locator("iframe[title=raykeep]")
    expect(panel.locator("#tiles")).to_contain_text("running")
    return panel


def follow_every_link(page, run_dir):
    """Each opens Ray's page of that very actor, or its own log."""
    panel = page.frame_locator("iframe[title=raykeep]")
    actors = status(run_dir)["actors"]
    expect(panel.get_by_role("link")).to_have_count(2 * len(actors))
    for actor in actors:
        panel.get_by_label(f"Actor of {actor['name']}", exact=True).click()
        expect(page.locator("main")).to_contain_text(actor["worker_id"])
        page.go_back()
        panel.get_by_label(f"Logs of {actor['name']}", exact=True).click()
        assert actor["worker_id"] in page.url
        expect(page.locator("main")).to_contain_text(":job_id:")  # Ray's own first line in it
        page.go_back()


def without_rays_own(errors):
    """Its pages ask for what is not installed here, with or without the tab."""
    absent = "serve/applications/|grafana_health|prometheus_health|v0/platform_events"
    return [each for each in errors if not re.match(rf"Failed to load .*/api/({absent})$", each)]


def check_the_gauges(port, token):
    def scraped():
        text = ask(f"http://127.0.0.1:{port}", "/metrics", token=token)[1]
        found = set(re.findall(r"^ray_raykeep_(\w+)\{", text, re.MULTILINE))
        return found == GAUGES.keys() and text

    text = wait_for(lambda: time.sleep(0.5) or scraped(), "every gauge")
    assert re.search(r'^ray_raykeep_incidents\{.*cause="killed".*\} 1\.0$', text, re.MULTILINE)
    assert re.search(r'^ray_raykeep_actor_ready\{.*rank="1".*role="policy".*\} 1\.0$', text, re.M)


def check_that_a_dead_panel_harms_nothing(job, dashboard, token):
    def servers():
        with suppress(psutil.Error):
            return [p for p in job.process.children() if "raykeep.panel.server" in p.cmdline()]

    deaths = 0
    while deaths < 9 and ask(dashboard, "/raykeep/view", token=token)[0] == 200:
        (server := wait_for(servers, "the panel's process")[0]).kill()
        wait_for(lambda server=server: not server.is_running(), "its end")
        deaths += 1
    assert deaths in (3, 4)  # the first does not count if it has lived for a while
    assert "the panel keeps failing" in job.stderr
    code, index = ask(dashboard, "/")
    assert (code, "raykeep" in index, 'id="root"' in index) == (200, False, True)
    assert ask(dashboard, "/api/version", token=token)[0] == 200


@pytest.mark.alone  # it gives the page three seconds
@pytest.mark.skipif(not private.DASHBOARD_HOOK.find(), reason="this Ray has no hook")
def test_the_tab_shows_a_death_and_its_recovery_as_they_happen(browser, tmp_path, run_dir):
    token, secret = secrets.token_hex(), secrets.token_hex()
    env = {"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": token, "SERVICE_TOKEN": secret}
    with Job(tmp_path, "-c", JOB, run_dir, env=env) as job:
        job.until(lambda: status(run_dir)["step"] >= 2, "two steps")
        dashboard, own = re.findall(r"(?:dashboard|panel): (http://[\w.:]+)", job.stderr)
        for url, path in [(dashboard, ""), (own, ""), (own, "/hook")]:
            answers = [ask(url, f"{path}/raykeep/view", token=each) for each in (None, "wrong")]
            assert all(code in (401, 403) and str(run_dir) not in body for code, body in answers)

        page, errors = new_page(browser)
        sign_in(page, dashboard, token)
        errors.clear()  # of the requests before the token
        panel = open_the_tab(page)
        expect(panel.locator("#incidents")).to_contain_text("Nothing has died")
        expect(panel.locator("#checkpoints")).to_contain_text("policy")
        follow_every_link(page, run_dir)
        panel.locator("body").evaluate("body => body.dataset.loaded = 'once'")
        os.kill(actor_status(run_dir, NAME)["pid"], signal.SIGKILL)
        incident = panel.locator("#incidents details").first
        recovered = "document.querySelector('#incidents').textContent.includes('✓ recovered')"
        page.frames[1].wait_for_function(f"() => {recovered}", polling=50, timeout=3000)
        assert f"{NAME} died at step" in (text := incident.text_content())
        assert (f"{LINE} [hidden]" in text, "no step lost" in text) == (True, True)
        assert "Check✓ identical" in text
        assert panel.locator("img, #bold").count() == 0
        assert panel.locator("body").get_attribute("data-loaded") == "once"

        page.get_by_label("Dark mode").click()
        expect(panel.locator("html")).to_have_attribute("data-theme", "dark")
        panel.get_by_label(f"Logs of {NAME}").click()
        expect(page.locator("main")).to_contain_text(LINE)
        for tab, words in [("Actors", "policy/1"), ("Cluster", "ALIVE"), ("Overview", "Recent")]:
            page.get_by_role("link", name=tab, exact=True).first.click()
            expect(page.get_by_text(words).first).to_be_visible()
        expect(page.locator("iframe[title=raykeep]")).to_have_count(0)
        assert without_rays_own(errors) == []

        alone, _ = new_page(browser)
        alone.goto(f"{own}/raykeep/")
        expect(alone.locator("#notice")).to_contain_text("wants its token")
        for given, part, words in [
            ("x", "#notice", "Wrong token"),
            (token, "#incidents", "recovered"),
        ]:
            alone.get_by_label("Token").fill(given)
            alone.keyboard.press("Enter")
            expect(alone.locator(part)).to_contain_text(words)
        page.close(), alone.close()

        check_the_gauges(int(job.stdout.split()[0]), token)
        check_that_a_dead_panel_harms_nothing(job, dashboard, token)
        step = status(run_dir)["step"]
        job.until(lambda: status(run_dir)["step"] > step, "another step")
        everyone = job.everyone()
        job.process.terminate()
        job.finish(75)
    assert (survivors(everyone), incidents(run_dir, "actor")) == ([], [NAME])


# Each part lasts until its gate is opened.
LATER = """
import pathlib, sys, ray, raykeep
from raykeep.driver.cluster.connection import connected
from tests.support.actors import Tally
from tests.support.faults import Faults, wait_for

folder = pathlib.Path(sys.argv[1])
with connected() as cluster:
    print(cluster.dashboard, flush=True)
    wait_for((folder / "begin").exists, "the test")
    with raykeep.start(folder / "run"):
        ray.get(Tally.remote(Faults(folder / "faults")).add.remote(1))
        wait_for((folder / "end").exists, "the test")
    wait_for((folder / "leave").exists, "the test")
"""


@pytest.mark.long
def test_the_command_adds_the_tab_to_a_cluster_that_has_no_hook(browser, tmp_path, run_dir):
    token = secrets.token_hex()
    refusal = (
        401 if hasattr(ray._raylet, "AuthenticationTokenLoader") else 200
    )  # an old Ray has none
    env = {"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": token}
    with Job(tmp_path, "-c", LATER, tmp_path, env=env) as job:
        dashboard = job.until(lambda: re.search(r"(http://\S+)\n", job.stdout), "the dashboard")[1]
        with served(tmp_path, "--dashboard", dashboard) as url:
            for path in ("/raykeep/view", "/api/v0/actors"):
                assert ask(url, path)[0] == refusal
            assert ask(url, "/api/jobs/", "POST", token)[0] == 405
            page, errors = new_page(browser)
            home = url.removesuffix("raykeep/")
            sign_in(page, home, token) if refusal == 401 else page.goto(home)
            page.get_by_role("link", name="raykeep", exact=True).click()
            panel = page.frame_locator("iframe[title=raykeep]")
            expect(panel.locator("#notice")).to_contain_text("No run yet")
            assert ask(url, "/api/v0/actors")[0] == refusal  # the browser's cookie has not stuck
            errors.clear()
            (tmp_path / "begin").touch()
            expect(panel.locator("#actors")).to_contain_text("Tally")
            expect(panel.locator("#runs")).to_have_text(str(run_dir))
            (tmp_path / "end").touch()
            expect(panel.locator("#tiles")).to_contain_text("finished")
            assert without_rays_own(errors) == []


@pytest.mark.long
def test_every_link_works_on_a_joined_cluster_and_the_page_sees_the_end(browser, tmp_path, run_dir):
    placed = JOB.replace('name="policy"', 'name="policy", resources={"far": 1}')
    with Nodes(dashboard=True) as nodes:
        nodes.add(far=2)
        with Job(tmp_path, "-c", placed, run_dir, env=nodes.env) as job:
            job.until(lambda: status(run_dir)["step"] >= 2, "two steps")
            assert len({actor["node_id"] for actor in status(run_dir)["actors"]}) == 2
            page, _ = new_page(browser)
            home = re.search(r"panel: (http://[\w.:]+)", job.stderr)[1]
            if hasattr(ray._raylet, "AuthenticationTokenLoader"):
                sign_in(page, home, nodes.env["RAY_AUTH_TOKEN"])
            else:
                page.goto(home)
            panel = open_the_tab(page)
            follow_every_link(page, run_dir)
            job.process.suspend()
            expect(panel.locator("#tiles")).to_contain_text("▲ not responding")
            job.process.resume()
            expect(panel.locator("#tiles")).to_contain_text("✓ running")
            job.process.terminate()
            job.finish(75)
            expect(panel.locator("#tiles")).to_contain_text(re.compile("unknown|stopped"))


def test_the_grafana_dashboard_shows_every_gauge_and_no_other():
    panels = json.loads((ROOT / "conf/grafana.json").read_text())["panels"]
    queries = " ".join(target["expr"] for panel in panels for target in panel["targets"])
    assert set(re.findall(r"ray_raykeep_(\w+)", queries)) == GAUGES.keys()
