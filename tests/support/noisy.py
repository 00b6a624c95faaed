"""Actors whose kernels give other bits each time, as a GPU's do."""

import random

import torch

import raykeep

FRESH = random.SystemRandom()


class Trainer(raykeep.KeptActor):
    """It sums its rows in another order each time. The bias before the norm has no gradient."""

    def __init__(self, optimizer, rate):
        torch.manual_seed(0)
        layers = torch.nn.Linear(8, 16), torch.nn.BatchNorm1d(16), torch.nn.Linear(16, 16)
        self.model = torch.nn.Sequential(*layers, torch.nn.Tanh(), torch.nn.Linear(16, 1))
        self.optimizer, self.losses = optimizer(self.model.parameters(), rate), []

    def train(self, batch=None):
        rows = torch.randn(
            64, 8, generator=torch.Generator().manual_seed(batch or FRESH.getrandbits(30))
        )
        rows = rows[FRESH.sample(range(64), 64)]
        self.optimizer.zero_grad()
        (loss := (self.model(rows) - rows[:, :1]).square().mean()).backward()
        self.optimizer.step()
        self.optimizer.zero_grad()
        self.losses.append(loss.item())


class Atomics(torch.autograd.Function):
    """Changes the last bit of some gradients, differently each time."""

    @staticmethod
    def forward(ctx, x, rate):
        ctx.rate = rate
        return x.view_as(x)

    @staticmethod
    def backward(ctx, gradient):
        chance = torch.Generator().manual_seed(FRESH.getrandbits(60))
        flips = torch.rand(gradient.shape, generator=chance) < ctx.rate
        return torch.where(flips, gradient * (1 + 2**-7), gradient), None


class Attention(torch.nn.Module):
    def __init__(self, width, rate):
        super().__init__()
        self.rate, self.norm = rate, torch.nn.LayerNorm(width)
        self.qkv, self.out = torch.nn.Linear(width, 3 * width), torch.nn.Linear(width, width)

    def forward(self, x):
        query, key, value = self.qkv(self.norm(x)).chunk(3, -1)
        scores = Atomics.apply(query, self.rate) @ key.mT / x.shape[-1] ** 0.5
        return x + self.out(scores.softmax(-1) @ value).tanh()


class Bfloat16(raykeep.KeptActor):
    """Attention in bfloat16 under AdamW. A third of each joint bias has no gradient."""

    def __init__(self, dtype=torch.float32, rate=1e-3, learning_rate=1e-5, layers=3):
        torch.manual_seed(0)
        blocks = (Attention(32, rate) for _ in range(layers))
        self.model = torch.nn.Sequential(
            torch.nn.Embedding(128, 32), *blocks, torch.nn.Linear(32, 128)
        ).to(dtype)
        self.optimizer = torch.optim.AdamW(self.model.parameters(), learning_rate)

    def train(self, batch=None, updates=4):
        draw = torch.Generator().manual_seed(batch or FRESH.getrandbits(30))
        for _ in range(updates):
            tokens = torch.randint(128, (4, 24), generator=draw)
            with torch.autocast("cpu", torch.bfloat16):
                logits = self.model(tokens)[:, :-1]
            chosen = logits.float().log_softmax(-1).gather(-1, tokens[:, 1:, None])[..., 0]
            (-(torch.randn(4, 1, generator=draw) * chosen).mean()).backward()
            self.optimizer.step()
            self.optimizer.zero_grad()
