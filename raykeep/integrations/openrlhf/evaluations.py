"""Keeps the asynchronous trainer's wait for an evaluation from being taken for a hung step.

The generator evaluates when it gets to a slot that carries such a step. Meanwhile the trainer waits
for vLLM's lock or for its queue, and which of those waits is the long one shows only afterwards.
So until the first result each is timed as a first validation, and from then on as the longest.
"""

from collections.abc import Callable
from typing import Any

from raykeep.integrations.patching import wrap
from raykeep.launch.checkpointed import VALIDATION, Checkpointed


class Evaluations:
    """Times the trainer's waits from the request for an evaluation until its result."""

    def __init__(self, run: Checkpointed, trainer: Any) -> None:
        self._run, self._args = run, trainer.args.eval
        self._asked: int | None = None  # the last step for which one was asked
        self._is_awaited = self._has_a_result = False
        self._waits: list[str] = []
        wrap(trainer.rollout_slots, "put", self._put)
        wrap(trainer.rollout_queue, "get", self._get)
        wrap(trainer, "broadcast_to_vllm", self._wait)

    def _put(self, put: Callable[..., None], step: int, **options: Any) -> None:
        if self._args.dataset and step not in (0, self._asked) and step % self._args.steps == 0:
            self._asked, self._is_awaited = step, True
        put(step, **options)

    def _get(self, get: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        payload = self._wait(get, *args, **kwargs)
        if payload[0] == "eval":
            self._has_a_result, self._is_awaited = bool(self._waits), payload[1] != self._asked
        return payload

    def _wait(self, wait: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if not self._is_awaited:
            return wait(*args, **kwargs)
        if self._has_a_result:
            name = max(self._waits, key=lambda each: self._run.longest(each) or 0.0)
        else:
            self._waits.append(name := f"{VALIDATION} (wait {len(self._waits) + 1})")
        with self._run.doing(name):
            return wait(*args, **kwargs)
