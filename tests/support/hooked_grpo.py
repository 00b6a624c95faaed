"""The GRPO driver, with fault points in the policy's ranks, armed beside the run folder."""

import os
import signal
import sys
import time
from pathlib import Path

from raykeep.cli.driver import drive
from raykeep.cli.recipe import read_config
from raykeep.recipes.grpo import loop
from raykeep.recipes.grpo.roles import Policy
from tests.support.faults import Faults
from tests.support.runs import actor_status


class HookedPolicy(Policy):
    transient = ("faults", "rank")

    def __init__(self, config, pretrained):
        self.rank = int(os.environ["RANK"])
        self.faults = Faults(f"{config.run_dir}-faults").of(self.rank)
        self.faults.hook()
        super().__init__(config, pretrained)
        self.trained = 0

    def train(self, *args):
        self.trained += 1
        for victims in ("peer", "both"):
            if (order := Path(self.faults.folder, f"kill-{victims}-{self.trained}.0")).exists():
                order.unlink()
                time.sleep(0.5)  # the peer is inside its first gather by now
                peer = actor_status(self.config.run_dir, f"policy/{1 - self.rank}")["pid"]
                for pid in (peer, os.getpid())[: 1 + (victims == "both")]:
                    os.kill(pid, signal.SIGKILL)
        return super().train(*args)


if __name__ == "__main__":
    from tests.support import hooked_grpo

    loop.Policy = hooked_grpo.HookedPolicy
    sys.exit(drive(read_config("conf/grpo.yaml", sys.argv[1:])))
