"""The project's tool, which the tiny model calls by saying "+"."""

import os

from verl.experimental.agent_loop.tool_parser import FunctionCall, ToolParser
from verl.tools.function_tool import function_tool

from tests.support.faults import Faults

faults = Faults(os.environ["FAULTS"])


@ToolParser.register("plus")
class Plus(ToolParser):
    @property
    def stop_token_ids(self):
        return [self.tokenizer.convert_tokens_to_ids("+")]

    async def extract_tool_calls(self, responses_ids, tools=None):
        call = FunctionCall(name="add", arguments='{"a": 1, "b": 2}')
        return self.tokenizer.decode(responses_ids), [call] * (
            responses_ids[-1:] == self.stop_token_ids
        )


@function_tool
def add(a: int, b: int) -> str:
    """Add two numbers.

    Args:
        a: The first.
        b: The second.
    """
    faults.trip("tool")
    return str(a + b)
