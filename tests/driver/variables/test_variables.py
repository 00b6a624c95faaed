"""What the script's own variables carry from step to step comes back, or is refused at once."""

import os
import random
import shutil
import time
import weakref
from contextlib import suppress

import numpy
import pytest
import torch

from raykeep import RaykeepError, Snapshots
from raykeep.cli.main import main
from raykeep.driver.steps.divergence import DivergenceGuard
from raykeep.driver.variables.packing import Packing
from raykeep.driver.variables.stamps import Allowance
from raykeep.redaction import known
from raykeep.redaction.recognising import Grade, Secret
from raykeep.state.gc_pause import GcPaused
from raykeep.store import snapshots
from raykeep.store.folder import RunFolder
from raykeep.store.mark import finished_steps, read_mark
from tests.support.local_run import local_run
from tests.support.loops import KEPT, REFUSED, STEPS, Stats
from tests.support.runs import metrics


class Cut(BaseException):
    pass


def launch(path, script, cut_in=None, **options):
    """Returns what each finished step saw, and then the script's result."""
    seen = []

    def see(*values):
        if run.step == cut_in:
            raise Cut
        seen.append((run.step, repr(values)))

    random.seed(0)
    torch.manual_seed(0)
    with suppress(Cut), local_run(path, **options) as run:
        return [script(run, see), *seen]
    return seen


@pytest.mark.parametrize("name", KEPT)
def test_a_resumed_loop_goes_on_as_an_undisturbed_one(tmp_path, name):
    result, *calm = launch(tmp_path / "calm", KEPT[name])
    cut = [each for step in (1, 2, 5, 5, 8) for each in launch(tmp_path / "cut", KEPT[name], step)]
    resumed, *rest = launch(tmp_path / "cut", KEPT[name])
    assert (cut + rest, resumed) == (calm, result)
    assert calm[-1][0] == STEPS - 1
    assert launch(tmp_path / "cut", KEPT[name]) == [result]


@pytest.mark.parametrize("name", REFUSED)
def test_what_cannot_be_kept_is_named_before_a_step_is_finished(run_dir, name):
    script, pattern = REFUSED[name]
    with pytest.raises(RaykeepError, match=pattern):
        launch(run_dir, script)
    assert finished_steps(RunFolder(run_dir)) == 0


def rows(path):
    return [each.get("x") for each in metrics(path)]


def test_a_list_that_steps_only_add_to_has_this_launchs_entries(run_dir):
    def script(total):
        losses, others = [], []
        with local_run(run_dir) as run:
            for step in run.steps(total):
                losses.append(step)
                others += [losses[-1]]
        return losses + others

    assert [script(2), script(3)] == [[0, 1, 0, 1], [2, 2]]


def test_temporaries_and_what_no_step_changes_are_not_stored_or_held(run_dir):
    data, table = [{"text": f"row {n}"} for n in range(5000)], numpy.ones(1 << 18)
    freed = []
    with local_run(run_dir) as run:
        for step in run.steps(3):
            if step == len(data):
                break
            with torch.no_grad():
                batch = table + len(data[step])
            weakref.finalize(batch, freed.append, step)
            run.log(freed=len(freed))
            run.log(x=sum(batch[n] for n in range(2)))
    assert [each["freed"] for each in metrics(run_dir)] == [0, 1, 2]
    assert (run_dir / "mark").stat().st_size < 20_000
    assert not list(run_dir.glob("versions/*"))


@pytest.mark.parametrize("entry", [float, torch.tensor, lambda n: {"loss": n}])
def test_a_growing_list_is_pickled_once_and_lies_outside_the_mark(run_dir, monkeypatch, entry):
    def script(total):
        losses = []
        with local_run(run_dir) as run:
            for step in run.steps(total):
                losses += [entry(step * 500 + n) for n in range(500)]
                run.log(x=len(losses))
        return losses

    paged, page = [], Packing._page
    monkeypatch.setattr(Packing, "_page", lambda *given: paged.extend(given[2]) or page(*given))
    script(20)
    assert 9900 < len(paged) <= 10_000
    assert (run_dir / "mark").stat().st_size < 60_000
    assert script(21) == [entry(n) for n in range(10_500)]
    marks = [read_mark(folder := RunFolder(run_dir)), *snapshots.newest_first(folder)]
    assert {*os.listdir(folder.versions)} == {name for each in marks for name in each.versions}


