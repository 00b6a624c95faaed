"""Takes over OpenRLHF's `train(args)`, which starts Ray, builds every actor, trains and saves.

A module that is run by `-m` or as a file cannot be patched after its import. But it has defined
`train` by the time that it parses its flags, and so has a project's own copy of it.
"""

import sys
from argparse import ArgumentParser
from collections.abc import Callable
from functools import cache, partial
from typing import Any

from raykeep.integrations.openrlhf.patches import MAIN
from raykeep.integrations.patching import find, wrap


@cache
def attach() -> None:
    wrap(ArgumentParser, "parse_args", _parse_args)


def attach_to_the_module() -> None:
    """For a program that imports OpenRLHF's main module, and calls `train` itself."""
    _take_over(vars(find(MAIN)))


def _parse_args(parse_args: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    _take_over(sys._getframe(2).f_globals)
    return parse_args(*args, **kwargs)


def _take_over(variables: dict[str, Any]) -> None:
    if "RayActorGroup" in getattr(variables.get("train"), "__globals__", ()):
        variables["train"] = partial(_train, variables["train"])


def _train(train: Callable[..., Any], args: Any, *more: Any, **named: Any) -> Any:
    from raykeep.integrations.openrlhf.main import running

    with running(args):
        return train(args, *more, **named)
