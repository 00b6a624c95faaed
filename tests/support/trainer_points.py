"""Gives a job of the Hugging Face Trainer the points of `cpu_hooks`, on its last rank.

They are `update`, `own-save` in one of the Trainer's checkpoints, `final-save`, and `copy` in the
middle of a copy to the fast tier.
"""

import functools
import os

from tests.support.on_cpu.cpu_hooks import before, point


def _on_the_last_rank(name):
    if int(os.environ.get("RANK", 0)) + 1 == int(os.environ.get("WORLD_SIZE", 1)):
        point(name)


@functools.cache
def install():
    from transformers import Trainer
    from transformers.trainer_callback import CallbackHandler

    from raykeep.actor.saving.arena import Draft

    def on_save_model(trainer, *_, **__):
        if not trainer.is_in_train:
            _on_the_last_rank("final-save")

    before(CallbackHandler, "on_optimizer_step", lambda *_, **__: _on_the_last_rank("update"))
    before(Trainer, "_save_rng_state", lambda *_: _on_the_last_rank("own-save"))
    before(Trainer, "save_model", on_save_model)
    before(Draft, "commit", lambda *_: _on_the_last_rank("copy"))
