"""A Ray trainer in CURE's style: its model is built after __init__, and offloaded between updates.

trainer_plain.py is on plain Ray, and trainer_kept.py is the same with raykeep. Each takes a folder.
"""

import asyncio
import sys
from pathlib import Path

import torch
import torch.distributed as dist

import raykeep


class Policy(raykeep.KeptActor):
    def __init__(self) -> None:
        self.rank = dist.get_rank()
        self.device = "cuda" if torch.cuda.is_available() else "cpu"

    @raykeep.setup
    def init_model(self, width: int) -> None:
        torch.manual_seed(0)
        self.model = torch.nn.Linear(width, 1).to(self.device)
        self.optimizer = torch.optim.AdamW(self.model.parameters(), lr=0.05)

    def move_to(self, host: bool) -> None:
        self.model.to("cpu" if host else self.device)

    def train(self, step: int) -> float:
        generator = torch.Generator().manual_seed(2 * step + self.rank)
        inputs = torch.randn(16, self.model.in_features, generator=generator).to(self.device)
        loss = (self.model(inputs) - inputs.sum(dim=1, keepdim=True)).square().mean()
        loss.backward()
        for parameter in self.model.parameters():
            dist.all_reduce(parameter.grad)
        self.optimizer.step()
        self.optimizer.zero_grad()
        return loss.item()

    @raykeep.readonly
    def save_model(self, folder: Path) -> None:
        if self.rank == 0:
            torch.save(self.model.state_dict(), folder / "policy.pt")


async def fit(folder: Path) -> None:
    with raykeep.start(folder) as run:
        ranks = Policy.options(name="policy").group(2)
        await asyncio.gather(*(rank.init_model.remote(8) for rank in ranks))
        for step in run.steps(100):
            await asyncio.gather(*(rank.move_to.remote(host=False) for rank in ranks))
            losses = await asyncio.gather(*(rank.train.remote(step) for rank in ranks))
            await asyncio.gather(*(rank.move_to.remote(host=True) for rank in ranks))
            if (step + 1) % 25 == 0:
                await asyncio.gather(*(rank.save_model.remote(folder) for rank in ranks))
                print(f"step {step + 1}: loss {losses[0]:.4f}")


if __name__ == "__main__":
    asyncio.run(fit(Path(sys.argv[1]).absolute()))