def test_going_back_takes_the_variables_back(run_dir):
    def script(total):
        seen = []
        with local_run(run_dir, snapshots=Snapshots(every=2, keep=9)) as run:
            for step in run.steps(total):
                seen += [step] * 3000
                run.log(x=len(seen) // 3000)

    script(5)
    assert main(["rollback", str(run_dir), "--step", "2"]) == 0
    script(6)
    assert rows(run_dir) == [1, 2, 3, 4, 5, 6]


def test_a_secret_in_a_variable_is_stored_by_its_name(run_dir, monkeypatch):
    def script(total, key):
        monkeypatch.setattr(known, "current", lambda: (Secret("API_KEY", key, Grade.CERTAIN),))
        header, sent = None, []
        with local_run(run_dir) as run:
            for _ in run.steps(total):
                header = header or f"key {key}"
                sent += [f"{n} {key}" for n in range(len(sent), len(sent) + 2000)]
        return header, sent[0]

    script(1, first := "a9Kq3Zt7Lm2Xw8Vb")
    assert not [e for e in run_dir.rglob("*") if e.is_file() and first.encode() in e.read_bytes()]
    assert script(2, "p5Rn1Yc6Hd4Js0Ge77") == ("key p5Rn1Yc6Hd4Js0Ge77", "0 p5Rn1Yc6Hd4Js0Ge77")


def edited(path, total, before, body, config=None):
    with local_run(path, config) as run:
        text = f"{before}\nfor step in run.steps({total}):\n    {body}"
        exec(text, {"__name__": "__main__", "run": run, "time": time, "Stats": Stats})


@pytest.mark.parametrize(
    ("before", "body"),
    [
        ("count = 0", "count += 1; run.log(x=count)"),
        ("total = run.hold('total', 0)", "total.value += 1; run.log(x=total.value)"),
    ],
    ids=["renamed", "now held"],
)
def test_a_resume_that_would_drop_a_variable_is_refused(run_dir, before, body):
    edited(run_dir, 2, "total = 0", "total += 1; run.log(x=total)")
    with pytest.raises(RaykeepError, match=r"does not have total.*run\.transient\('total'\)"):
        edited(run_dir, 3, before, body)
    edited(run_dir, 3, f"{before}; run.transient('total')", body)
    assert rows(run_dir) == [1, 2, 1]


def test_an_added_variable_begins_with_the_scripts_value(run_dir):
    edited(run_dir, 2, "total = 0", "total += 1; run.log(x=total)")
    for total in (3, 4):
        edited(run_dir, total, "total, new = 0, 0", "total += 1; new += 10; run.log(x=total + new)")
    assert rows(run_dir) == [1, 2, 13, 24]


def test_what_no_step_changed_takes_a_new_setting(run_dir):
    body = "s.best -= 1; d['n'] += 1; run.log(x=[rate, s.rate, d['rate'], s.best, d['n']])\n"
    body += "    now = time.time(); run.log(seconds=now - last); last = now"
    for total, rate in [(1, 0.1), (2, 0.3)]:
        before = (
            f"s = Stats(); rate = s.rate = {rate}; d = dict(rate=rate, n=0); last = time.time()"
        )
        edited(run_dir, total, before, body, {"rate": rate})
    assert rows(run_dir) == [[0.1, 0.1, 0.1, 8, 1], [0.3, 0.3, 0.3, 7, 2]]


def test_a_new_setting_that_a_variable_would_drop_is_refused(run_dir):
    body = "new = rate / 2; rate = new; run.log(x=rate)"
    edited(run_dir, 1, "rate = 8", body, {"rate": 8})
    with pytest.raises(RaykeepError, match="with the new settings rate begins at another value"):
        edited(run_dir, 2, "rate = 2", body, {"rate": 2})
    edited(run_dir, 2, "rate = 8", body, {"rate": 8})
    assert rows(run_dir) == [4, 2]


@pytest.mark.parametrize("making", ["iter({})", "(n for n in {})"])
def test_an_iterator_that_gives_other_items_on_a_resume_is_refused(run_dir, making):
    edited(run_dir, 2, f"data = {making.format([1, 2, 3])}", "run.log(x=next(data))")
    with pytest.raises(RaykeepError, match=r"cannot bring data back: .* that it gave at first"):
        edited(run_dir, 3, f"data = {making.format([3, 1, 2])}", "run.log(x=next(data))")


def test_transient_takes_paths_and_patterns(run_dir):
    before = "s = Stats(); s.n = 0; t_a = 0; run.transient('s.best', 't_*')"
    for total in (2, 3):
        edited(
            run_dir, total, before, "s.best -= 1; s.n += 1; t_a += 1; run.log(x=[s.best, s.n, t_a])"
        )
    assert rows(run_dir)[-1] == [8, 3, 1]
    with local_run(run_dir) as run:
        with pytest.raises(RaykeepError, match="takes the names of variables, not 3"):
            run.transient(3)
        run.steps(3)
        with pytest.raises(RaykeepError, match=r"before run\.steps"):
            run.transient("late")


def test_leaving_an_enumerated_loop_ends_its_step(run_dir):
    with local_run(run_dir) as run:
        for n, _ in enumerate(run.steps(3)):
            if n:
                break
        run.log(after=1)
    assert RunFolder(run_dir).read_info().summary == {"after": 1}


def test_the_scripts_objects_are_freed_with_no_collection(run_dir):
    def script():
        with local_run(run_dir) as run:
            stats, items = Stats(), (n for n in range(9))
            for n, _ in enumerate(run.steps(2)):
                stats.best += n + next(items)
        return weakref.ref(stats), weakref.ref(items)

    with GcPaused():
        assert [each() for each in script()] == [None, None]


def test_a_skipped_step_can_drop_a_batch_of_a_zipped_iterator(run_dir, monkeypatch):
    def script(total):
        with local_run(run_dir) as run:
            batches = (n * n for n in range(9))
            steps = run.steps(total, skip=lambda _: next(batches))
            for _, batch in zip(steps, batches, strict=False):
                run.log(x=batch)

    monkeypatch.setattr(DivergenceGuard, "skipped_steps", lambda _: {1, 3})
    script(3)
    script(5)
    assert rows(run_dir) == [0, None, 4, None, 16]


def test_a_large_array_that_a_later_step_changes_is_kept(run_dir):
    def script(total, cut_in=None):
        table = numpy.zeros(1 << 19)
        with local_run(run_dir) as run:
            for step in run.steps(total):
                if step == cut_in:
                    break
                table[123_456] += step == 4
        return table.sum()

    assert [script(9, cut_in=5), script(9)] == [1, 1]


def test_a_long_list_whose_entries_change_from_the_start_needs_no_allowance(run_dir, monkeypatch):
    monkeypatch.setattr(Allowance, "is_left", lambda _: False)
    body = "all = all or [[0] for _ in range(999)]; all[5][0] += 1; run.log(x=all[5][0])"
    for total in (4, 8, 9):
        edited(run_dir, total, "all = None", body)
    assert rows(run_dir) == list(range(1, 10))


def test_a_damaged_file_of_pages_is_named(run_dir):
    body = "seen += [step] * 30_000; run.log(x=len(seen))"
    edited(run_dir, 1, "seen = []", body)
    shutil.rmtree(min(run_dir.glob("versions/*")))
    with pytest.raises(RaykeepError, match=r"cannot bring seen back: .*versions/@driver"):
        edited(run_dir, 2, "seen = []", body)


def test_what_run_keep_holds_in_place_goes_through_a_change_of_settings(run_dir):
    before = (
        "import random; d = run.keep('d', dict(rate={}, n=0)); h = run.hold('h', []).value\n"
        "r = run.keep('r', random.Random(0))"
    )
    body = "d['n'] += 1; h.append(r.random()); run.log(x=[d['rate'], d['n'], h])"
    for total, rate in [(1, 0.1), (2, 0.3)]:
        edited(run_dir, total, before.format(rate), body, {"rate": rate})
    draws = random.Random(0)
    assert rows(run_dir)[-1] == [0.3, 2, [draws.random(), draws.random()]]
