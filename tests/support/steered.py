"""A small trainer to steer: it fits a line, and can be made to diverge.

As a script it takes the arguments of `train` as one JSON object.
"""

import hashlib
import json
import sys
import time
from pathlib import Path

import ray
import torch

import raykeep
from raykeep import integrations


class Fit(raykeep.KeptActor):
    def __init__(self, rate, schedule="constant", ballast=0):
        torch.manual_seed(0)
        self.model = torch.nn.Linear(4, 1)
        self.optimizer = torch.optim.Adam(self.model.parameters(), lr=rate)
        shapes = {"constant": constant, "decay": decay, "warm-up": warm_up}
        self.schedule = torch.optim.lr_scheduler.LambdaLR(self.optimizer, shapes[schedule])
        self.ballast = torch.rand(ballast)  # which changes at every step

    def train(self, batch, poison=None):
        x = torch.randn(16, 4, generator=torch.Generator().manual_seed(batch))
        loss = (self.model(x) - x.sum(1, keepdim=True)).square().mean()
        rate = self.optimizer.param_groups[0]["lr"]
        (loss * (torch.nan if poison == "nan" else 1.0)).backward()
        self.optimizer.step()
        self.optimizer.zero_grad()
        self.schedule.step()
        self.ballast += torch.rand(len(self.ballast))
        if poison == "collapse":
            self.model.weight.data -= 50
        return {"loss": loss.item(), "reward": 1 / (1 + loss.item() / 20), "rate": rate}

    @raykeep.readonly
    def bits(self):
        tensors = *self.model.parameters(), self.ballast
        return hashlib.sha256(b"".join(t.detach().numpy().tobytes() for t in tensors)).hexdigest()


def constant(step):
    return 1.0


def decay(step):
    return 0.5**step


def warm_up(step):
    return step / 8


class Loader:
    def __init__(self):
        self.given = 0

    def next(self):
        self.given += 1
        return self.given - 1

    def state_dict(self):
        return {"given": self.given}

    def load_state_dict(self, state):
        self.given = state["given"]


def train(run_dir, steps, *, rate=0.1, fit=None, poison=None, each_step=None, **options):
    """Returns the final bits. `poison` has a kind of harm for some batches."""
    with raykeep.start(run_dir, config={"rate": rate}, **options) as run:
        fitter = Fit.options(name="fit").remote(rate, **fit or {})
        loader = run.keep("loader", Loader())
        for step in run.steps(steps, progress=False, skip=lambda _: loader.next()):
            batch = loader.next()
            values = ray.get(fitter.train.remote(batch, (poison or {}).get(str(batch))))
            run.log(batch=batch, **values)
            if each_step is not None:
                each_step(run, step)
        bits = ray.get(fitter.bits.remote())
        run.log(bits=bits)
    return bits


def command(run_dir, steps, **arguments):
    given = json.dumps({"run_dir": str(run_dir), "steps": steps, **arguments})
    return "-c", "from tests.support.steered import main; main()", given


def main():
    given = json.loads(sys.argv[1])
    gates = given.pop("gates", {})  # for some steps, a file that each waits for

    def wait(run, step):
        while str(step) in gates and not Path(gates[str(step)]).exists():
            time.sleep(0.02)

    for name, cls in (("snapshots", raykeep.Snapshots), ("divergence", raykeep.Divergence)):
        given[name] = cls(**given.get(name, {}))
    named = given.get("callbacks", {}).items()
    given["callbacks"] = [getattr(integrations, name)(**options) for name, options in named]
    print(train(each_step=wait, **given))
