"""Runs the trainer of roles.py. plain.py is on plain Ray, and kept.py is the same with raykeep.

Each takes a Hugging Face model folder, a folder for the run, and a number of steps.
"""

import sys

import ray
import roles
from ray.util.placement_group import placement_group
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

Policy = ray.remote(roles.Policy)
Engine = ray.remote(roles.Engine)


def launch(size: int) -> list:
    bundle = PlacementGroupSchedulingStrategy(placement_group([{"CPU": 0.2 * size}]), 0)
    placed = Policy.options(num_cpus=0.2, scheduling_strategy=bundle)
    first = placed.remote(size, 0, None, None)
    master = ray.get(first.get_master_addr_port.remote())
    return [first, *(placed.remote(size, rank, *master) for rank in range(1, size))]


def main(model: str, folder: str, steps: str) -> None:
    with ray.init():
        ranks, engine = launch(2), Engine.remote(model)
        roles.build(ranks, engine, model)
        for step in range(int(steps)):
            print(f"step {step}: reward {roles.train_step(ranks, engine, step):.3f}")
        ray.get([rank.save_model.remote(f"{folder}/model") for rank in ranks])


if __name__ == "__main__":
    main(*sys.argv[1:])
