"""Runs the trainer of roles.py. plain.py is on plain Ray, and kept.py is the same with raykeep.

Each takes a Hugging Face model folder, a folder for the run, and a number of steps.
"""

import sys

import ray
import roles
from ray.util.placement_group import placement_group
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

import raykeep


class ExportingPolicy(roles.Policy):
    def save_model(self, path: str) -> None:
        raykeep.checkpoint.export(self.model, path)


Policy = raykeep.wrap(
    ExportingPolicy,
    setup="init_*",
    readonly=["forward", "save_model"],
    push="broadcast_to_engine",
    transient=["master", "update_group"],
).options(name="policy")
Engine = raykeep.wrap(roles.Engine, setup="init_*").options(name="engine", recovery="restart")


def launch(size: int) -> list:
    bundle = PlacementGroupSchedulingStrategy(placement_group([{"CPU": 0.2 * size}]), 0)
    placed = Policy.options(num_cpus=0.2, scheduling_strategy=bundle)
    return list(placed.group(size, size, raykeep.per_rank(range(size)), None, None))


def main(model: str, folder: str, steps: str) -> None:
    with raykeep.start(folder) as run:
        ranks, engine = launch(2), Engine.remote(model)
        roles.build(ranks, engine, model)
        for step in run.steps(int(steps), progress=False):
            print(f"step {step}: reward {roles.train_step(ranks, engine, step):.3f}")
        ray.get([rank.save_model.remote(f"{folder}/model") for rank in ranks])


if __name__ == "__main__":
    main(*sys.argv[1:])
