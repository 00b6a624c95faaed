"""A caller never gets a stream that is spliced from two answers."""

import asyncio
import os
import subprocess
import sys

import numpy
import pytest
import ray
import torch

import raykeep
from raykeep.actor.serving import stream_check
from raykeep.actor.serving.item_hash import item_hash
from raykeep.calls.serialization import pack
from raykeep.calls.server_stream import RequestId
from tests.support.actors import Tally
from tests.support.faults import wait_for
from tests.support.nodes import Nodes
from tests.support.runs import Job


class Token:
    def __init__(self, **attributes):
        vars(self).update(attributes)


def awkward_items(n=0):
    """Values whose pickles differ between processes, and each of which depends on `n`."""
    labelled, circle = torch.full((3,), n), [n]
    labelled.label = "logits"
    circle.append(circle)
    words = {"red", "green", "blue", str(n)}
    return [
        *(words, dict.fromkeys(words), Token(words=frozenset(words)), circle),
        *(labelled, torch.nn.Parameter(torch.ones(2) * n), torch.eye(2).to_sparse() * n),
        *(torch.arange(9.0)[n::2].bfloat16(), numpy.arange(5000) + n, numpy.eye(4)[n::2]),
    ]


def hashes(items):
    return [item_hash(each, pack(each)).hex() for each in items]


@pytest.mark.slow
def test_equal_items_have_equal_hashes_in_another_process():
    script = f"from {Token.__module__} import *; print(*hashes(awkward_items()))"
    env = os.environ | {"PYTHONHASHSEED": "1", "PYTHONPATH": ":".join(sys.path)}
    there = subprocess.check_output([sys.executable, "-c", script], env=env, text=True)
    assert there.split() == hashes(awkward_items())


def test_a_hash_goes_by_value_and_not_by_identity():
    word, copy = "token", "".join(["to", "ken"])
    assert hashes([[word, word]]) == hashes([[word, copy]])
    different = hashes([*awkward_items(0), *awkward_items(1), 1, 1.0, "1", [1], (1,), {1}])
    assert len(set(different)) == len(different)


def run_stream(notes, number, items):
    """Returns how many of the items may leave, and how many the caller may have beyond those."""
    with notes.checking("generate", RequestId("driver", number)) as check:
        return asyncio.run(check.admit([each.encode() * 8 for each in items])), check.unrepeated


def test_each_run_must_repeat_the_longest_before_it(tmp_path):
    def in_a_new_process(items):
        return run_stream(stream_check.StreamNotes(tmp_path, "engine", syncs=True), 0, items)

    runs = "", "ab", "a", "abcd", "axcd", "abcx", "abcde"
    assert [*map(in_a_new_process, runs)] == [
        *((0, 0), (2, 0), (1, 1), (4, 0)),
        *((1, 3), (3, 1), (5, 0)),
    ]


def test_a_stream_whose_hashes_are_gone_is_not_taken_for_a_new_one(tmp_path, monkeypatch):
    monkeypatch.setattr(stream_check, "_ENDED_STREAMS_KEPT", 2)
    for number in range(1, 6):
        notes = stream_check.StreamNotes(tmp_path, "engine", syncs=False)
        run_stream(notes, number, "ab")
    assert len(os.listdir(tmp_path)) == 3
    assert run_stream(notes, 0, "ab") == (2, 0)
    with pytest.raises(raykeep.RaykeepError, match="too long ago to be compared"):
        run_stream(notes, 1, "ab")


def next_answer(folder, answers):
    """Yields the next run's items. At a "!" it dies, once the caller has those before it."""
    run = len(list(folder.glob("run-*")))
    (folder / f"run-{run}").touch()
    for count, item in enumerate(answers[run]):
        if item == "!":
            wait_for(lambda count=count: not count or (folder / f"got-{count}").exists(), "it")
            os.kill(os.getpid(), 9)
        if item == "?":
            raise ValueError("the engine's own")
        yield Token(text=item, logits=torch.ones(2), ref=ray.put(0) if item == "@" else None)


class Scripted(raykeep.KeptActor):
    def generate(self, folder, answers):
        yield from next_answer(folder, answers)


class AsyncScripted(raykeep.KeptActor):
    async def generate(self, folder, answers):
        for item in next_answer(folder, answers):
            yield item


