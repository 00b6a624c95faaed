"""A call of a `latest(key=...)` method does the same work however many keys there are."""

import sys

from raykeep.actor.serving.call_log import Entry, LoggedCall, StoredLog
from raykeep.calls.messages import Header, Outcome
from raykeep.calls.methods import Kind
from raykeep.calls.serialization import pack
from raykeep.replay.records import Record
from raykeep.replay.state import ReplayState
from raykeep.store.lease import Lease


def lines_run_by(function, *args):
    count, before = 0, sys.gettrace()

    def trace(*_):
        nonlocal count
        count += 1
        return trace

    sys.settrace(trace)
    try:
        function(*args)
    finally:
        sys.settrace(before)
    return count


def call(number, key=None):
    header, kind = Header("driver", number, "put", 1, number, number), Kind.CHANGING
    arguments = pack(key)._replace(versions=frozenset([f"policy.{number}"]))
    kind = kind if key is None else Kind.LATEST
    return Record("call", header, kind, arguments, Outcome.returning(header, None), key=key)


def test_a_kept_actors_work_does_not_grow_with_its_keys():
    def work(keys):
        state = ReplayState(is_rank=False)
        for n in range(keys):
            state.apply(2 * n, call(2 * n, str(n)))
            state.apply(2 * n + 1, call(2 * n + 1))
        more = enumerate(["new", "0", None], 2 * keys)
        return [lines_run_by(state.apply, n, call(n, key)) for n, key in more]

    assert work(3) == work(500)


def test_a_key_from_before_a_checkpoint_is_replaced_after_it():
    state = ReplayState(is_rank=False)
    state.apply(0, call(0, "a"))
    state.apply(1, call(1, "b"))
    state = ReplayState.from_fields(state.to_fields(), is_rank=False)
    for n, key in [(2, "a"), (3, None), (4, "b")]:
        state.apply(n, call(n, key))
    assert {at: each.key for at, each in state.setup_calls.latest.items()} == {2: "a", 4: "b"}
    assert state.version_pins.needed(0) == {f"policy.{n}" for n in (1, 2, 3, 4)}
    assert state.version_pins.needed(5) == {"policy.2", "policy.4"}


def open_log(folder):
    (folder / "lease").mkdir(exist_ok=True)
    return StoredLog(folder / "calls", Lease(folder / "lease"), several_nodes=False)


def add(stored, key, value):
    entry = Entry(LoggedCall(f"{key}{len(value)}", "put", f"put[{key}]", pack(value), True))
    stored.log.apply(entry)
    stored.append(entry)


def stored_bytes(folder):
    return sum(path.stat().st_size for path in (folder / "calls").iterdir())


def test_a_servers_work_does_not_grow_with_its_keys(tmp_path):
    stored, work = open_log(tmp_path), []
    for key in range(1000, 1500):
        before = stored_bytes(tmp_path)
        work.append((lines_run_by(add, stored, key, ""), stored_bytes(tmp_path) - before))
    assert work[1] == work[-1]


def test_a_servers_log_drops_replaced_calls_and_keeps_their_order(tmp_path):
    add(open_log(tmp_path), "first", "")
    for process in range(4):
        stored = open_log(tmp_path)
        for n in range(30):
            add(stored, "ab"[n % 2], "x" * (100_000 + 30 * process + n))
    assert stored_bytes(tmp_path) < 1_500_000
    calls = open_log(tmp_path).log.calls.values()
    assert [each.call_id for each in calls] == ["first0", "a100118", "b100119"]
