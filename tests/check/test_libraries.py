"""Real libraries' helpers come back whole, with no `transient`, and the walker stays quiet."""

import copy

import pytest
import torch

import raykeep
from tests.support.local_job import LocalJob


class Helper(raykeep.KeptActor):
    def __init__(self):
        torch.manual_seed(0)
        self.model, self.count = torch.nn.Linear(2, 1), 0
        self.optimizer = torch.optim.SGD(self.model.parameters(), 0.1)
        self.build()


class Scaler(Helper):
    """A checkpoint falls between `unscale_` and `step`."""

    def build(self):
        self.scaler = torch.amp.GradScaler("cpu", growth_interval=2)

    def step(self):
        self.count += 1
        if self.count % 2:
            self.optimizer.zero_grad()
            self.scaler.scale(self.model(torch.ones(2)).square().sum()).backward()
            self.scaler.unscale_(self.optimizer)
        else:
            self.scaler.step(self.optimizer), self.scaler.update()
        return self.model.weight.tolist(), self.scaler.get_scale()


class Accumulating(Helper):
    def build(self):
        from accelerate import Accelerator, state

        for each in (state.AcceleratorState, state.GradientState, state.PartialState):
            each._shared_state.clear()  # as in a new process
        self.accelerator = Accelerator(cpu=True, gradient_accumulation_steps=2)
        self.model, self.optimizer = self.accelerator.prepare(self.model, self.optimizer)

    def step(self):
        with self.accelerator.accumulate(self.model):
            self.accelerator.backward(self.model(torch.ones(2)).square().sum())
            self.optimizer.step(), self.optimizer.zero_grad()
        return self.model.weight.tolist()


class Stream(Helper):
    def build(self):
        import datasets

        rows = datasets.Dataset.from_dict({"x": list(range(12))}).to_iterable_dataset(num_shards=3)
        self.rows = rows.shuffle(seed=0, buffer_size=4)

    def step(self):
        self.count += 1
        self.rows.set_epoch(self.count // 2)
        return [row["x"] for row in self.rows]


class Adapter(Helper):
    def build(self):
        import peft
        import transformers

        sizes = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 2}
        config = transformers.LlamaConfig(vocab_size=9, num_hidden_layers=1, **sizes)
        self.model = peft.get_peft_model(transformers.LlamaForCausalLM(config), peft.LoraConfig())
        self.optimizer = torch.optim.AdamW(self.model.parameters(), 0.1)

    def step(self):
        tokens = self.model.generate(torch.ones(1, 2, dtype=int), do_sample=True, max_new_tokens=3)
        (loss := self.model(tokens, labels=tokens).loss).backward()
        self.optimizer.step(), self.optimizer.zero_grad()
        return loss.item()


@pytest.mark.slow
@pytest.mark.parametrize("cls", [Scaler, Accumulating, Stream, Adapter])
def test_it_ends_as_the_undisturbed_actor(run_dir, cls):
    plain = cls()
    wanted, results = [copy.deepcopy(plain.step()) for _ in range(6)], []
    with LocalJob(run_dir, cls) as job:
        job.begin()
        for step in range(6):
            if step == 3:
                job.actors.save(job.actors.names)
            if step in (3, 5):
                assert job.kill() == "identical", job.recoveries
            results.append(job.call("step"))
            job.commit(step)
    assert results == wanted
