"""Takes over when a program in CURE's shape runs its experiment, and guards CURE's outer loop."""

import re
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

from raykeep import RaykeepError
from raykeep.integrations import patching
from raykeep.integrations.cure import EXAMPLE, KEPT, NAME
from raykeep.launch import outer_loop

_FROM_SCRATCH = re.compile(r"^start_from_scratch *= *True\b", re.MULTILINE)


def attach() -> None:
    from raykeep.integrations.cure import patches

    async def run(run: Callable[..., Any], experiment: Any, *args: Any, **kwargs: Any) -> Any:
        from raykeep.integrations.cure.main import running

        with running(experiment):
            return await run(experiment, *args, **kwargs)

    if patches.is_cure():
        patching.wrap(patching.find(patches.EXPERIMENT), "run", run)


def attach_to_the_outer_loop() -> None:
    """Say the level of a script that has imported CURE's config, and so runs its stages."""
    config = Path(patching.find("optimization.optimization_config").__file__)
    if not config.with_name("train_utils").joinpath("rl/trainer.py").is_file():
        return
    script = Path(getattr(sys.modules["__main__"], "__file__", ""))
    if script.is_file() and _FROM_SCRATCH.search(script.read_text(errors="replace")):
        _require_nothing_to_undo(script)
    outer_loop.announce(KEPT)


def _require_nothing_to_undo(script: Path) -> None:
    """Keep CURE's own `run.py` from beginning again, before it has emptied the files of results."""
    from raykeep.launch.training import ending_plainly, warn

    with ending_plainly():
        if output := outer_loop.last_output(NAME):
            raise RaykeepError(
                f"{script.name} would begin at iteration 0 again, and write over the model in "
                f"{output} and its results. To go on from that model, set start_from_scratch = "
                f"False, and lower total_steps by the iterations that are done. {EXAMPLE}"
            )
    warn(f"{script.name} cannot go on after a stop, or after a death outside a rank. {EXAMPLE}")