def read(engine, folder, answers, on_item=lambda text: None):
    """Returns the items' text, and that of the error that ended them."""
    text = ""
    try:
        for ref in engine.generate.remote(folder, answers):
            text += ray.get(ref).text
            on_item(text)
            (folder / f"got-{len(text)}").touch()
    except (raykeep.RaykeepError, ValueError) as error:
        return text, str(error)
    return text, ""


def case(*values):
    return pytest.param(*values, marks=pytest.mark.long)


@pytest.mark.parametrize(
    ("cls", "answers", "text", "error"),
    [
        (Scripted, ["!", "abc!", "xbcde"], "abc", "its item 1 differed"),
        (AsyncScripted, ["abc!", "ab"], "abc", "ended after 2 of the 3 items"),
        case(Scripted, ["a!", "abc!", "abcd"], "abcd", ""),
        case(AsyncScripted, ["abc!", "a!", "abxd"], "abc", "its item 3 differed"),
        case(Scripted, ["abc!", "a?"], "abc", "the engine's own"),
        case(Scripted, ["a@!", "a@c"], "a@", "or could not be compared"),
    ],
)
def test_a_stream_goes_on_only_if_it_begins_as_before(
    cluster, run_dir, tmp_path, cls, answers, text, error
):
    with raykeep.start(run_dir):
        got, message = read(cls.options(recovery="restart").remote(), tmp_path, answers)
    assert (got, bool(message)) == (text, bool(error))
    assert error in message


class Relay(raykeep.KeptActor):
    def relay(self, engine, sink, folder, answers, faults):
        def on_item(text):
            if sink is not None:
                ray.get(sink.note.remote("relay", text[-1]))
            faults.trip(text)

        self.last = read(engine, folder, answers, on_item)
        return self.last


@pytest.mark.parametrize(
    ("passes_on", "answers", "text", "error"),
    [
        (True, ["abcd", "axcd"], "a", "its item 2 differed"),
        case(True, ["abcd", "abcd"], "abcd", ""),
        case(False, ["abcd", "wxyz"], "wxyz", ""),
        case(False, ["a!", "xyz"], "a", "its item 1 differed"),
    ],
)
def test_a_kept_actor_that_has_passed_items_on_does_not_go_on_with_others(
    cluster, run_dir, tmp_path, faults, passes_on, answers, text, error
):
    faults.arm("ab")
    with raykeep.start(run_dir):
        engine = Scripted.options(recovery="restart").remote()
        sink = Tally.remote(faults) if passes_on else None
        got, message = ray.get(Relay.remote().relay.remote(engine, sink, tmp_path, answers, faults))
    assert (got, bool(message)) == (text, bool(error))
    assert error in message


LOSES_ITS_ITEMS = """
import sys, pathlib, numpy, ray, raykeep
from tests.support.faults import wait_for

class Engine(raykeep.KeptActor):
    def generate(self, seed):
        draw = numpy.random.default_rng(seed)
        for _ in range(3):
            yield draw.random(100_000)  # so large that it stays on this node

with raykeep.start(sys.argv[1]):
    engine = Engine.options(recovery="restart", resources={"slot": 1}).remote()
    seeded, unseeded = (list(engine.generate.remote(seed)) for seed in (0, None))
    ray.get(unseeded[0])
    print("streamed")
    wait_for(pathlib.Path(sys.argv[2]).exists, "the node's loss")
    assert (numpy.concatenate(ray.get(seeded)) == numpy.random.default_rng(0).random(300_000)).all()
    try:
        ray.get(unseeded[2])
    except raykeep.RaykeepError as error:
        print("refused:", "its item 1 differed" in str(error))
"""


@pytest.mark.drills
def test_an_item_that_was_lost_with_its_node_is_rebuilt_only_as_it_was(run_dir, tmp_path):
    with Nodes() as nodes:
        first, gone = nodes.add(slot=1), tmp_path / "gone"
        with Job(tmp_path, "-c", LOSES_ITS_ITEMS, run_dir, gone, env=nodes.env) as job:
            job.until(lambda: "streamed" in job.stdout, "the streams")
            first.kill_everything()
            nodes.add(slot=1)
            gone.touch()
            assert "refused: True" in job.finish().stdout
