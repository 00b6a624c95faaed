import pytest
import ray

import raykeep
from tests.support.runs import incidents, kill_actor, status
from tests.support.servers import Trainer, calls_of, server


def play(run_dir, faults, steps, *, broadcasts, before_request=lambda step: None):
    """Returns the weights that each step's request met. Each step pushes twice."""
    met = []
    with raykeep.start(run_dir) as run:
        engine = server(faults)
        policy = Trainer.options(name="policy").group(2, faults, engine, broadcasts=broadcasts)
        ray.get(policy.push.remote())
        for step in run.steps(steps, progress=False):
            before_request(step)
            met.append(ray.get(engine.generate.remote(step))[1])
            for half in (2 * step, 2 * step + 1):
                ray.get(policy.train.remote(half) + policy.push.remote())
    return met


@pytest.mark.parametrize("broadcasts", [False, True], ids=["as an argument", "in a process group"])
def test_pushes_go_on_after_either_side_dies_and_none_is_old(cluster, run_dir, faults, broadcasts):
    faults.of(1).arm("train-3")  # after a finished push of the same step
    faults.of(1).arm("pushed-6.0")  # its peer finishes this push, and it does not
    faults.arm("set-8.0")  # the server, in a push
    faults.of(0).arm("sending-9.0" if broadcasts else "pushed-9.0")

    def kill_the_idle_server(step):
        if step == 5:
            kill_actor(run_dir, "engine")

    met = play(run_dir, faults, 6, broadcasts=broadcasts, before_request=kill_the_idle_server)
    assert met == [0, 2, 4, 6, 8, 10]
    assert faults.armed() == []
    pushed = list(map(float, calls_of(faults, "set-")))
    assert pushed == sorted(pushed)
    assert incidents(run_dir, "actor", "cause") == [
        (name, "killed") for name in ("policy/1", "policy/1", "engine", "policy/0", "engine")
    ]
    if not broadcasts:  # then only a death in a push restarts the other side
        restarts = {each["name"]: each["restarts"] for each in status(run_dir)["actors"]}
        assert restarts["engine"] <= 3
        assert restarts["policy/0"] == 4
    assert play(run_dir, faults, 8, broadcasts=broadcasts) == [12, 14]
