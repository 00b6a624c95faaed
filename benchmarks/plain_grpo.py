"""The usual practice: the GRPO recipe's own roles as plain Ray actors, saved every few steps.

    python -m benchmarks.plain_grpo FOLDER INTERVAL [key=value ...]

Weights go to the rollout actor through Ray's object store. A save is `torch.save` of the model and
the optimizer, with no fsync. It dies with any actor, and started again it goes on from that save.
An INTERVAL of 0 never saves.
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
from raykeep.recipes.grpo.objective import group_advantages
from raykeep.recipes.grpo.pretrained import Pretrained
from raykeep.recipes.grpo.roles import Policy, Reference
from raykeep.recipes.grpo.rollout import Rollout
from raykeep.recipes.grpo.schedule import learning_rate
from raykeep.recipes.tasks.problems import Deck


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


def main(folder, interval, overrides):
    def note(**event):
        with (folder / "events.jsonl").open("a") as file:
            print(json.dumps({"time": time.time(), **event}), file=file)

    def call(name, *arguments):
        note(role=name, step=step)
        return ray.get(actors[name].call.remote(*arguments))

    config, path = read_config("grpo", overrides), folder / "checkpoint.pt"
    deck, judge = Deck(task.read_problems(config)[0], config.seed), task.Judge(config)
    pretrained, size = Pretrained.find(config.model), config.sampling.group_size
    ray.init(address="local", logging_level="ERROR")
    roles = {"policy": Policy, "reference": Reference, "rollout": Rollout}
    actors = {name: Plain.remote(cls, config, pretrained) for name, cls in roles.items()}
    policy, rollout, first = actors["policy"], actors["rollout"], 0
    if path.exists():
        state = ray.get(policy.load.remote(path))
        first = state["step"]
        deck.load_state_dict(state["deck"])
        rollout.generator.remote(state["generator"])
        ray.get(rollout.take_weights.remote(policy.weights.remote()))
    note(pids=dict(zip(actors, ray.get([a.pid.remote() for a in actors.values()]), strict=True)))
    for step in range(first, config.steps):
        batch = [each for each in deck.deal(config.sampling.prompts) for _ in range(size)]
        samples = call("rollout", "generate", [each.prompt for each in batch])
        scores = judge.score(batch, samples, step)
        advantages = group_advantages(torch.tensor(scores.totals), size)
        reference = call("reference", "logprobs", samples)
        rate = learning_rate(config.training, step, config.steps)
        stats = call("policy", "train", samples, advantages, reference, rate)
        note(role=None, step=step)
        ray.get(rollout.take_weights.remote(policy.weights.remote()))
        if interval and (step + 1) % interval == 0:
            generator = ray.get(rollout.generator.remote())
            more = {"step": step + 1, "deck": deck.state_dict(), "generator": generator}
            ray.get(policy.save.remote(path, more))
        note(ended=step, grad_norm=stats["grad_norm"])


if __name__ == "__main__":
    main(Path(sys.argv[1]), int(sys.argv[2]), sys.argv[3:])
