"""`raykeep panel RUN`, and its one file."""

import json
import re
import socket

import pytest
from playwright.sync_api import expect

from raykeep import RaykeepError, Snapshots
from raykeep.store import documents, nodes
from raykeep.store.fast_tier import FileUsage, Usage
from tests.support.browser import new_page
from tests.support.made_run import MadeRun
from tests.support.panels import ask, served
from tests.support.runs import cli
from tests.support.steered import train
from tests.support.tiers import GIB, LockedRun

MARKUP = "</script><img src=x onerror=document.title=1><!--{script}"
SECRET = "correct-horse"


@pytest.fixture
def run(run_dir):
    run = MadeRun(run_dir, actors=40, state="running", config={"hub.token": SECRET, "seed": 7})
    info = run_dir / "run.json"  # as a release that stored secrets in the clear left it
    info.write_text(json.dumps(json.loads(info.read_text()) | {"version": 2}))
    run.add_steps(1000, **{"sample": MARKUP, MARKUP: 1})
    for n in range(7):
        run.add_incident(100 * n + 1, stderr=f"{MARKUP} {SECRET}")
    run.add_incident(900, actor=MARKUP)
    run.add_memory_and_saves()
    return run


def files_of(run_dir):
    return {path: path.stat().st_mtime_ns for path in run_dir.rglob("*")}


def test_it_only_reads_and_only_for_the_holder_of_its_token(run, run_dir, tmp_path):
    before = files_of(run_dir)
    with served(tmp_path, run_dir) as url:
        token = url.partition("#token=")[2]
        assert url.startswith("http://127.0.0.1:")
        code, body = ask(url, f"/raykeep/view?run={tmp_path}&seen=x.y", token=token)
        assert (code, json.loads(body)["state"], SECRET in body) == (200, "dead", False)
        assert str(run_dir) not in ask(url, "/raykeep/")[1]
        for path in ("/raykeep/view", "/hook/raykeep/view"):
            assert [ask(url, path, token=each)[0] for each in (None, "wrong")] == [401, 401]
        for host in ("panel.example", "localhost.example:80", "127.0.0.1.example", ""):
            assert ask(url, "/raykeep/view", token=token, Host=host)[0] == 421
        assert ask(url, "/raykeep/view", token=token, Host="localhost:1")[0] == 200
        for path in ("/run.json", "/raykeep/../run.json", "/raykeep/%2e%2e/mark", f"/{run_dir}"):
            assert ask(url, path, token=token)[0] == 404
        assert ask(url, "/raykeep/view", "POST", token)[0] == 405
    assert files_of(run_dir) == before


def test_bad_input_is_named(run, run_dir, tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as taken, socket.socket() as silent:
        silent.bind(("127.0.0.1", 0))
        for arguments, words in [
            ([tmp_path], "is not a raykeep run folder"),
            (["--html", tmp_path / "a.html"], "needs a run folder"),
            ([run_dir, "--html", tmp_path / "no/a.html"], "cannot write"),
            ([run_dir, "--html", run_dir / "run.json"], "is not an .html file"),
            ([run_dir, "--port", taken.getsockname()[1]], "already in use"),
            (["--dashboard", f"127.0.0.1:{silent.getsockname()[1]}"], "no Ray dashboard at"),
        ]:
            result = cli("panel", *arguments)
            assert (result.returncode, words in result.stderr) == (1, True), result.stderr


@pytest.mark.parametrize("how", ["served", "file"])
def test_a_dead_run_shows_as_text_and_works_from_the_keyboard(browser, run, run_dir, tmp_path, how):
    page, errors = new_page(browser, width=1280)
    requests = []
    page.on("request", lambda request: requests.append(request.url))
    with served(tmp_path, run_dir) as url:
        if how == "file":
            assert cli("panel", run_dir, "--html", tmp_path / "report.html").returncode == 0
            url = (tmp_path / "report.html").as_uri()
        page.goto(url)
        expect(page.locator("#banners")).to_contain_text("The run was killed")
        expect(page.locator("#incidents summary").first).to_contain_text(f"{MARKUP} died at step")
        assert f"{MARKUP} [hidden]" in page.locator("#incidents").text_content()
        assert MARKUP in page.locator("#settings").text_content()
        assert (page.locator("img").count(), SECRET in page.content()) == (0, False)
        assert "token" not in page.url
        assert page.evaluate("document.documentElement.scrollWidth <= innerWidth")

        for key in ("Tab", "ArrowDown", "Tab", "ArrowDown"):
            page.keyboard.press(key)
        expect(page.locator("#curve")).to_have_accessible_name(re.compile("^loss by step"))
        expect(page.locator("#memory")).to_have_accessible_name(re.compile("^Memory of node-1"))
        page.locator("#incidents .more").press("Enter")
        expect(page.locator("#incidents > div > details")).to_have_count(8)
        page.get_by_title("Show in the chart").first.press("Enter")
        expect(page.locator("#memory")).to_have_accessible_name(re.compile("^Memory of role0/0"))
        assert errors == []
        page.close()
    assert all(each.startswith(url.partition("#")[0]) for each in requests)


@pytest.mark.steering
def test_snapshots_changes_and_a_divergence_show(browser, cluster, run_dir, tmp_path):
    options = {"snapshots": Snapshots(every=2, best="reward"), "mirror": tmp_path / "mirror"}
    train(run_dir, 4, **options)
    page, errors = new_page(browser, height=1500)
    with served(tmp_path, run_dir) as url:
        page.goto(url)
        expect(page.locator("#snapshots")).to_contain_text("mirror has step 4")
        expect(page.locator("#snapshots")).to_contain_text(re.compile(r"best, reward 0\.\d"))
        assert cli("rollback", run_dir, "--step", 2).returncode == 0

        def look(run, step):
            if step == 6:
                expect(page.locator("#banners")).to_contain_text("Since step 4, the weights of fit")

        with pytest.raises(RaykeepError, match="diverged"):
            train(run_dir, 7, rate=0.3, allow_change=True, poison={"4": "nan"}, each_step=look)
        expect(page.locator("#banners")).to_contain_text("`raykeep rollback")
        expect(page.locator("#banners")).not_to_contain_text("The same command goes on")
        marks = "; a rollback after step 2; a change after step 2$"
        expect(page.locator("#curve")).to_have_accessible_name(re.compile(marks))
        expect(page.locator("#snapshots")).to_contain_text("rate was 0.1 and is now 0.3")
        expect(page.locator("#snapshots")).to_contain_text("the last healthy")
        page.screenshot(path=tmp_path / "panel.png")
    assert errors == []


def test_each_nodes_fast_tier_shows_under_its_memory(browser, run, run_dir, tmp_path):
    files = {"role0/0": FileUsage(3 * GIB, None), "role0/1": FileUsage(GIB, "/scratch")}
    report = documents.read(nodes.NodeReport, path := run.folder.watch(1).report("0"))
    report.readings["fast_tier"] = Usage(files, MARKUP).as_reading()
    documents.write(path, report)
    page, errors = new_page(browser)
    with LockedRun(run_dir), served(tmp_path, run_dir) as url:
        page.goto(url)
        words = f"the fast tier holds 3.0 GiB in memory and 1.0 GiB in /scratch; {MARKUP}"
        expect(page.locator("#fast-tier")).to_contain_text(words)
        page.locator("[data-wish=host]").select_option("node-1")
        expect(page.locator("#fast-tier")).to_be_empty()
        assert errors == []
        page.close()
