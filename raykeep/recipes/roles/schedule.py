"""Computes the learning rate from the step alone, so that a resume has nothing to restore."""

import math

from raykeep.recipes.config import Training


def learning_rate(training: Training, step: int, steps: int) -> float:
    if step < training.warmup_steps:
        return training.learning_rate * (step + 1) / training.warmup_steps
    span = max((training.decay_steps or steps) - training.warmup_steps, 1)
    done = min((step - training.warmup_steps) / span, 1.0)
    shapes = {"constant": 1.0, "linear": 1 - done, "cosine": (1 + math.cos(math.pi * done)) / 2}
    return training.learning_rate * shapes[training.schedule]
