"""Real OpenRLHF on two CPU ranks, compared with the same command run by itself."""

import importlib.util
import shlex
import shutil
import sys
from pathlib import Path

import pytest

from raykeep.store.folder import RunFolder
from raykeep.store.stop import read_stop
from tests.integrations.test_trackers import in_wandb, on_the_board
from tests.support.cpu_job import passes
from tests.support.faults import wait_for
from tests.support.openrlhf_job import MAIN, environment, flags, weights, write_task
from tests.support.runs import Job, incidents, kill_actor, metrics, run_python, status
from tests.support.terminal import Terminal

pytestmark = [
    *(pytest.mark.openrlhf, pytest.mark.timeout(900)),
    pytest.mark.skipif(not importlib.util.find_spec("openrlhf"), reason="needs OpenRLHF"),
]
CHECKPOINTS = "out/checkpoints"
PPO = """
    --algo.advantage.estimator gae --reward.remote_url= --critic.freezing_steps 0
    --critic.save_value_network --algo.kl.init_coef 0.1 --algo.kl.target 0.01 --algo.kl.horizon 50
    --train.colocate_all --vllm.enable_sleep --ds.enable_sleep --vllm.num_engines 2
    --ref.num_gpus_per_node 2 --critic.num_gpus_per_node 2 --reward.num_gpus_per_node 2
    --train.enable_ema --train.ema_beta 0.5 --ckpt.save_steps 2 --ckpt.save_hf --ckpt.max_num 1
"""
GRPO = """
    --ds.lora.rank 2 --ds.zero_stage 2 --algo.dynamic_filtering_enable --train.num_episodes 2
    --eval.steps 2 --eval.n_samples_per_prompt 2 --logger.tensorboard_dir board --logger.wandb.key k
"""
WITHOUT_A_NAME = f"""import runpy, openrlhf.trainer.ppo_trainer as module
del module.PPOTrainer.__ray_actor_class__.evaluate
runpy.run_module("{MAIN[1]}", run_name="__main__")
"""
AGENT = """import torch
from openrlhf.utils.agent import AgentInstanceBase, MultiTurnAgentExecutor

class TwoTurns(AgentInstanceBase):
    def __init__(self):
        self.turns = 0

    async def step(self, states):
        self.turns += 1
        score = torch.tensor(states["action_text"].count("3") / 5)
        ending = {"environment_feedback": " ? ", "done": self.turns == 2}
        return {"rewards": score, "scores": score, **ending}

class AgentExecutor(MultiTurnAgentExecutor):
    def __init__(self):
        super().__init__(TwoTurns)
"""


def plain_run(folder, words, main=MAIN):
    (plain := folder / "plain").mkdir()
    run_python(plain, *main, *words, env=environment(plain), cwd=plain)
    return plain


def launched(folder, *command, options=(), **points):
    launch = "-m", "raykeep", "launch", "--dir", folder / "run", *options, "--"
    return Job(folder, *launch, *command, env=environment(folder, **points), cwd=folder)


def updates(folder, role="policy"):
    return passes(folder / "marks", f"{role}-update")


def listed(folder):
    return {path.relative_to(folder) for path in folder.rglob("*")}


def held(job, folder, point):
    """Wait until the job is at that point, and return the file that holds it there."""
    job.until((path := folder / "marks" / f"held-{point}").exists, point)
    return path


@pytest.mark.trainer
def test_it_ends_with_its_plain_runs_weights_through_a_ranks_deaths(tmp_path, run_dir):
    words = flags(write_task(tmp_path, rows=8))
    plain = plain_run(tmp_path, words)
    with launched(tmp_path, sys.executable, *MAIN, *words, kill=["policy-update:4"]) as job:
        job.finish()
    assert weights(tmp_path / "out") == weights(plain / "out") != weights(tmp_path / "model")
    assert (updates(plain), updates(tmp_path)) == (4, 6)
    assert incidents(run_dir, "actor", "outcome", "steps_lost") == [("policy/1", "recovered", 0)]
    assert [row["rollout/num_samples"] for row in metrics(run_dir)] == [16, 16]
    assert (status(run_dir)["state"], status(run_dir)["step"]) == ("finished", 2)


