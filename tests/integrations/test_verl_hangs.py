"""Under verl a stuck reward, tool or engine is named, and only its actor is restarted."""

import importlib.util

import pytest

from tests.support.runs import run_python, status
from tests.support.verl_job import ACTOR, broken_rules, environment, overrides, write_task

pytestmark = [
    *(pytest.mark.trainer, pytest.mark.verl, pytest.mark.timeout(900)),
    pytest.mark.skipif(not importlib.util.find_spec("verl"), reason="needs verl"),
]

TOOLS = '''
from verl.tools.function_tool import function_tool
from tests.support import verl_stuck

@function_tool
async def look_up():
    """Look the answer up."""
    return await verl_stuck.stuck_tool()
'''


def test_a_reward_a_tool_and_an_engine_each_hang_once(tmp_path, run_dir, faults, timeouts):
    timeouts(stuck=6, stalled=15)
    (tmp_path / "tools.py").write_text(TOOLS)
    words = [
        *overrides(write_task(tmp_path), steps=4, strategy="fsdp", v1=True),
        *("trainer.val_before_train=True", "data.max_response_length=24"),
        "reward.custom_reward_function.path=pkg://tests.support.verl_stuck",
        "reward.custom_reward_function.name=stuck_score",
        f"{ACTOR}.rollout.agent.default_agent_loop=tool_agent",
        f"{ACTOR}.rollout.multi_turn.max_assistant_turns=2",
        f"{ACTOR}.rollout.multi_turn.format=always",
        f"{ACTOR}.rollout.multi_turn.function_tool_path={tmp_path / 'tools.py'}",
    ]
    for name in ("stuck_score", "stuck_tool-3", "stuck_engine-4"):  # the first in the validation
        (faults.folder / name).touch()
    command = "-m", "raykeep", "verl", "--dir", run_dir, *words
    run_python(tmp_path, *command, env=environment(faults, "verl_stuck"), cwd=tmp_path)
    found = status(run_dir)
    assert (found["launch"], found["step"], broken_rules(faults)) == (1, 4, [])
    assert [
        (each["cause"], each["outcome"], each["evidence"][0].partition(" (")[0])
        for each in found["incidents"]
    ] == [
        ("hang", "recovered", "reward_loop_worker_0.compute_score is stuck in stuck_score"),
        ("hang", "recovered", "agent_loop_worker_0.roll_out is stuck in stuck_tool"),
        ("hang", "recovered", "server_0.generate is stuck in stuck_engine"),
    ]
