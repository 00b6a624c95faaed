"""Files that the state maps: an actor's own come back, and nothing else is written over."""

import mmap
import time
from concurrent.futures import ThreadPoolExecutor
from itertools import product

import numpy
import pytest
import torch

import raykeep
from raykeep.actor.process import file_watch
from raykeep.actor.process.control import SaveNow
from raykeep.actor.recovery.replayer import ReplayFailed
from raykeep.actor.saving.checkpointer import Checkpointer
from raykeep.driver.steps.mapped_state import with_live_mappings
from raykeep.errors import Diverged, Refused
from raykeep.history.request import Request, write_request
from tests.support.in_process import Killed
from tests.support.local_job import LocalJob

SIZE = 40


def by_mmap(path):
    with open(path, "r+b") as file:
        return numpy.frombuffer(mmap.mmap(file.fileno(), 0), numpy.int64)


def by_from_file(path):
    return torch.from_file(str(path), True, path.stat().st_size // 8, dtype=torch.int64)


WAYS = {
    "memmap": lambda path: numpy.memmap(path, numpy.int64),
    "view": lambda path: numpy.memmap(path, numpy.int64)[:],
    "asarray": lambda path: numpy.asarray(numpy.memmap(path, numpy.int64)),
    "from_numpy": lambda path: torch.from_numpy(numpy.memmap(path, numpy.int64)),
    "from_file": by_from_file,
    "mmap": by_mmap,
}
OTHER_WAYS = {
    "w+": lambda path: numpy.memmap(path, numpy.int64, "w+", shape=SIZE),
    "r": lambda path: numpy.memmap(path, numpy.int64, "r"),
    "r from_numpy": lambda path: torch.from_numpy(numpy.memmap(path, numpy.int64, "r")),
    "c": lambda path: numpy.memmap(path, numpy.int64, "c"),
    "npy": lambda path: numpy.load(path, mmap_mode="r+"),
}
dying = []  # what to do in the middle of the next call, before it dies there


class Mapper(raykeep.KeptActor):
    def __init__(self, path, way):
        self.path, self.calls = path, 0
        if way is not None:
            self.open(way)

    def open(self, way):
        self.data = (WAYS | OTHER_WAYS)[way](self.path)

    def read(self, meanwhile=None):
        self.calls += 1
        if meanwhile is not None and ONCE:
            with ThreadPoolExecutor() as someone_else:
                someone_else.submit(ONCE.pop(), self.path).result()
        return self._perhaps_die(self.data.tolist())

    def add(self, at):
        self.data[at] += 1
        return self._perhaps_die(None)

    def _perhaps_die(self, result):
        if dying:
            dying.pop()()
            raise Killed
        return result


ONCE = []  # what someone else does during the next call that reads


@pytest.fixture
def data(tmp_path):
    numpy.zeros(SIZE, numpy.int64).tofile(path := tmp_path / "data")
    return path


def contents(path):
    return numpy.fromfile(path, numpy.int64).tolist()


def rewrite(path, size=SIZE):
    numpy.full(size, 7).tofile(path)


def replace(path):
    rewrite(new := path.with_name("new"))
    new.replace(path)


def poke(path):
    numpy.memmap(path, numpy.int64)[:] = 7


CHANGES = {
    "rewritten": rewrite,
    "replaced": replace,
    "through a map": poke,
    "longer": lambda path: rewrite(path, 2 * SIZE),
    "shorter": lambda path: rewrite(path, SIZE // 2),
}


def cases(*standard, long):
    return [
        *standard,
        *(pytest.param(*each, marks=pytest.mark.long) for each in long if each not in standard),
    ]


def launch(data, way):
    job = LocalJob(data.parent / "run", Mapper, data, way)
    try:
        job.begin()
    except BaseException:
        job.close()
        raise
    return job


def run(data, way, *calls):
    """Makes each call in a step of its own."""
    with launch(data, way) as job:
        for step, call in enumerate(calls):
            job.call(*call)
            job.commit(step)


def die_in(job, *call, meanwhile=lambda: None):
    dying.append(meanwhile)
    with pytest.raises(Killed):
        job.call(*call)
    job.process._server._user_object.files._heartbeat.stop()


def consent(data):
    return data.parent / "run/actors/actor/overwrite-mapped-files"


@pytest.mark.parametrize(
    ("way", "change"),
    cases(
        *[("memmap", "rewritten"), ("view", "shorter"), ("from_file", "replaced")],
        ("r from_numpy", "longer"),
        long=product([*WAYS, "r", "r from_numpy"], CHANGES),
    ),
)
@pytest.mark.filterwarnings("ignore:The given NumPy array is not writable")
def test_a_reader_resumes_with_the_file_as_the_user_has_left_it(data, way, change):
    run(data, way, ["read"], ["read"])
    CHANGES[change](data)
    theirs = contents(data)
    with launch(data, way) as job:
        assert (job.call("read"), contents(data), job.resumed.steps_lost) == (theirs, theirs, 0)


@pytest.mark.parametrize(("way", "change"), [("memmap", "rewritten"), ("from_file", "replaced")])
def test_a_change_during_a_readers_call_is_not_taken_for_its_own(data, way, change):
    with launch(data, way) as job:
        ONCE.append(CHANGES[change])
        job.call("read", True)
        job.kill()
        assert job.call("read") == contents(data) == [7] * SIZE
        assert "which data maps, has changed" in job.recoveries[0][1]


def test_a_reader_of_an_npy_file_gets_its_new_header(tmp_path):
    numpy.save(path := tmp_path / "data.npy", numpy.zeros((2, 3), numpy.int64))
    run(path, "npy", ["read"])
    numpy.save(path, numpy.ones((3, 4), numpy.int16))
    with launch(path, "npy") as job:
        assert job.call("read") == numpy.load(path).tolist() == [[1] * 4] * 3


def test_a_reader_that_died_in_a_call_goes_on_after_a_later_change(data, monkeypatch):
    monkeypatch.setattr(file_watch, "_LONGEST_SILENCE", 0.01)
    with launch(data, "memmap") as job:
        job.commit(0)
        die_in(job, "read")
    time.sleep(0.05)
    rewrite(data)
    with launch(data, "memmap") as job:
        assert job.call("read") == contents(data) == [7] * SIZE


def test_a_change_at_the_moment_of_a_readers_death_is_refused(data):
    with launch(data, "memmap") as job:
        job.call("read")
        die_in(job, "read", meanwhile=lambda: poke(data))
        with pytest.raises(Diverged, match=f"{data}, which data maps"):
            job.kill()
    assert contents(data) == [7] * SIZE


def test_a_copy_on_write_map_is_state_that_never_reaches_its_file(data):
    run(data, "c", ["add", 0])
    with launch(data, "c") as job:
        assert (job.call("read")[:2], contents(data)) == ([1, 0], [0] * SIZE)


@pytest.mark.parametrize(
    ("way", "opened_by"),
    cases(
        ("w+", "__init__"),
        ("memmap", "a call"),
        ("from_file", "__init__"),
        long=product([*WAYS, "w+"], ["__init__", "a call"]),
    ),
)
def test_a_writer_recovers_exactly_wherever_it_dies(data, way, opened_by):
    built = way if opened_by == "__init__" else None
    with launch(data, built) as job:
        if built is None:
            job.call("open", way)
        job.call("add", 0)
        job.call("add", 0)
        assert job.kill() == "identical"
        job.call("add", 1)
        job.commit(0)
        die_in(job, "add", 1)
        assert job.kill() == "identical"
        job.call("add", 2)  # in a step that is never finished
        assert contents(data)[:3] == [2, 1, 1]
    with launch(data, built) as job:
        job.call("add", 3)
        assert job.call("read")[:4] == contents(data)[:4] == [2, 1, 0, 1]


def test_a_rollback_takes_a_writers_file_back(data):
    run(data, "memmap", ["add", 0], ["add", 0])
    with LocalJob(data.parent / "run", Mapper, data, "memmap") as job:
        write_request(job.folder, Request(0, 2, 0.0, "user", 1), job.claim.lease)
    with launch(data, "memmap") as job:
        assert (job.claim.mark.step, contents(data)) == (0, [0] * SIZE)


@pytest.mark.parametrize(
    ("way", "change"),
    cases(("memmap", "rewritten"), long=product(["memmap", "from_file"], CHANGES)),
)
def test_a_writers_file_that_the_user_has_changed_is_refused(data, way, change):
    run(data, way, ["add", 0], ["add", 1])
    CHANGES[change](data)
    theirs = contents(data)
    with pytest.raises(Refused, match=f"{data}, which data maps"):
        launch(data, way)
    assert contents(data) == theirs


def test_a_refused_file_is_read_as_it_is_once_it_is_mapped_read_only(data, monkeypatch):
    run(data, "memmap", ["add", 0])
    with launch(data, "memmap") as job:
        job.call("@SaveNow", SaveNow(None))
    rewrite(data)
    monkeypatch.setitem(WAYS, "memmap", OTHER_WAYS["r"])
    with launch(data, "memmap") as job:
        assert job.call("read") == contents(data) == [7] * SIZE


def test_the_user_can_have_it_overwritten_once(data):
    run(data, "memmap", ["add", 0], ["add", 1])
    rewrite(data)
    consent(data).touch()
    launch(data, "memmap").close()
    assert (contents(data)[:3], consent(data).exists()) == ([1, 1, 0], False)


@pytest.mark.parametrize(("way",), cases(("memmap",), long=zip(WAYS)))  # noqa: PT006
def test_a_recovery_leaves_the_writes_of_another(data, way):
    theirs = numpy.memmap(data, numpy.int64)
    with launch(data, way) as job:
        for _ in range(3):
            job.call("add", 0)
            theirs[1] += 1
        job.kill()
        job.call("add", 0)
        assert job.call("read")[:2] == contents(data)[:2] == [4, 3]


def test_a_death_in_a_write_to_a_shared_file_is_refused(data):
    theirs = numpy.memmap(data, numpy.int64)
    with launch(data, "memmap") as job:
        job.call("add", 0)
        theirs[1] = 5
        die_in(job, "add", 0)
        with pytest.raises(Diverged, match="may hold writes of its later calls"):
            job.kill()
    assert contents(data)[:2] == [2, 5]


def test_a_constructor_may_not_empty_a_file_again_that_has_another_writer(data):
    with launch(data, "w+") as job:
        job.call("add", 0)
        poke(data)
        with pytest.raises(ReplayFailed, match=f"opens {data} for writing again"):
            job.kill()
    assert contents(data) == [7] * SIZE


def test_a_file_that_a_call_mapped_is_refused_and_not_lengthened_if_it_has_shrunk(data):
    with launch(data, None) as job:
        job.call("open", "memmap")
        job.call("@SaveNow", SaveNow(None))
        job.commit(0)
    rewrite(data, 3)
    with pytest.raises(Refused, match=f"{data}, which data maps"):
        launch(data, None)
    assert contents(data) == [7] * 3


@pytest.mark.parametrize("way", ["memmap", "from_file"])
def test_with_no_record_as_in_a_fork_a_file_must_hold_what_the_replay_gives(data, way):
    record = data.parent / "run/actors/actor/mapped-files.json"
    run(data, way, ["add", 0], ["add", 0])
    record.unlink()
    with launch(data, way) as job:
        job.call("add", 1)
    record.unlink()
    with pytest.raises(Refused, match="has changed since it was saved"):
        launch(data, way)
    assert contents(data)[:2] == [2, 1]


def test_a_replay_is_judged_by_all_of_the_files_mappings(data, monkeypatch):
    idle = numpy.memmap(data, numpy.int64)  # as a checkpoint of release 0282e6c leaves one
    monkeypatch.setattr(Checkpointer, "is_overdue", lambda *_, **__: False)
    run(data, "memmap", ["add", 0], ["add", 0], ["add", 0])
    (data.parent / "run/actors/actor/mapped-files.json").unlink()
    with launch(data, "memmap") as job:
        assert job.call("read")[0] == idle[0] == 3


def test_a_missing_file_is_made_anew(data):
    run(data, None, ["open", "w+"], ["add", 0])
    data.unlink()
    launch(data, None).close()
    assert contents(data)[:2] == [1, 0]


class Reopening:
    def __init__(self, path):
        self.path = path
        self.data = numpy.memmap(path, numpy.int64)

    def state_dict(self):
        return {"data": self.data}

    def load_state_dict(self, state):
        self.data = numpy.memmap(self.path, numpy.int64, shape=state["data"].shape)
        self.data[:] = state["data"]


class HoldsOne(raykeep.KeptActor):
    def __init__(self, path):
        self.buffer = Reopening(path)


def test_a_trial_load_writes_to_no_file(data):
    rewrite(data, size := 1 << 18)  # so large that the trial has zeros in its place
    LocalJob(data.parent / "run", HoldsOne, data).close()
    assert contents(data) == [7] * size


@pytest.mark.parametrize("way", ["memmap", "from_file"])
def test_the_drivers_state_is_not_loaded_over_a_changed_file(data, way):
    built, allowed = WAYS[way](data), data.with_name("consent")
    stored = built * 1

    def load():
        return with_live_mappings({"all": [stored]}, {"all": [built]}, "kept", allowed)["all"][0]

    assert load() is built
    poke(data)
    with pytest.raises(Refused, match=rf"{data}, which the driver's kept\.all\.0 maps"):
        load()
    assert contents(data) == [7] * SIZE
    allowed.touch()
    assert (load() is built, contents(data)) == (True, [0] * SIZE)
