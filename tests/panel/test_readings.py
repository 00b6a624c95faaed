"""What the page says is true: of odd numbers, of a run that stands still, and of `guard`."""

import re
import shutil
import sys
import time

from playwright.sync_api import expect

from raykeep.store.warnings import write_warning
from raykeep.util import lock
from tests.support.browser import new_page
from tests.support.made_run import STEP_SECONDS, MadeRun
from tests.support.panels import served, server
from tests.support.runs import Job, cli

# Notes each label that is drawn to the left of the curve, and where it begins.
LABELS = """
window.labels = [];
const { fillText, clearRect } = CanvasRenderingContext2D.prototype;
const isCurve = (context) => context.canvas.closest("#curve");
CanvasRenderingContext2D.prototype.clearRect = function (...area) {
  if (isCurve(this)) labels = [];
  clearRect.apply(this, area);
};
CanvasRenderingContext2D.prototype.fillText = function (text, x, y) {
  const start = x - this.measureText(text).width;
  if (isCurve(this) && this.textAlign === "right") labels.push([text, start]);
  fillText.call(this, text, x, y);
};
"""
LONG = "val-core/" + "some_data_set_with_a_long_name/" * 10 + "mean@1"
RANGES = {
    "tokens": (1.2e7, 9.8e7),
    "ratio": (0.999998, 1.000003),
    "rate": (1e-7, 2e-6),
    "seen": (1.5e12, 1.5e12 + 4000),
    "signed": (-2.5e6, 3e6),
    "flat": (1, 1),
}


def tile(page, title):
    return page.locator(".tile", has=page.locator("dt", has_text=re.compile(f"^{title}$")))


def choose(page, metric):
    page.get_by_label("Metric").select_option(metric)
    expect(page.locator("#curve")).to_have_accessible_name(re.compile(f"^{re.escape(metric)} by"))


def test_odd_numbers_and_names_are_shown_as_they_are(browser, run_dir, tmp_path):
    run = MadeRun(run_dir, state="running", config={"data.prompt_key": "prompt"})
    for end in (0, 1):
        run.add_steps(25, **{name: pair[end] for name, pair in RANGES.items()}, **{LONG: end})
    run.add_steps(3, loss=None, never=None)
    run.add_incident(5, outcome="recovering", summary="the prompt was too long")
    write_warning(run.folder, 1, "role0/1", "slow_rank", "role0/1 is slow", step=4)
    write_warning(run.folder, 1, "driver", "deadlock", "it waits", step=None, stacks="in get")
    page, errors = new_page(browser, width=1100)
    page.add_init_script(LABELS)
    with served(tmp_path, run_dir) as url:
        page.goto(url)
        for name, (low, high) in RANGES.items():
            choose(page, name)
            texts, starts = zip(*page.evaluate("labels"), strict=True)
            numbers, margin = [float(each.replace(",", "")) for each in texts], (high - low) or 1
            assert min(starts) >= 0, (name, texts)
            assert len(set(numbers)) == len(numbers) >= 2, texts
            assert all(low - margin / 5 <= each <= high + margin / 5 for each in numbers), texts

        choose(page, "loss")
        expect(page.locator("#curve-key")).to_contain_text(
            re.compile("NaN.* 3 steps, first in step 51")
        )
        choose(page, "never")
        expect(page.locator("#curve-key")).to_contain_text("in 3 steps")
        choose(page, LONG)
        expect(page.locator("#curve-key")).to_be_empty()
        page.get_by_text("Last logged values").click()
        assert page.evaluate("document.documentElement.scrollWidth <= innerWidth")
        head, card = (
            page.locator(each).first.bounding_box() for each in ("#curve-head", ".pair .card")
        )
        picker = page.get_by_label("Metric").bounding_box()
        assert head["height"] < 60
        assert picker["x"] + picker["width"] < card["x"] + card["width"] < 500

        expect(tile(page, "Step").locator(".figure")).to_have_text("53")
        expect(page.locator("#settings")).to_contain_text(re.compile("step53reward.*lossNaN"))
        expect(page.locator("#incidents")).to_contain_text(
            re.compile("✕ not recovered.*the prompt was")
        )
        expect(page.locator("body")).not_to_contain_text(re.compile(r"recovering|\[hidden\]"))

        warnings = re.compile("warning it waitsStacksin get.*warning at step 4 role0/1 is slow")
        expect(page.locator("#incidents")).to_contain_text(warnings)

        shutil.rmtree(run_dir)
        MadeRun(run_dir).add_steps(200, reward=7)
        expect(page.locator("#curve")).to_have_accessible_name("reward by step, from 7 to 7")
        expect(page.locator("#incidents")).to_contain_text("Nothing has died")
        assert errors == []


