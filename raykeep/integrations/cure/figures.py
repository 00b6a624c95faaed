"""Gathers the metrics of a pass, of which CURE's own trainer logs none."""

import re
import statistics
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from raykeep.integrations import patching
from raykeep.util.log import ignoring

_FIRST_WORDS = "code response length"  # of each iteration's lines in a file of results
_FIGURE = re.compile(r"(BoN setting .*):$|(\w[\w ]*): ([-\d.e]+)", re.MULTILINE)


def of_samples(samples: Any) -> dict[str, float]:
    with ignoring(TypeError, LookupError, ValueError):  # an edited trainer may have other rows
        lengths = [len(each["response"]) for each in samples]
        return {"samples": len(lengths), "response_characters": statistics.fmean(lengths)}
    return {}


def of_the_execution(data: Path) -> dict[str, float]:
    """Return the accuracies that CURE's stages have last written, if that was before the data."""
    figures, prefix = {}, ""
    with ignoring(OSError, ValueError):  # there are none
        newest = max(Path("results").glob("results-rl-*.txt"), key=lambda e: e.stat().st_mtime)
        if newest.stat().st_mtime <= data.stat().st_mtime:
            lines = "".join(newest.read_text().rpartition(_FIRST_WORDS)[1:])
            for setting, name, value in _FIGURE.findall(lines):
                if setting:
                    prefix = "bon_{}/".format("x".join(re.findall(r"\d+", setting)))
                else:
                    figures[prefix + name.replace(" ", "_")] = float(value)
    return figures


def forwarding(writer: Any, log: Callable[[dict[str, Any]], None]) -> ExitStack:
    """Have `log` also take what an edited trainer gives to its TensorBoard writer."""

    def add(add: Callable[..., None], tag: str, scalar_value: Any, *args: Any, **more: Any) -> None:
        add(tag, scalar_value, *args, **more)
        log({} if tag == "step" else {tag: float(scalar_value)})

    return (
        patching.wrap(writer, "add_scalar", add) if hasattr(writer, "add_scalar") else ExitStack()
    )
