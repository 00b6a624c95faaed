"""The usual practice: the GRPO recipe's own roles as plain Ray actors, saved every few steps.

    python -m benchmarks.plain_grpo FOLDER INTERVAL [key=value ...]

Weights go to the rollout actor through Ray's object store. A save is `torch.save` of the model and
the optimizer, with no fsync. It dies with any actor, and started again it goes on from that save.
"""

import json
import os
import sys
import time
import warnings
from pathlib import Path

import ray
import torch

from raykeep.cli.recipe import read_config
from raykeep.recipes.grpo import task
from raykeep.recipes.models.pretrained import Pretrained
from raykeep.recipes.roles.objective import group_advantages
from raykeep.recipes.roles.policy import Policy
from raykeep.recipes.roles.reference import Reference
from raykeep.recipes.roles.rollout import Rollout
from raykeep.recipes.roles.schedule import learning_rate
from raykeep.recipes.tasks.sampler import PromptSampler


@ray.remote(num_cpus=0)
class Plain:
    def __init__(self, cls, *arguments):
        self.role = cls(*arguments)

    def call(self, method, *arguments):
        return getattr(self.role, method)(*arguments)

    def pid(self):
        return os.getpid()

    def weights(self):
        return {name: p.detach().numpy() for name, p in self.role.model.named_parameters()}

    @torch.no_grad()
    def take_weights(self, weights):
        warnings.filterwarnings("ignore", "The given NumPy array is not writable")
        for name, parameter in self.role.engine._model.named_parameters():
            parameter.copy_(torch.from_numpy(weights[name]))
        self.role.engine._read_pretrained = None

    def generator(self, state=None):
        if state is not None:
            torch.set_rng_state(state)
        return torch.get_rng_state()

    def save(self, path, more):
        kept = {name: getattr(self.role, name).state_dict() for name in ("model", "optimizer")}
        torch.save(kept | more, draft := path.with_suffix(".draft"))
        draft.replace(path)

    def load(self, path):
        state = torch.load(path)
        for name in ("model", "optimizer"):
            getattr(self.role, name).load_state_dict(state.pop(name))
        return state


class PlainJob:
    def __init__(
        self, config, folder, classes=(Policy, Reference, Rollout), tell=lambda event: None
    ):
        self._tell = tell
        self.config, self.folder, self.path = config, folder, folder / "checkpoint.pt"
        self.sampler, self.judge = (
            PromptSampler(task.read_problems(config)[0], config.seed),
            task.Scorer(config),
        )
        roles = dict(zip(("policy", "reference", "rollout"), classes, strict=True))
        pretrained = Pretrained.find(config.model)
        self.actors = {name: Plain.remote(cls, config, pretrained) for name, cls in roles.items()}
        self.policy, self.rollout = self.actors["policy"], self.actors["rollout"]

    def note(self, **event):
        with (self.folder / "events.jsonl").open("a") as file:
            print(json.dumps({"time": time.time(), **event}), file=file)

    def resume(self):
        """Returns the first step to do."""
        state = {"step": 0}
        if self.path.exists():
            state = ray.get(self.policy.load.remote(self.path))
            self.sampler.load_state_dict(state["deck"])
            self.rollout.generator.remote(state["generator"])
            ray.get(self.rollout.take_weights.remote(self.policy.weights.remote()))
        self.note(pids={name: ray.get(each.pid.remote()) for name, each in self.actors.items()})
        return state["step"]

    def step(self, step):
        def call(name, *arguments):
            self.note(role=name, step=step)
            return ray.get(self.actors[name].call.remote(*arguments))

        config, size = self.config, self.config.sampling.group_size
        batch = [
            each for each in self.sampler.next_batch(config.sampling.prompts) for _ in range(size)
        ]
        samples = call("rollout", "generate", [each.prompt for each in batch])
        scores = self.judge.score(batch, samples, step)
        advantages = group_advantages(torch.tensor(scores.totals), size)
        reference = call("reference", "logprobs", samples)
        rate = learning_rate(config.training, step, config.steps)
        stats = call("policy", "update", samples, advantages, reference, rate)
        self._tell("trained")
        ray.get(self.rollout.take_weights.remote(self.policy.weights.remote()))
        self.note(trained=step)
        return stats["grad_norm"]

    def save(self, steps):
        generator = ray.get(self.rollout.generator.remote())
        more = {"step": steps, "deck": self.sampler.state_dict(), "generator": generator}
        ray.get(self.policy.save.remote(self.path, more))


def alone(config, folder, interval):
    ray.init(address="local", logging_level="ERROR")
    job = PlainJob(config, folder)
    for step in range(job.resume(), config.steps):
        job.step(step)
        if (step + 1) % interval == 0:
            job.save(step + 1)
        job.note(ended=step)


if __name__ == "__main__":
    where, every, *overrides = sys.argv[1:]
    alone(read_config("grpo", overrides), Path(where), int(every))
