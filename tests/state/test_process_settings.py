"""The process-wide settings that calls change come back, and the others stay the process's own."""

import asyncio
import decimal
import os
import sys

import numpy
import pytest
import ray
import torch

import raykeep
from raykeep.state import rng
from raykeep.state.known_settings import known_settings
from raykeep.state.process_settings import ProcessSettings, of_this_process
from tests.support.local_job import LocalJob
from tests.support.runs import incidents, kill_actor, run_python, status

backends = torch.backends
NEW_TF32 = hasattr(backends, "fp32_precision")


def every_value():
    return {each.name: each.read() for each in known_settings(torch) if each.is_polled}


@pytest.fixture
def settings():
    """Afterwards this process has its settings back."""
    guard, before = ProcessSettings(), every_value()
    guard.begin()
    (tested := ProcessSettings()).begin()
    yield tested
    guard.restore({})
    of_this_process.forget()
    assert every_value() == before


def set_attribute(owner, name, value):
    return lambda: setattr(owner, name, value), lambda: getattr(owner, name)


def as_attention_is_chosen():
    cuda = backends.cuda
    return cuda.flash_sdp_enabled(), cuda.mem_efficient_sdp_enabled(), cuda.math_sdp_enabled()


def depth_of_autocast():
    torch.autocast_increment_nesting()
    return torch.autocast_decrement_nesting()


# How a user changes each, and how it shows.
CHANGES = {
    "dtype": (lambda: torch.set_default_dtype(torch.float64), lambda: torch.zeros(1).dtype),
    "device": (lambda: torch.set_default_device("meta"), lambda: torch.zeros(1).device),
    "grad": (lambda: torch.set_grad_enabled(False), torch.is_grad_enabled),
    "deterministic": (
        lambda: torch.use_deterministic_algorithms(True, warn_only=True),
        torch.is_deterministic_algorithms_warn_only_enabled,
    ),
    "anomaly": (lambda: torch.autograd.set_detect_anomaly(True), torch.is_anomaly_enabled),
    "threads": (lambda: torch.set_num_threads(torch.get_num_threads() + 1), torch.get_num_threads),
    "denormal": (lambda: torch.set_flush_denormal(True), lambda: repr(sys.float_info.min / 4)),
    "autocast": (
        lambda: torch.autocast("cpu", torch.float16).__enter__(),
        lambda: ((torch.ones(1, 1) @ torch.ones(1, 1)).dtype, depth_of_autocast()),
    ),
    "matmul": (
        lambda: torch.set_float32_matmul_precision("medium"),
        torch.get_float32_matmul_precision,
    ),
    "cublas": set_attribute(backends.cuda.matmul, "allow_tf32", True),
    "reduction": set_attribute(
        backends.cuda.matmul, "allow_bf16_reduced_precision_reduction", False
    ),
    "cudnn tf32": set_attribute(backends.cudnn, "allow_tf32", False),
    "cudnn": set_attribute(backends.cudnn, "benchmark", True),
    "mkldnn": set_attribute(backends.mkldnn, "enabled", False),
    "attention": (lambda: backends.cuda.enable_flash_sdp(False), as_attention_is_chosen),
    "fast path": (
        lambda: backends.mha.set_fastpath_enabled(False),
        backends.mha.get_fastpath_enabled,
    ),
    "numpy": (lambda: numpy.seterr(all="raise"), numpy.geterr),
    "decimal": (lambda: setattr(decimal.getcontext(), "prec", 3), lambda: decimal.Decimal(1) / 3),
    "directory": (lambda: os.chdir(sys.prefix), os.getcwd),
}
if NEW_TF32:
    CHANGES["all fp32"] = set_attribute(backends, "fp32_precision", "ieee")
    CHANGES["fp32 of one kind"] = set_attribute(backends.cudnn.conv, "fp32_precision", "ieee")


@pytest.mark.parametrize(("change", "observe"), CHANGES.values(), ids=CHANGES)
def test_a_change_is_undone_and_made_again(settings, change, observe):
    own = observe(), every_value()
    change()
    wanted, changed = (observe(), every_value()), settings.changed()
    assert wanted[0] != own[0]
    settings.restore({})
    assert (observe(), every_value()) == own
    settings.restore(changed)
    assert (observe(), every_value()) == wanted


def test_a_setting_that_is_put_back_is_the_processs_own_again(settings):
    torch.set_default_dtype(torch.float64)
    assert settings.changed() == {"torch default dtype": "float64"}
    torch.set_default_dtype(torch.float32)
    assert settings.changed() == {}


def test_a_setup_call_takes_a_setting_over(settings):
    torch.set_default_dtype(torch.float64)
    with settings.during_a_call(builds=True):
        torch.set_default_dtype(torch.float16)
    assert settings.changed() == {}
    settings.restore({"torch default dtype": "bfloat16"})
    settings.restore({})
    assert torch.get_default_dtype() == torch.float16


def test_the_block_of_a_waiting_call_is_no_change(settings):
    with settings.during_an_overlapping_call(), torch.no_grad():
        with settings.during_a_call(builds=False):
            torch.set_default_dtype(torch.float64)
        assert settings.changed() == {"torch default dtype": "float64"}
    assert settings.changed() == {"torch default dtype": "float64"}


def test_records_from_before_settings_were_kept_leave_them_alone(settings):
    of_this_process.begin()
    old = {name: each for name, each in rng.capture().items() if name != rng.SETTINGS}
    torch.set_default_dtype(torch.float64)
    rng.restore(old)
    assert torch.get_default_dtype() == torch.float64


