import threading

import pytest
import ray

import raykeep
from raykeep.calls.methods import Kind, methods_of
from tests.support.runs import kill_actor


class Theirs:
    def __init__(self):
        self.total, self.parts = 0, {}

    def init_model(self, scale):
        self.scale, self.file_lock = scale, threading.Lock()
        self.parts = {name: {"lock": threading.Lock(), "calls": 0} for name in "ab"}

    def train(self, value):
        with self.file_lock, self.parts["b"]["lock"]:
            self.total += self.scale * value
            self.parts["b"]["calls"] += 1

    def compute_log_prob(self):
        return (
            self.total,
            self.parts["b"]["calls"],
            ray.get_runtime_context().get_assigned_resources(),
        )

    def ref_log_prob(self): ...


def test_a_class_under_ray_remote_is_kept_with_its_options(cluster, run_dir):
    remote = ray.remote(num_cpus=0.25, max_restarts=0)(Theirs)
    roles = {"setup": "init_model", "readonly": ["*_log_prob"]}
    kept = raykeep.wrap(remote, **roles, transient=["*_lock", "parts.*.lock"])
    with raykeep.start(run_dir) as run:
        actor = kept.remote()
        actor.init_model.remote(10)
        for step in run.steps(3, progress=False):
            ray.get(actor.train.remote(step))
            run.checkpoint() if step == 1 else kill_actor(run_dir, "Theirs")
        assert ray.get(actor.compute_log_prob.remote()) == (30, 3, {"CPU": 0.25})


def test_the_class_itself_is_not_changed():
    kept = raykeep.wrap(Theirs, readonly="*_log_prob")
    assert methods_of(kept, raykeep.KeptActor)["ref_log_prob"].kind == Kind.READONLY
    assert methods_of(raykeep.wrap(Theirs), raykeep.KeptActor)["ref_log_prob"].kind == Kind.CHANGING


@pytest.mark.parametrize(
    ("cls", "roles", "message"),
    [
        (Theirs, {"setup": ["init_modle"]}, "no method that matches setup='init_modle'"),
        (Theirs, {"setup": "init*", "readonly": "*l"}, "init_model cannot be both setup and read"),
        (Theirs, {"setup": [Theirs.init_model]}, "takes names as text"),
        (Theirs(), {}, "takes a class"),
        (type("Own", (), {"options": lambda self: None}), {}, "would hide KeptActor's"),
    ],
)
def test_a_mistake_is_named(cls, roles, message):
    with pytest.raises(raykeep.RaykeepError, match=message):
        raykeep.wrap(cls, **roles)
