"""A second plug-in for verl, with which runs of its V1 trainer repeat bit for bit.

Plain V1 orders a step's samples by uuids and by arrival, and gives every request one seed. Here a
prompt's uid comes from its step and its place there, each of its sessions has a seed of its own,
and the synchronous buffer decides only when nothing is in flight. The asynchronous modes still
depend on timing. All modes poll the queue more often, which makes a test's steps much shorter.

Name it after `tests.support.verl_cpu` in VERL_USE_EXTERNAL_MODULES.
"""

import collections
import os
import sys
import time

from raykeep.util.ownership import after_each_import

POLL_SECONDS = float(os.environ.get("POLL_SECONDS", 0.05))
originals = {}
taken = collections.Counter()  # prompts, by step


def fetch(self):
    from verl.utils.tensordict_utils import get_tensordict

    batch, step = originals[fetch](self), self.global_steps
    uids = [f"{step:06}-{taken[step] + n:06}" for n in range(len(batch))]
    taken[step] += len(batch)
    batch["uid"] = get_tensordict({"uid": uids}).get("uid")
    return batch


async def run_session(self, *args, **prompt):
    if "session_id" in prompt:  # verl's `full_determinism` seeds a request by its priority
        prompt["priority"] = prompt["session_id"]
    return await originals[run_session](self, *args, **prompt)


def read_the_queue(self):
    self.poll_interval = POLL_SECONDS
    originals[read_the_queue](self)
    while self.trainer_mode == "sync" and (self.pending_keys["train"] | self.running_keys["train"]):
        time.sleep(POLL_SECONDS)
        originals[read_the_queue](self)


def select(self, partition_id, sampleable, size):
    uids, trajectories, steps = originals[select](self, partition_id, sorted(sampleable), size)
    return uids, dict(sorted(trajectories.items())), steps


PATCHES = {
    "verl.experimental.agent_loop.agent_loop": [
        ("AgentLoopWorker", "_run_agent_loop", run_session)
    ],
    "verl.trainer.ppo.v1.trainer_base": [("PPOTrainer", "_fetch_one_gen_batch", fetch)],
    "verl.trainer.ppo.v1.replay_buffer": [
        ("ReplayBuffer", "_sync_metadata_from_transfer_queue", read_the_queue),
        ("ReplayBuffer", "_select_prompt_uids", select),
    ],
}


class Patcher:
    """It waits for each module, as the first plug-in may not have registered its platform yet."""

    def patch(self, module):
        for owner, name, function in PATCHES.get(module.__name__, ()):
            if (cls := getattr(module, owner, None)) and function not in originals:
                originals[function] = getattr(cls, name)
                setattr(cls, name, function)


patcher = Patcher()
after_each_import(patcher.patch)
for each in PATCHES.keys() & sys.modules.keys():
    patcher.patch(sys.modules[each])
