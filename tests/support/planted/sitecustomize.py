"""Makes a recipe's driver send one step's update with a harm. PLANTED has the step and a factor."""

import os
import sys

if "raykeep.cli.driver" in sys.orig_argv:
    from raykeep.recipes.roles import clients, schedule
    from tests.support.planted.policy import Harmed

    STEP, FACTOR = os.environ["PLANTED"].split()
    learning_rate = schedule.learning_rate

    def with_the_harm(training, step, steps):
        rate = learning_rate(training, step, steps)
        return (rate, float(FACTOR)) if step == int(STEP) else rate

    clients.Policy, schedule.learning_rate = Harmed, with_the_harm
