"""The probe's and `doctor`'s view of GPUs: with a stand-in for NVML, and with the real one."""

import os
import threading
from types import SimpleNamespace as value

import pytest

from raykeep.cli.recipe import checks_for, read_config
from raykeep.probe import gpus
from raykeep.supervisor import gpu_checks
from tests.support.faults import wait_for
from tests.support.runs import ROOT

GIB = 1 << 30


@pytest.fixture
def nvml(monkeypatch):
    nvml = value(
        NVMLError=OSError,
        nvmlDeviceGetCount=lambda: 8,
        nvmlDeviceGetHandleByIndex=lambda index: index,
        nvmlDeviceGetMemoryInfo=lambda _: value(total=80 * GIB, used=GIB),
        nvmlDeviceGetComputeRunningProcesses=lambda _: [value(pid=7, usedGpuMemory=20)],
        nvmlDeviceGetUtilizationRates=lambda _: value(gpu=50),
        nvmlSystemGetCudaDriverVersion=lambda: 12040,
    )
    monkeypatch.setattr(gpus, "_nvml", lambda: nvml)
    return nvml


def test_a_gpu_that_fails_to_answer_is_reported_beside_those_that_do(nvml):
    def handle(index):
        if index:
            raise OSError("GPU is lost")

    nvml.nvmlDeviceGetHandleByIndex = handle
    (first, holders), (second, _), *_ = gpus.read()
    assert (first["used"], first["busy"], holders) == (GIB, 0.5, {7: 20})
    assert second["error"] == "GPU is lost"


def test_a_driver_that_hangs_is_an_error_and_stalls_nothing(nvml, monkeypatch):
    monkeypatch.setattr(gpus, "_STALE_SECONDS", 0.1)
    reader, answer = gpus.GpuReader(), threading.Event()
    assert len(reader.latest(30)) == 8
    nvml.nvmlDeviceGetHandleByIndex = lambda _: answer.wait()
    error = wait_for(lambda: reader.latest(0)[7].readings.get("error"), "the error")
    assert "NVML has not answered" in error
    answer.set()
    wait_for(lambda: reader.latest()[7].readings["used"] == GIB, "a new reading")


@pytest.mark.parametrize(
    ("pids", "held"), [([1, 7], 20), ([7], 20), ([1], 0), ([9], None), ([8], 0)]
)
def test_a_pid_of_the_hosts_is_not_taken_for_one_in_the_container(tmp_path, pids, held):
    """8 is another process on the host, and 9 has a number there that is not known here."""
    for pid, file in {1: "null", 7: "nvidia0", 8: "null", 9: "nvidia0"}.items():
        (folder := tmp_path / f"{pid}/fd").mkdir(parents=True)
        (folder / "3").symlink_to(f"/dev/{file}")
    assert gpus.held_by(pids, [gpus.Gpu({}, {7: 20, 8: 5, 4000: 30})], tmp_path) == held


@pytest.mark.parametrize(
    ("built", "overrides", "driver", "memory"),
    [
        ((12, 8), [], "ok", "ok"),
        ((13, 0), [], "problem", "ok"),
        (None, [], "problem", "ok"),
        (None, [f"{r}.num_gpus=0" for r in ("policy", "reference", "rollout")], "warning", "ok"),
        ((12, 8), ["policy.ranks=1"], "ok", "problem"),
        ((12, 8), ["policy.micro_batch=64"], "ok", "ok"),  # its logits come in chunks
        ((12, 8), ["policy.micro_batch=128"], "ok", "warning"),
        ((12, 8), ["policy.ranks=1", "lora.rank=8"], "ok", "ok"),
    ],
)
def test_doctor_on_a_7b_model(nvml, monkeypatch, run_dir, built, overrides, driver, memory):
    from raykeep.recipes.models import model_files

    sizes = {"hidden_size": 3584, "num_hidden_layers": 28, "vocab_size": 152064}
    monkeypatch.setattr(model_files, "parameters", lambda _: 7_600_000_000)
    monkeypatch.setattr(model_files, "sizes", lambda _: sizes)
    monkeypatch.setattr(gpu_checks, "torch_cuda", lambda: built)
    overrides = [f"run_dir={run_dir}", "rollout.engine=transformers", *overrides]
    checks = checks_for(read_config(str(ROOT / "conf/grpo-7b.yaml"), overrides))
    assert [(c.name, c.level) for c in checks[-2:]] == [("driver", driver), ("gpu", memory)]


def test_torchs_cuda_is_read_without_importing_it():
    import torch

    built = torch.version.cuda
    assert gpu_checks.torch_cuda() == (built and tuple(map(int, built.split(".")[:2])))


@pytest.mark.gpu
def test_the_real_nvml_sees_this_process():
    import torch

    held = torch.ones(1 << 28, dtype=torch.uint8, device="cuda")
    found = gpu_checks.read_gpus()
    assert max(each.readings["used"] for each in found) >= held.nbytes
    assert (size := gpus.held_by([os.getpid()], found)) is None or size >= held.nbytes
    assert gpu_checks.check_gpus(found, gpu_checks.Needs())[0].level == "ok"