def test_colocated_ppo_keeps_the_order_on_its_gpus(tmp_path, run_dir):
    task = write_task(tmp_path, rows=16)
    words = flags(task, f"{PPO} --reward.model_name_or_path {task}/model")
    plain, marks = plain_run(tmp_path, words), tmp_path / "marks"
    kill = "critic-update:4", "checkpoint:1", "engine-generate:40", "driver:3"
    hold = "engine-generate:18", "policy-update:1"
    with launched(tmp_path, sys.executable, *MAIN, *words, kill=kill, hold=hold) as job:
        generating = held(job, tmp_path, "engine-generate:18")
        kill_actor(run_dir, "reference/0")
        generating.unlink()
        training = held(job, tmp_path, "policy-update:1")
        kill_actor(run_dir, "engine_1")
        job.until(lambda: incidents(run_dir, "outcome")[-1] == "recovered", "the new process")
        assert passes(marks, "engine-start") == 2  # vLLM waits until the ranks are idle
        training.unlink()
        job.finish()
    for name in ("out", "out_critic", f"{CHECKPOINTS}/global_step2_hf"):
        assert weights(tmp_path / name) == weights(plain / name)
    assert passes(marks, "crowded") == 0
    assert incidents(run_dir, "outcome", "steps_lost") == [("recovered", 0)] * 6
    assert updates(tmp_path) == updates(plain) + 2
    assert updates(tmp_path, "critic") == updates(plain, "critic") + 4
    for role in ("_actor", "_critic"):
        assert listed(tmp_path / CHECKPOINTS / role) == listed(plain / CHECKPOINTS / role)


def test_a_script_with_grpo_outlives_its_terminal_and_goes_on_after_a_stop(tmp_path, run_dir):
    task = write_task(tmp_path, rows=12)
    words = flags(task, f"{GRPO} --eval.dataset {task}/sums.jsonl")
    plain = plain_run(tmp_path, words)
    (tmp_path / "train.sh").write_text(f'set -x\npython {" ".join((*MAIN, *words))} "$@" | cat\n')
    script = "bash", "train.sh"
    points = {"kill": ["engine-load:5", "driver:2", "save:1"], "hold": ["driver:1", "driver:5"]}
    variables = (f"{key}={value}" for key, value in environment(tmp_path, **points).items())
    launch = sys.executable, "-m", "raykeep", "launch", "--dir", "run", "--", *script
    with Terminal() as terminal:
        terminal.run(f"cd {tmp_path}; {shlex.join(['env', *variables, *launch])}")
        wait_for((first := tmp_path / "marks/held-driver:1").exists, "the first step", 300)
        terminal.hang_up()
        first.unlink()
        wait_for((later := tmp_path / "marks/held-driver:5").exists, "the third step", 300)
        with Job(tmp_path, "-m", "raykeep", "stop", run_dir) as stop:
            stop.until(lambda: read_stop(RunFolder(run_dir)), "the request")
            later.unlink()
            stop.finish()
    assert (status(run_dir)["state"], status(run_dir)["step"]) in (("stopped", 2), ("stopped", 3))
    done_again = 2 + 2 * (status(run_dir)["step"] == 2)  # a step, if the stop could not wait for it

    with launched(tmp_path, *script, "--train.seed", "1") as job:
        assert "train.seed" in job.finish(1).stderr
    with launched(tmp_path, *script, **points) as job:
        job.finish()
    assert weights(tmp_path / "out") == weights(plain / "out")
    assert updates(tmp_path) == updates(plain) + done_again
    assert incidents(run_dir, "outcome", "steps_lost") == [("recovered", 0)] * 3
    assert listed(tmp_path / CHECKPOINTS / "_actor") == listed(plain / CHECKPOINTS / "_actor")
    rows = metrics(run_dir)
    assert min(row["dynamic_filtering_pass_rate"] for row in rows) < 400
    for name, key in [
        ("train/reward", "reward"),
        ("eval/eval_default_pass1", "eval_default_pass1"),
    ]:
        ours, theirs = (on_the_board(*(e / "board").iterdir(), name) for e in (tmp_path, plain))
        logged = [(row["step"] + 1, row[key]) for row in rows if key in row]
        assert ours == theirs == [(step, pytest.approx(value)) for step, value in logged]
        assert in_wandb(tmp_path)[1][name] == logged

    done = updates(tmp_path)
    with launched(tmp_path, *script) as job:
        assert "nothing to train" in job.finish().stderr
    assert (updates(tmp_path), weights(tmp_path / "out")) == (done, weights(plain / "out"))


