"""Runs the Hugging Face Trainer in this process, as if under `raykeep launch`."""

import contextlib
import random
from dataclasses import replace

import numpy
import pytest
import torch
import transformers

from raykeep.fast_tier import client
from raykeep.integrations.huggingface import main
from raykeep.store import launching
from raykeep.util import lock


class Died(BaseException):
    """Stands in for a kill."""


class Steps(transformers.TrainerCallback):
    """Notes each update, and dies once at each of these (event, step) pairs."""

    __module__ = "raykeep.tests"  # so that its notes are not taken for the job's state

    def __init__(self, *deaths):
        self.deaths, self.made = list(deaths), []

    def _on(self, event, step):
        if self.deaths[:1] == [(event, step)]:
            del self.deaths[0]
            raise Died

    def on_step_end(self, args, state, control, **_):
        self.made.append(state.global_step)
        self._on("step", state.global_step)

    def on_save(self, args, state, control, **_):
        self._on("save", state.global_step)


class Here:
    """Each `start` builds a trainer under other random states, as a new process would."""

    def __init__(self, path):
        self.launch = launching.Launch(str(path), "one", supervisor=str(path))
        self.folder = self.launch.folder

    def start(self, build, steps=None, *, options=None, **arguments):
        self.launch = replace(self.launch, attempt=self.launch.attempt + 1, options=options or {})
        for seed in (random.seed, numpy.random.seed, torch.manual_seed):
            seed(1000 + self.launch.attempt)
        trainer = build()
        trainer.add_callback(steps or Steps())
        with pytest.MonkeyPatch.context() as patch:
            patch.setenv(launching.VARIABLE, self.launch.environment()[launching.VARIABLE])
            patch.setattr("atexit.register", lambda *_, **__: None)
            trainer.output = main.kept_train(type(trainer).train, trainer, **arguments)
        return trainer

    def through(self, build, steps, **arguments):
        """Start it again after each death, and return the trainer that has finished."""
        while True:
            with contextlib.suppress(Died):
                trainer = self.start(build, steps, **arguments)
                assert not steps.deaths
                return trainer

    def lose_the_fast_tier(self):
        client.end(self.folder)

    def __enter__(self):
        self.folder.supervisor.mkdir(parents=True)
        self._held = lock.acquire(self.folder.supervisor_lock, 1.0)
        return self

    def __exit__(self, *_):
        client.end(self.folder)
        self._held.release()
