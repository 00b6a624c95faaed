"""The recipe's roles, which note when their work begins and ends in the file that CLOCK names."""

import os
import time
from contextlib import contextmanager

import raykeep
from raykeep.recipes.roles import policy, reference, rollout


def note(event):
    with open(os.environ["CLOCK"], "a") as file:
        print(time.monotonic(), event, file=file)


@contextmanager
def noted(work):
    note(f"before {work}")
    yield
    note(work)


class Policy(policy.Policy):
    def update(self, *arguments):
        with noted("train"):
            return super().update(*arguments)

    def publish(self):
        version = super().publish()
        note("published")
        return version


class Reference(reference.Reference):
    @raykeep.readonly
    def logprobs(self, samples):
        with noted("logprobs"):
            return super().logprobs(samples)


class Rollout(rollout.Rollout):
    @raykeep.readonly
    def generate(self, prompts, *, greedy=False):
        with noted("generate"):
            return super().generate(prompts, greedy=greedy)