def test_the_asynchronous_trainer_restarts_from_its_checkpoints(tmp_path, run_dir):
    words = flags(write_task(tmp_path, rows=24), "--train.async_enable --ckpt.save_steps 3")
    command = sys.executable, *MAIN, *words
    with launched(tmp_path, *command, kill=["policy-update:8"], hold=["policy-update:12"]) as job:
        training = held(job, tmp_path, "policy-update:12")
        job.process.terminate()
        job.until(lambda: read_stop(RunFolder(run_dir)), "the request")
        training.unlink()
        told = job.finish(75).stderr
    assert "level Checkpoints" in told
    assert "--train.async_enable holds samples" in told
    assert "from its checkpoint of step 3" in told
    with launched(tmp_path, *command) as job:
        assert "from its checkpoint of step 5; finished steps lost: 0" in job.finish().stderr
    assert (status(run_dir)["step"], updates(tmp_path)) == (6, 12 + 2)
    assert (tmp_path / CHECKPOINTS / "_actor/latest").read_text() == "global_step6"
    assert weights(tmp_path / "out") != weights(tmp_path / "model")


def test_both_levels_go_on_from_checkpoints_as_an_undisturbed_run_would(tmp_path):
    task = write_task(tmp_path, rows=10)  # so that an episode's end shows in its last step
    more = "--train.num_episodes 2 --ckpt.save_steps 4 --ds.zero_stage 2 --train.enable_ema"
    plain = plain_run(tmp_path, words := flags(task, more))
    (lower := tmp_path / "lower").mkdir()
    command = sys.executable, "-c", WITHOUT_A_NAME, *words, "--ckpt.save_steps", "3"
    with launched(lower, *command, kill=["driver:4"]) as job:
        told = job.finish().stderr
    assert "has no openrlhf.trainer.ppo_trainer.PPOTrainer.evaluate" in told
    assert "from its checkpoint of step 3" in told
    assert weights(lower / "out") == weights(plain / "out")

    def with_its_checkpoint(folder):
        shutil.copytree(plain / CHECKPOINTS, folder / CHECKPOINTS)
        return folder

    resumed, higher = (with_its_checkpoint(tmp_path / name) for name in ("resumed", "higher"))
    words.append("--ckpt.load_enable")
    run_python(resumed, *MAIN, *words, env=environment(resumed), cwd=resumed)
    with launched(higher, sys.executable, *MAIN, *words, kill=["driver:3"]) as job:
        job.finish()
    assert weights(higher / "out") == weights(resumed / "out")
    assert [row["step"] + 1 for row in metrics(higher / "run")] == [5, 6]


def test_a_projects_own_main_module_keeps_the_samples_that_it_holds_over(tmp_path):
    task, check = write_task(tmp_path, rows=12), "args.rollout.vllm_generate_batch_size > "
    theirs = Path(importlib.util.find_spec("openrlhf").origin).parent / "cli/train_ppo_ray.py"
    (main := task / "main.py").write_text(theirs.read_text().replace(check, f"False and {check}"))
    (task / "agent.py").write_text(AGENT)
    more = f"""
        --train.agent_func_path {task}/agent.py --rollout.vllm_generate_batch_size 8
        --data.dataloader_num_workers 1 --train.num_episodes 2 --ds.zero_stage 2
        --train.colocate_all --vllm.enable_sleep --ds.enable_sleep --vllm.num_engines 2
    """
    plain = plain_run(tmp_path, words := flags(task, more), [main])
    kill = "driver:2", "policy-update:8", "driver:6"
    with launched(tmp_path, sys.executable, main, *words, kill=kill) as job:
        job.finish()
    assert weights(tmp_path / "out") == weights(plain / "out")
    assert (updates(tmp_path), passes(tmp_path / "marks", "crowded")) == (updates(plain) + 6, 0)


def test_doctor_and_a_drill_leave_the_users_folders_alone(tmp_path):
    command = "--", sys.executable, *MAIN, *flags(write_task(tmp_path, 12), "--ckpt.save_steps 1")
    options = {"env": environment(tmp_path), "cwd": tmp_path}
    doctor = run_python(tmp_path, "-m", "raykeep", "doctor", *command, **options)
    assert ("level Actors" in doctor.stdout, updates(tmp_path)) == (True, 0)
    drill = "-m", "raykeep", "drill", "--faults=2", "--kinds=kill"
    assert "PASSED" in run_python(tmp_path, *drill, *command, **options).stdout
    assert not (tmp_path / "out").exists()
