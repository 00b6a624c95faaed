"""Mends two ways in which torchrun, and so `accelerate launch`, takes a restart or a stop amiss."""

import time
from collections.abc import Callable
from typing import Any

from raykeep.store.launching import Launch
from raykeep.store.states import RunState
from raykeep.store.stop import read_stop
from raykeep.util.log import ignoring

_POLL_SECONDS = 0.25


def attach() -> None:
    from torch.distributed.elastic.rendezvous.static_tcp_rendezvous import StaticTCPRendezvous
    from torch.distributed.launcher import api

    rendezvous: Any = StaticTCPRendezvous
    rendezvous.next_rendezvous = _in_a_new_store(rendezvous.next_rendezvous)
    api.launch_agent = _silent_at_a_stop(api.launch_agent)


def _in_a_new_store(meet: Callable[[Any], Any]) -> Callable[[Any], Any]:
    """A node that restarts first would find node 0's old store, and start its ranks in vain."""

    def next_rendezvous(handler: Any) -> Any:
        while True:
            is_connecting, met = getattr(handler, "_store", ...) is None, meet(handler)
            key = f"raykeep/node/{handler.rank}"
            if not (is_connecting and handler.rank):
                return met
            with ignoring(RuntimeError):  # which comes when that store has ended
                if handler._store.add(key, 1) == 1:
                    return met
                while handler._store.check([key]):
                    time.sleep(_POLL_SECONDS)
            handler._store = None

    return next_rendezvous


def _silent_at_a_stop(run_the_ranks: Callable[..., Any]) -> Callable[..., Any]:
    """It would report the ranks' exits as a failure, with a traceback."""

    def launch_agent(*args: Any, **kwargs: Any) -> Any:
        try:
            return run_the_ranks(*args, **kwargs)
        except Exception:
            if (launch := Launch.of_this_process()) and read_stop(launch.supervisors_folder):
                raise SystemExit(RunState.STOPPED.exit_code) from None
            raise

    return launch_agent