def test_a_value_that_this_process_cannot_take_is_named(settings):
    with pytest.raises(raykeep.RaykeepError, match="'torch default dtype' cannot be made 'int8'"):
        settings.restore({"torch default dtype": "int8"})


def test_a_working_directory_that_is_gone_is_passed_over(settings, tmp_path):
    here = os.getcwd()
    settings.restore({"working directory": str(tmp_path / "gone")})
    assert os.getcwd() == here


def test_a_call_that_imports_torch_has_changed_only_what_it_sets(tmp_path):
    script = """
import os, sys
os.environ["OMP_NUM_THREADS"] = "1"
from raykeep.state import rng
rng.restore(rng.capture())
assert "torch" not in sys.modules
import torch
torch.set_default_dtype(torch.float64)
changed = rng.capture()[rng.SETTINGS].keys() - {"torch qengine", "torch sdp_priority_order"}
assert changed == {"torch default dtype"}, changed
assert not torch.cuda.is_initialized()
"""
    run_python(tmp_path, "-c", script)


class Tuned(raykeep.KeptActor):
    """Its calls set what would most disturb a save, a load or a check."""

    transient = ("faults", "*:of_this_process")  # raykeep's own, which this module imports

    def __init__(self, faults, *, benchmark):
        self.faults = faults
        faults.hook()
        backends.cudnn.benchmark = benchmark
        torch.manual_seed(0)
        self.model, self.seen = torch.nn.Linear(300, 300), []
        self.optimizer = torch.optim.AdamW(self.model.parameters())
        self.model(torch.ones(300)).sum().backward()
        self.optimizer.step()

    def step(self, *changes, is_dear=False):
        if is_dear:
            self.faults.make_dear()
        self.model.weight.data += torch.rand(300, 300, device="cpu")
        self.seen.append(torch.rand(3, device="cpu"))  # of the default dtype
        for name in changes:
            CHANGES[name][0]()

    @raykeep.latest
    def choose(self, dtype):
        if dtype is not None:
            torch.set_default_dtype(dtype)

    @raykeep.readonly
    def read(self, *changes):
        for name in changes:
            CHANGES[name][0]()
        state = [each.tolist() for each in (self.model.weight[0], *self.seen)]
        return state, every_value()

    @raykeep.readonly
    async def wait(self):
        with torch.inference_mode():
            await asyncio.sleep(0.05)


class Precise(raykeep.KeptActor):
    def __init__(self):
        self.seen = []

    def step(self, dtype=None):
        self.seen.append(str(torch.get_default_dtype()))
        if dtype is not None:
            torch.set_default_dtype(dtype)
        return self.seen


@pytest.mark.usefixtures("no_copies")
def test_each_replayed_call_has_the_settings_that_it_had(run_dir, settings):
    with LocalJob(run_dir, Precise) as job:
        job.begin()
        job.call("step", torch.float64)
        job.process.services.saves.save_now()
        for dtype in (None, torch.float16, None):
            job.call("step", dtype)
        settings.restore({})  # as in a new process
        assert job.kill() == "identical"
        assert job.call("step") == [f"torch.float{bits}" for bits in (32, 64, 64, 16, 16)]


@pytest.mark.long
def test_an_actor_goes_on_as_an_undisturbed_one(cluster, tmp_path, faults):
    calls = [
        lambda actor: actor.choose.remote(torch.float64),
        lambda actor: actor.choose.remote(None),  # which replaces the call before
        lambda actor: actor.read.remote("mkldnn", "grad"),
        lambda actor: actor.step.remote("device", "autocast", "numpy", "decimal", "denormal"),
        lambda actor: actor.step.remote("threads", "directory", is_dear=True),
        lambda actor: actor.step.remote("matmul"),
        lambda actor: actor.wait.remote(),
    ]

    def play(name, steps, *, benchmark=False):
        seen = []
        with raykeep.start(folder := tmp_path / name) as run:
            actor = Tuned.options(name="tuned").remote(faults, benchmark=benchmark)
            for step in run.steps(steps, progress=False):
                ray.get([calls[step](actor), actor.step.remote()])
                if name == "killed" and step == 3:
                    assert run.checkpoint()
                if name == "killed" and step in (2, 3, 5):
                    kill_actor(folder, "tuned")
                seen.append(ray.get(actor.read.remote()))
        return seen

    expected = play("calm", 7)
    expected[-1][1]["torch cudnn_benchmark"] = True  # which the edited script builds
    assert play("killed", 6) + play("killed", 7, benchmark=True) == expected
    assert incidents(tmp_path / "killed", "check") == ["identical"] * 3
    assert "from the fast tier" in incidents(tmp_path / "killed", "done")[2]
    assert status(tmp_path / "killed")["check"] == "identical"


def test_the_driver_keeps_a_steps_change_and_takes_the_scripts_own(cluster, run_dir, settings):
    def launch(steps, threads):
        settings.restore({})  # as in a new process
        torch.set_num_threads(threads)
        with raykeep.start(run_dir) as run:
            for step in run.steps(steps, progress=False):
                if step == 0:
                    torch.set_default_dtype(torch.float64)
        return torch.get_default_dtype(), torch.get_num_threads()

    assert [launch(steps, threads=steps) for steps in (2, 3, 4)] == [
        (torch.float64, threads) for threads in (2, 3, 4)
    ]
