"""A further plug-in for verl, whose reward, agent loop and update fail at the steps that are armed.

Name it last in VERL_USE_EXTERNAL_MODULES, and its `score` as the reward.
"""

import socket
import sys

import requests

from raykeep.store.folder import RunFolder
from raykeep.store.mark import finished_steps
from raykeep.util.ownership import after_each_import
from tests.support import verl_cpu

FOLDER = verl_cpu.faults.folder


def is_armed(what):
    """Uses up one file `WHAT-STEP.*`, unless that is `WHAT-STEP.always`."""
    for path in FOLDER.glob(f"{what}-{finished_steps(RunFolder(FOLDER.parent / 'run'))}.*"):
        if path.suffix != ".always":
            path.unlink(missing_ok=True)
        return True
    return False


def ask_a_service_that_is_down():
    with socket.socket() as deaf, requests.Session() as session:
        deaf.bind(("127.0.0.1", 0))
        session.trust_env = False
        session.post(f"http://127.0.0.1:{deaf.getsockname()[1]}/judge", timeout=10)


def score(*args, **kwargs):
    if is_armed("reward"):
        ask_a_service_that_is_down()
    return verl_cpu.score(*args, **kwargs)


class Patcher:
    def patch(self, module):
        if cls := vars(module).get("SingleTurnAgentLoop"):
            self._before(cls, "run", "tool", ask_a_service_that_is_down)
        if cls := vars(module).get("FSDPEngine"):
            self._before(cls, "optimizer_step", "update", self._run_out)

    def _run_out(self):
        raise RuntimeError("CUDA out of memory. Tried to allocate 2.00 GiB")

    def _before(self, cls, name, what, fail):
        def failing(*args, **kwargs):
            if is_armed(what):
                fail()
            return real(*args, **kwargs)

        if (real := getattr(cls, name)).__module__ != __name__:
            setattr(cls, name, failing)


patcher = Patcher()
after_each_import(patcher.patch)
for name in [each for each in sys.modules if each.startswith("verl.")]:
    patcher.patch(sys.modules[name])
