"""How long the panel takes to open and to refresh as a run grows, beside `raykeep status`.

Run it with: python -m benchmarks.panel
"""

import json
import statistics
import tempfile
import time
from pathlib import Path

from raykeep.store.status import read_status
from tests.support.browser import chromium, new_page
from tests.support.made_run import STEP_SECONDS, MadeRun
from tests.support.panels import ask, served

SIZES = (1_000, 5), (10_000, 50), (100_000, 500)
ACTORS = 256
STDERR = "  File 'train.py', line 12, in step: the loss of this batch is 0.25\n" * 30
PAINTED = "new Promise((done) => requestAnimationFrame(() => requestAnimationFrame(done)))"


def timed(action):
    began = time.perf_counter()
    result = action()
    return time.perf_counter() - began, result


def opened(browser, url):
    page, errors = new_page(browser)

    def load():
        page.goto(url)
        page.locator("#timeline canvas").wait_for()
        page.evaluate(PAINTED)

    seconds, _ = timed(load)
    page.close()
    assert errors == [], errors
    return seconds


def measure(browser, folder, steps, incidents):
    run = MadeRun(folder / "run", actors=ACTORS)
    run.add_steps(steps)
    for n in range(incidents):
        run.add_incident(n * steps * STEP_SECONDS / incidents, stderr=STDERR)
    run.add_memory_and_saves()
    with served(folder, folder / "run") as url:
        first, token = opened(browser, url), url.partition("#token=")[2]
        seen = json.loads(ask(url, "/raykeep/view", token=token)[1])["seen"]
        refreshes = []
        for _ in range(40):
            run.add_steps(1)
            refreshes.append(timed(lambda: ask(url, f"/raykeep/view?seen={seen}", token=token)))
            time.sleep(0.1)
    peer = statistics.median(timed(lambda: read_status(run.folder))[0] for _ in range(5))
    refresh = statistics.median(seconds for seconds, _ in refreshes)
    size = len(refreshes[-1][1][1]) / 1024
    return f"{first:.2f} s | {refresh * 1000:.0f} ms | {size:.0f} KiB | {peer * 1000:.0f} ms"


def main():
    print("| Steps | Incidents | First view | A refresh | Its size | `status` |")
    with chromium() as browser:
        for steps, incidents in SIZES:
            with tempfile.TemporaryDirectory() as folder:
                row = measure(browser, Path(folder), steps, incidents)
            print(f"| {steps:,} | {incidents} | {row} |", flush=True)


if __name__ == "__main__":
    main()
