"""Which folder a supervisor takes, and whose fault it takes its command's end for."""

import signal
from types import SimpleNamespace

import pytest

from raykeep.diagnose.exits import Evidence
from raykeep.diagnose.jobs import ProcessExit
from raykeep.diagnose.log_verdict import Finding
from raykeep.errors import RaykeepError
from raykeep.store import documents
from raykeep.store.folder import RunFolder, RunInfo
from raykeep.store.rounds import Member, Place, Round, folder_of_node
from raykeep.store.states import RunState
from raykeep.store.supervision import Supervision
from raykeep.supervisor import nodes, rendezvous
from raykeep.supervisor.attempt_result import AttemptResult, exit_that_counts
from raykeep.supervisor.config import Seat, SupervisorConfig
from raykeep.supervisor.node_results import as_an_effect
from raykeep.supervisor.seats import in_a_seat
from raykeep.util import lock

SCRIPT = ["bash", "train.sh"]
RESET = "RuntimeError: [gloo] Connection reset by peer"


def torchrun(node, head="a"):
    return ["torchrun", "--nnodes=2", f"--node-rank={node}", f"--master-addr={head}", "t.py"]


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("WORLD_SIZE", "2")
    monkeypatch.setenv("RANK", "1")
    return RunFolder(tmp_path)


def record(folder, command, *, seat=0, number=None, has_a_run=False):
    (own := folder_of_node(folder, seat)).supervisor.mkdir(parents=True, exist_ok=True)
    own.supervisor_lock.touch()
    documents.write(own.supervision, Supervision(1, command, True, RunState.STOPPED))
    if has_a_run:
        documents.write(own.info, RunInfo(1, RunState.STOPPED, 1))
    if number is not None:
        (first := Round(folder, 1)).path.mkdir(parents=True, exist_ok=True)
        first.write(Member(seat, "host", "", Place(2, 2, number)))


def seat_of(folder, command):
    return in_a_seat(folder, command, lambda seat: seat.node)


@pytest.mark.parametrize(
    ("before", "more", "command", "seat"),
    [
        (torchrun(1), {}, torchrun(1, head="b"), 0),
        (torchrun(1), {"number": 1}, torchrun(1), 0),
        (torchrun(0), {}, torchrun(1), 1),
        (SCRIPT, {}, SCRIPT, 0),
        (SCRIPT, {"number": 0}, SCRIPT, 1),
        (SCRIPT, {"number": 0, "has_a_run": True}, SCRIPT, 0),
        (SCRIPT, {"seat": 3, "number": 3, "has_a_run": True}, SCRIPT, 3),
    ],
)
def test_a_job_goes_on_where_it_is(folder, before, more, command, seat):
    record(folder, before, **more)
    assert seat_of(folder, command) == seat


def test_a_shared_folders_run_is_left_to_node_0(folder):
    record(folder, SCRIPT, number=0, has_a_run=True)
    record(folder, SCRIPT, seat=1, number=1)
    assert seat_of(folder, SCRIPT) == 1


def test_a_node_at_the_top_is_not_launched_twice(folder):
    record(folder, SCRIPT, number=1)
    held = [
        lock.acquire(e, timeout=1) for e in (folder.supervisor_lock, Round(folder, 1).lock_of(0))
    ]
    with pytest.raises(RaykeepError, match="in use"):
        seat_of(folder, SCRIPT)
    for each in held:
        each.release()


@pytest.fixture
def alone(folder, monkeypatch):
    """A node with no peer in its folder, whose launcher starts no rank."""
    clock = SimpleNamespace(monotonic=lambda: clock.now, now=0.0)
    monkeypatch.setattr(rendezvous, "time", clock)
    monkeypatch.setattr(rendezvous, "_place", lambda pid: Place(2, 2, 1))
    requests = SimpleNamespace(stop=None, deadline=float("inf"), exchange=lambda folder: None)
    config = SupervisorConfig(folder, SCRIPT, 1, 1, False, True, seat=Seat(folder, 0, Place(2, 2)))
    (node := nodes.Nodes(config, requests, print)).at_first_launch(None)
    launcher = SimpleNamespace(pid=1, command="torchrun", of_ray=False, rank=None)

    def must_end(seconds, is_training=False):
        clock.now += seconds
        return node.must_end(SimpleNamespace(members={1: launcher}), is_training)

    def end(cause, line, has_a_run=False):
        failed = AttemptResult(RunState.FAILED, Finding(cause, [line]), reported=True)
        result, _ = node.settle(failed, 1, [], b"", has_a_run)
        node.begin(None)
        return result.state

    return SimpleNamespace(must_end=must_end, end=end)


def test_a_broken_link_is_the_jobs_own_until_other_nodes_are_seen(alone):
    assert alone.end("exception", RESET) == RunState.FAILED
    alone.must_end(0)
    assert alone.end("exception", RESET, has_a_run=True) == RunState.FAILED
    assert alone.end("exception", RESET) == RunState.DEAD


@pytest.mark.parametrize(
    ("cause", "line", "is_training", "gives_up"),
    [
        ("exception", RESET, False, True),
        ("exception", RESET, True, False),
        ("hang", "", False, False),
    ],
)
def test_only_an_effect_has_the_short_wait(alone, cause, line, is_training, gives_up):
    alone.must_end(0)
    alone.end(cause, line)
    assert alone.must_end(600, is_training) == gives_up


def exit_of(rank, status, time=0.0):
    return ProcessExit(time, 1, "", rank, Evidence(wait_status=status), is_awaited=True)


@pytest.mark.parametrize(
    ("first", "lines", "is_an_effect"),
    [
        (signal.SIGABRT, [f"[rank3]: {RESET}"], False),
        (1 << 8, [f"[rank3]: {RESET}"], False),
        (1 << 8, [RESET], False),
        (1 << 8, [f"[rank2]: {RESET}", f"[rank3]: {RESET}"], True),
        (signal.SIGABRT, [f"what(): {RESET}", f"[rank3]: {RESET}"], True),
    ],
)
@pytest.mark.parametrize("cause", ["crash", "exception"])
def test_a_link_that_a_local_rank_broke_is_no_effect(cause, first, lines, is_an_effect):
    result = AttemptResult(RunState.DEAD, Finding(cause, lines))
    exits = [exit_of(2, first), exit_of(3, 1 << 8, time=0.1)]
    assert bool(as_an_effect(result, exits, "\n".join(lines).encode())) == is_an_effect


@pytest.mark.parametrize("seen", [[], [exit_of(None, 127 << 8)]])
@pytest.mark.parametrize(("before", "code"), [(b"wrote the table\n", 0), (b"", 127)])
def test_a_script_that_has_worked_may_do_without_a_command(seen, before, code):
    output = before + b"run.sh: line 9: sendmail: command not found\n"
    ended = exit_that_counts(exit_of(None, 0), seen, output, None, reads_the_output=True)
    assert ended.code == code
