"""Fits a line in a kept actor, and kills that actor on the way. Needs no download.

    python examples/line_fit.py [RUN_FOLDER]

Kill the script itself at any point and run it again: it prints the same result.
"""

import os
import signal
import sys

import ray
import torch

import raykeep


class Learner(raykeep.KeptActor):
    def __init__(self) -> None:
        torch.manual_seed(0)
        self.model = torch.nn.Linear(1, 1)
        self.optimizer = torch.optim.Adam(self.model.parameters(), lr=0.1)

    def train(self) -> float:
        x = torch.randn(64, 1)
        loss = (self.model(x) - (3 * x + 2)).square().mean()
        self.optimizer.zero_grad()
        loss.backward()
        self.optimizer.step()
        return loss.item()

    @raykeep.readonly
    def line(self) -> str:
        return f"y = {self.model.weight.item():.6f} x + {self.model.bias.item():.6f}"

    @raykeep.readonly
    def pid(self) -> int:
        return os.getpid()


def main(run_dir: str = "runs/line_fit") -> None:
    with raykeep.start(run_dir) as run:
        learner = Learner.options(name="learner").remote()
        for step in run.steps(200):
            if step == 100:
                os.kill(ray.get(learner.pid.remote()), signal.SIGKILL)
            run.log(loss=ray.get(learner.train.remote()))
        print(ray.get(learner.line.remote()))


if __name__ == "__main__":
    main(*sys.argv[1:])
