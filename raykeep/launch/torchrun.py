"""Has torchrun exit in silence when its ranks end for a stop, which it takes for a failure."""

from collections.abc import Callable
from typing import Any

from raykeep.store.launching import Launch
from raykeep.store.states import RunState
from raykeep.store.stop import read_stop


def attach() -> None:
    from torch.distributed.launcher import api

    run_the_ranks: Callable[..., Any] = api.launch_agent

    def launch_agent(*args: Any, **kwargs: Any) -> Any:
        try:
            return run_the_ranks(*args, **kwargs)
        except Exception:
            if (launch := Launch.of_this_process()) and read_stop(launch.supervisors_folder):
                raise SystemExit(RunState.STOPPED.exit_code) from None
            raise

    api.launch_agent = launch_agent
