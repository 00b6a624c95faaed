"""A plug-in for verl with a reward, a tool and an engine that each hang once when told to."""

import asyncio
import time

from verl.experimental.agent_loop.tool_parser import FunctionCall, ToolParser
from verl.utils.tracking import Tracking

from tests.support import verl_cpu, verl_rollout

FOLDER = verl_cpu.faults.folder


def is_told(name):
    """Say whether this is the one call that finds the file of that name."""
    try:
        (FOLDER / name).unlink()
    except FileNotFoundError:
        return False
    return True


def stuck_score(**sample):
    if is_told("stuck_score"):
        time.sleep(1000)
    return verl_cpu.score(**sample)


async def stuck_tool():
    if is_told("stuck_tool"):
        await asyncio.Event().wait()
    return "3"


async def stuck_engine(self, *args, _generate=verl_rollout.Server.generate, **kwargs):
    if is_told("stuck_engine"):
        await asyncio.sleep(1000)
    kwargs["sampling_params"] |= {"max_tokens": 2}  # which leaves room for the tool
    return await _generate(self, *args, **kwargs)


@ToolParser.register("always")
class CallsTheTool(ToolParser):
    async def extract_tool_calls(self, responses_ids, tools=None):
        return "", [FunctionCall(name="look_up", arguments="{}")]


def log(tracking, data, step, _log=Tracking.log, **others):
    """Tell the one whose step is next, by the files such as `stuck_tool-2`."""
    for path in FOLDER.glob(f"stuck_*-{step + 1}"):
        path.rename(FOLDER / path.name.partition("-")[0])
    _log(tracking, data, step, **others)


verl_rollout.Server.generate, Tracking.log = stuck_engine, log
