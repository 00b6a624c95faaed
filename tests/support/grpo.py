"""The main job from its command line, killed from outside."""

from raykeep.cli.recipe import read_config
from raykeep.recipes import registry
from tests.support.runs import Job, incidents, kill_actor, status

GRPO = ("-m", "raykeep.run", "conf/grpo.yaml")
ACTORS = ["policy", "reference", "rollout", "watchdog"]


def weights(run_dir):
    return (run_dir / "model/model.safetensors").read_bytes()


def train_here(name, *overrides):
    """In this process and on its `cluster`, which saves the seconds of a new driver's imports."""
    config = read_config(str(name), overrides)
    registry.train(config)


def run_with_kills(tmp_path, run_dir, overrides, every):
    """Kills each actor in turn, then every process. Returns the command, to give it again."""
    command = (*GRPO, f"run_dir={run_dir}", *overrides)
    with Job(tmp_path, *command) as job:
        for turn, name in enumerate([*ACTORS, None]):
            due = 1 + turn * every
            job.until(lambda due=due: status(run_dir)["step"] >= due, f"step {due}")
            if name is not None:
                kill_actor(run_dir, name)
        job.until(lambda: job.stderr.count(" died at step ") == len(ACTORS), "the notices")
        job.kill_everything()
        assert "(raylet)" not in job.stdout + job.stderr
    stopped = status(run_dir)
    assert (stopped["state"], stopped["cause"]) == ("dead", "killed")
    assert incidents(run_dir, "actor") == ACTORS
    return command
