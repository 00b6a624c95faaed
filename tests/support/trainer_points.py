"""Gives a job of the Hugging Face Trainer the points of `cpu_hooks`, on its last rank.

They are `update`, `own-save` in one of the Trainer's checkpoints, `final-save`, and `copy` in the
middle of a copy to the fast tier.
"""

import functools
import os

from raykeep.integrations import patching
from tests.support.on_cpu.cpu_hooks import before, point


def _on_the_last_rank(name):
    if int(os.environ.get("RANK", 0)) + 1 == int(os.environ.get("WORLD_SIZE", 1)):
        point(name)


@functools.cache
def install():
    from transformers import Trainer
    from transformers.trainer_callback import CallbackHandler

    from raykeep.actor.saving.arena import Draft

    def save_rng_state(original, *args):
        _on_the_last_rank("own-save")
        return original(*args)

    def save_model(original, trainer, *args, **kwargs):
        if not trainer.is_in_train:
            _on_the_last_rank("final-save")
        return original(trainer, *args, **kwargs)

    before(CallbackHandler, "on_optimizer_step", lambda *_, **__: _on_the_last_rank("update"))
    # Not with `before`, whose patches count as a user's overrides and get no draft.
    patching.wrap(Trainer, "_save_rng_state", save_rng_state)
    patching.wrap(Trainer, "save_model", save_model)
    before(Draft, "commit", lambda *_: _on_the_last_rank("copy"))
