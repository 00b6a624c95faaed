"""A recipe's driver, with fault points in the policy's ranks, armed beside the run folder."""

import copy
import os
import signal
import sys
import time
from pathlib import Path

from raykeep.cli.driver import drive
from raykeep.cli.recipe import read_config
from raykeep.recipes.roles import clients
from raykeep.recipes.roles.logprobs import token_logprobs
from raykeep.recipes.roles.policy import Policy
from tests.support.faults import Faults
from tests.support.runs import actor_status


class HookedPolicy(Policy):
    transient = ("faults", "rank", "stale")

    def __init__(self, config, pretrained):
        self.rank = int(os.environ.get("RANK", 0))
        self.faults = Faults(f"{config.run_dir}-faults").of(self.rank)
        self.faults.hook()
        super().__init__(config, pretrained)
        self.trained = 0
        self.stale = copy.deepcopy(self.model) if config.rollout.engine == "vllm" else None

    def train(self, samples, *args):
        self.trained += 1
        while (self.faults.folder / f"hold-{self.trained}").exists():  # so that a kill is in time
            time.sleep(0.05)
        for victims in ("peer", "both"):
            if (order := Path(self.faults.folder, f"kill-{victims}-{self.trained}.0")).exists():
                order.unlink()
                time.sleep(0.5)  # the peer is inside its first gather by now
                peer = actor_status(self.config.run_dir, f"policy/{1 - self.rank}")["pid"]
                for pid in (peer, os.getpid())[: 1 + (victims == "both")]:
                    os.kill(pid, signal.SIGKILL)
        return self._stale_gap(samples) | super().train(samples, *args)

    def _stale_gap(self, samples):
        """How far the engine is from the weights before the last update."""
        if self.stale is None:
            return {}
        gaps = token_logprobs(self.stale, samples, slice(None), self.config) - samples.logprobs
        self.stale.load_state_dict(self.model.state_dict())
        return {"stale_gap": gaps[samples.completion_mask].abs().mean().item()}


if __name__ == "__main__":
    from tests.support import hooked

    clients.Policy = hooked.HookedPolicy
    sys.exit(drive(read_config(sys.argv[1], sys.argv[2:])))
