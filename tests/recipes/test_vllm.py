"""A real vLLM. `scripts/test --vllm` runs these in `.venv-vllm`."""

import os
import signal
import statistics
from importlib.util import find_spec

import psutil
import pytest
import ray
import torch

import raykeep
from raykeep.cli.recipe import read_config
from raykeep.recipes.models.pretrained import Pretrained
from tests.support.faults import wait_for
from tests.support.runs import Job, actor_status, incidents, kill_actor, metrics, status, survivors
from tests.support.tiny_model import tiny_overrides, write_tiny_model

pytestmark = [
    pytest.mark.vllm,
    pytest.mark.timeout(1800),  # three engines start
    pytest.mark.skipif(not find_spec("vllm"), reason="needs vLLM"),
]
STEPS = 24
TOLERANCE = 1e-4  # of the mean difference in a token's log-probability, in float32
ON_A_CPU = "rollout.vllm={enforce_eager: true, kv_cache_memory_bytes: 67108864}"
# Even when eager, vLLM compiles its sampler to C++, which takes minutes on a busy CPU.
UNCOMPILED = {"TORCH_COMPILE_DISABLE": "1"}


def test_grpo_learns_through_the_deaths_of_the_actor_and_of_its_engine(tmp_path, run_dir):
    def engine():
        actor = psutil.Process(actor_status(run_dir, "rollout")["pid"])
        return [p for p in actor.children(recursive=True) if p.name().startswith("VLLM::")]

    def after_steps(count):
        due = status(run_dir)["step"] + count
        job.until(lambda: status(run_dir)["step"] >= due, f"step {due}")

    model = write_tiny_model(tmp_path / "tiny", heads=1)
    settings = *tiny_overrides(model), f"steps={STEPS}", "sampling.temperature=0.9"
    settings += ("sampling.prompts=12",)  # all of them, so that the steps' rewards can be compared
    settings += "rollout.engine=vllm", ON_A_CPU, "rollout.colocate=true", "training.kl_weight=0"
    command = "-m", "tests.support.hooked", "grpo", f"run_dir={run_dir}", *settings
    with Job(tmp_path, *command, env=UNCOMPILED) as job:
        after_steps(4)
        first = engine()
        kill_actor(run_dir, "rollout")
        wait_for(lambda: not survivors(first), "the engine to follow its actor", timeout=20)
        after_steps(4)
        second = engine()
        os.kill(second[0].pid, signal.SIGKILL)
        after_steps(2)
        third = engine()
        job.finish()
    assert min(map(len, (first, second, third))) > 0
    wait_for(lambda: not survivors(second + third), "the engine to follow its actor", timeout=20)
    assert incidents(run_dir, "actor", "outcome") == [("rollout", "recovered")] * 2
    assert "EngineDead" in incidents(run_dir, "evidence")[1][0]

    rows = metrics(run_dir)
    assert [row["step"] for row in rows] == list(range(STEPS))
    assert max(row["logprob_gap"] for row in rows) < TOLERANCE
    assert min(row["stale_gap"] for row in rows[1:]) > 10 * TOLERANCE
    rewards = [row["reward"] for row in rows]
    assert statistics.mean(rewards[-5:]) > statistics.mean(rewards[:2]) + 0.1


class Nudged(raykeep.KeptActor):
    def __init__(self, pretrained):
        self.model = pretrained.model()

    @torch.no_grad()
    def step(self, step):
        for each in self.model.parameters():
            each.view(-1)[step::50] += 0.2
        return raykeep.publish(self.model, keep=9), self.model


@pytest.mark.parametrize(
    ("experts", "packed", "patches"), [(0, False, 2), (0, True, 0), (3, True, 0)]
)
def test_the_engine_has_each_version_whether_patched_or_loaded_whole(
    cluster, tmp_path, run_dir, monkeypatch, experts, packed, patches
):
    from raykeep.recipes.engines.with_vllm import VllmEngine

    monkeypatch.setenv("TORCH_COMPILE_DISABLE", "1")
    pretrained = Pretrained.find(str(write_tiny_model(tmp_path / "m", heads=1, experts=experts)))
    settings = [*tiny_overrides(pretrained.folder), "rollout.engine=vllm", ON_A_CPU]
    if not packed:
        settings += ["rollout.vllm.worker_extension_cls=tests.support.unpacked_vllm.Extension"]
    engine = VllmEngine(read_config("grpo", settings), pretrained, [0], 16)
    prompts = [[2, 3, 7 + n % 5] for n in range(40)]
    try:
        with raykeep.start(run_dir):
            policy = Nudged.remote(pretrained)
            for step in range(4):
                version, model = ray.get(policy.step.remote(step))
                engine.load(version)
                sampled = engine.generate(prompts, seed=step)
                assert engine.generate(prompts, seed=step) == sampled
                logprobs = model(torch.tensor(prompts)).logits[:, -1].log_softmax(-1)
                expected = [logprobs[n, each.tokens[0]].item() for n, each in enumerate(sampled)]
                assert [each.logprobs[0] for each in sampled] == pytest.approx(expected, abs=1e-3)
            assert engine.patches == patches

            del engine._update.kinds["model.norm.weight"]
            with pytest.raises(Exception, match=r"no weight for vLLM's model\.norm\.weight"):
                engine.load(version)
    finally:
        engine._llm.llm_engine.engine_core.shutdown()
