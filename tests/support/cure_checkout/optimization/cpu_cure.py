"""Tells raykeep that this trainer's pass is a loop that it may split, as it does CURE's own."""

import sys

from cpu_hooks import after_import


@after_import("raykeep.integrations.cure.parts")
def _known(parts):
    if actors := sys.modules.get("train_utils.rl.actors"):
        loop = parts.hash_of_loop(actors.PPORayActorGroup, actors.PolicyRayActorBase)
        parts.KNOWN_LOOPS.add(loop)