def test_a_run_is_green_only_while_it_is_seen_to_work(browser, run_dir, tmp_path):
    run = MadeRun(run_dir, state="running")
    held = lock.acquire(run.folder.lock, timeout=1)
    run.start = time.time() - 10 * STEP_SECONDS - 600
    run.add_steps(10)
    page, _ = new_page(browser)
    page.clock.install()
    state = tile(page, "State")
    with server(tmp_path, run_dir) as (url, process):
        page.goto(url.partition("#")[0])
        expect(page.locator("#notice")).to_contain_text("Not signed in")
        page.get_by_label("Token").fill("mistaken")
        page.keyboard.press("Enter")
        expect(page.locator("#notice")).to_contain_text("Wrong token")

        page.goto(url)
        expect(state).to_contain_text("▲ no progress")
        expect(tile(page, "Step")).to_contain_text(re.compile(r"last step 1\d\smin ago"))
        expect(tile(page, "Time left").locator(".figure")).to_have_text("\N{EN DASH}")
        run.start = time.time() + 3600  # so that no slowness of this test makes it overdue
        run.add_steps(1)
        expect(state).to_contain_text("✓ running")

        process.suspend()
        with page.expect_request(re.compile("/view")):
            page.evaluate("document.dispatchEvent(new Event('visibilitychange'))")
        page.clock.fast_forward(12_000)
        expect(state).to_contain_text("▲ unknown")
        process.resume()
        expect(state).to_contain_text("✓ running")

        run.add_memory_and_saves()  # with reports of long ago
        expect(state).to_contain_text("▲ not responding")
        process.kill()
        expect(state).to_contain_text("▲ unknown")
        expect(page).to_have_title("raykeep: unknown, step 11")
        expect(page.locator("#tiles .good, #actors .good")).to_have_count(0)
    held.release()


TRAINER = """
import os, subprocess, sys, time
code = "import time; a = b'x' * ({} << 20); time.sleep(300)"
ranks = [
    subprocess.Popen([sys.executable, "-c", code.format(size)], env={"RANK": str(rank)})
    for rank, size in enumerate([60, 120])
]
step = 0
while not os.path.exists(sys.argv[1]):
    print(f"step {(step := step + 1)}/90000 loss 0.5")
    time.sleep(0.1)
for each in ranks:
    each.kill()
"""


def test_a_guarded_job_shows_its_state_command_progress_and_memory(browser, run_dir, tmp_path):
    (script := tmp_path / "train.py").write_text(TRAINER)
    command = sys.executable, script, tmp_path / "end", "--api-key", "s3cr3t"
    page, errors = new_page(browser, height=1000)
    with Job(tmp_path, "-m", "raykeep", "guard", "--dir", run_dir, "--", *command) as job:
        job.until(lambda: "step 1/" in job.stdout, "a step")
        with served(tmp_path, run_dir) as url:
            page.goto(url)
            expect(tile(page, "State")).to_contain_text("✓ running")
            expect(tile(page, "Step")).to_contain_text(
                re.compile(r"\d+of 90,000; last step .* ago")
            )
            expect(tile(page, "Time left")).to_contain_text(re.compile(r"\sh.*s a step"))
            expect(page.locator("#actors")).to_contain_text(
                f"train.py {tmp_path}/end --api-key '[hidden]'"
            )
            expect(page.locator("#memory-key")).to_contain_text(re.compile("rank 0.*rank 1"))
            for rank, size in enumerate([r"6\d", r"12\d"]):
                page.get_by_role("row", name=f"rank {rank}").get_by_role("button").click()
                name = re.compile(rf"^Memory of rank {rank} over time: last {size}\sMiB")
                expect(page.locator("#memory")).to_have_accessible_name(name)
            assert re.search(r"running, pid \d+, step \d+: ", cli("status", run_dir).stdout)
            (tmp_path / "end").touch()
            last = len(job.finish().stdout.splitlines())
            expect(tile(page, "State")).to_contain_text("✓ finished")
            expect(tile(page, "Step").locator(".figure")).to_have_text(f"{last:,}")
            expect(page.locator("#memory")).to_have_accessible_name(re.compile("^Memory of rank 1"))
            assert ("s3cr3t" in page.content(), errors) == (False, [])
