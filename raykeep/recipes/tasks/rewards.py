"""Sums the reward functions with their weights. A sample on which one fails is left out."""

import math
import os
import re
import sys
import tempfile
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from statistics import fmean
from typing import Any

import ray
from ray.exceptions import GetTimeoutError, RayError
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

import raykeep
from raykeep import RaykeepError
from raykeep.recipes.config import Reward
from raykeep.recipes.tasks.conventions import RewardInput
from raykeep.recipes.tasks.reward_worker import (
    BUILT_IN,
    Reply,
    RewardWorker,
    split_name,
)
from raykeep.recipes.tasks.splits import print_warning
from raykeep.util.source_hash import source_hash

_COMPLETION = "; the completion was "
LOADING_SECONDS = 600.0
_STACKS_AT = 0.7  # of the timeout
_FRAME = re.compile(r'File "(.+)", line (\d+),? in (\S+)')
_PYTHONS = re.compile(rf"<frozen|{re.escape(os.path.dirname(os.__file__))}/(?!site-packages)")
_HANGS_OF_A_ROW, _ROWS_THAT_HANG = 2, 3  # each costs a timeout


@dataclass
class Scores:
    totals: list[float]  # NaN where a function failed, or none applied
    metrics: dict[str, float] = field(default_factory=dict)
    errors: dict[int, str] = field(default_factory=dict)  # by sample

    @property
    def mean(self) -> float:
        known = [each for each in self.totals if not math.isnan(each)]
        return fmean(known) if known else math.nan


def code_of(config: Reward) -> str:
    """Hash the code of the user's own functions."""
    return source_hash(split_name(name)[0] for name in config.functions if name not in BUILT_IN)


class Rewards:
    def __init__(self, config: Reward, answer: str, steps: int) -> None:
        self._config = config
        self._answer = answer
        self._steps = steps
        self._worker: Any = None
        self._code = ""  # that the first worker loaded
        self._traceback = ""  # of the last error of the function that is being called
        self._places: set[str] = set()  # at which a reward has been stuck
        labels = [name if name in BUILT_IN else split_name(name)[1] for name in config.functions]
        self._labels = [f"{x}-{n}" if labels.count(x) > 1 else x for n, x in enumerate(labels, 1)]

    def start(self) -> None:
        """Start the worker on the driver's node, which sees the user's files."""
        here = NodeAffinitySchedulingStrategy(ray.get_runtime_context().get_node_id(), soft=False)
        configured: Any = ray.remote(RewardWorker).options(num_cpus=0, scheduling_strategy=here)
        self._worker = configured.remote(
            self._answer, self._config.pattern, os.getcwd(), sys.path, self._config.completions
        )
        try:
            loading = self._worker.load.remote(self._config.functions)
            error = ray.get(loading, timeout=LOADING_SECONDS)
        except RayError as failure:
            error = f"reward.functions: importing them hung or crashed ({type(failure).__name__})"
        if error is not None:
            raise RaykeepError(error)
        before, self._code = self._code, code_of(self._config)
        if before and before != self._code:
            raise RaykeepError(
                f"the reward code was {before!r} and is now {self._code!r}, which its restarted "
                "process would use. Put it back to resume, or give --allow-change"
            )

    def score(self, attempts: Sequence[RewardInput], step: int) -> Scores:
        scores, config = Scores([0.0] * len(attempts)), self._config
        weights, applied = config.weights or [1.0] * len(config.functions), set[int]()
        for name, label, weight in zip(config.functions, self._labels, weights, strict=True):
            self._traceback = ""
            reply, errors = self._values(name, attempts, step)
            known = {n: v for n, v in enumerate(reply.values) if v is not None and n not in errors}
            for n, value in known.items():
                scores.totals[n] += weight * value
            applied |= known.keys()
            scores.metrics |= {f"reward/{key}": value for key, value in reply.metrics.items()}
            scores.metrics |= {f"reward/{label}": fmean(known.values())} if known else {}
            messages = {n: _account(label, attempts[n], error) for n, error in errors.items()}
            if messages and (config.strict or len(messages) == len(attempts)):
                every = "" if config.strict else "; it failed on every sample of the batch"
                cause = RuntimeError(f"\n{self._traceback}") if self._traceback else None
                raise RaykeepError(next(iter(messages.values())) + every) from cause
            scores.errors |= messages
        for n in {*scores.errors, *(set(range(len(attempts))) - applied)}:
            scores.totals[n] = math.nan
        of_each_kind = {text.partition(_COMPLETION)[0]: text for text in scores.errors.values()}
        for text in of_each_kind.values():
            print_warning(text)
        return scores

    def _values(
        self, name: str, attempts: Sequence[RewardInput], step: int
    ) -> tuple[Reply, dict[int, str]]:
        reply, errors = self._call(name, attempts, step), dict[int, str]()
        if (of_the_batch := reply.error) is not None:
            if of_the_batch.startswith("returned"):  # which no row explains
                raise RaykeepError(f"the reward {name} {of_the_batch}")
            reply, errors = self._one_by_one(name, attempts, step)
            if not errors:
                text = f"the reward {name} {of_the_batch}, but on no sample alone"
                print_warning(text)
        for n, value in enumerate(reply.values):
            if value is not None and not math.isfinite(value):
                errors[n] = f"returned {value}"
        return reply, errors

    def _one_by_one(
        self, name: str, attempts: Sequence[RewardInput], step: int
    ) -> tuple[Reply, dict[int, str]]:
        values, errors, hangs = [], dict[int, str](), Counter[str]()
        for n, attempt in enumerate(attempts):
            where, reply = attempt.problem.row.where, Reply([], {}, self._hung)
            if hangs[where] < _HANGS_OF_A_ROW:
                reply = self._call(name, [attempt], step)
            values.append(None if reply.error else reply.values[0])
            errors |= {n: reply.error} if reply.error else {}
            hangs += Counter([where] * (reply.error == self._hung))
            if len(hangs) == _ROWS_THAT_HANG:
                raise RaykeepError(
                    f"{_account(name, attempt, self._hung)}; so it did on other rows"
                )
        return Reply(values, {}), errors

    @property
    def _hung(self) -> str:
        return f"did not return within reward.timeout, {self._config.timeout:g} s"

    def _call(self, name: str, attempts: Sequence[RewardInput], step: int) -> Reply:
        error = "crashed its process"
        for _ in range(2):  # it may have been killed from outside
            if self._worker is None:
                self.start()
            with tempfile.NamedTemporaryFile("r", errors="replace") as stacks:
                watch = stacks.name, _STACKS_AT * self._config.timeout
                try:
                    call = name, attempts, step, self._steps
                    calling = self._worker.watched_call.remote(*watch, *call)
                    reply: Reply = ray.get(calling, timeout=self._config.timeout)
                except RayError as failure:
                    ray.kill(self._worker)
                    self._worker = None
                    if isinstance(failure, GetTimeoutError):
                        self._say_where(name, stacks.read())
                        return Reply([], {}, self._hung)
                else:
                    self._traceback = reply.traceback or self._traceback
                    return reply
        return Reply([], {}, error)

    def _say_where(self, name: str, stacks: str) -> None:
        """Print the frames that are not raykeep's, Ray's or Python's own, once for each place."""
        own = os.path.dirname(raykeep.__file__), os.path.dirname(ray.__file__)
        frames = [
            f"{function} ({file}:{line})"
            for file, line, function in _FRAME.findall(stacks)
            if not file.startswith(own) and not _PYTHONS.match(file)
        ]
        where = "\n  ".join(dict.fromkeys(frames))
        if where and where not in self._places:
            self._places.add(where)
            print_warning(f"the reward {name} was stuck, and its process is restarted:\n  {where}")


def _account(label: str, attempt: RewardInput, error: str) -> str:
    where = attempt.problem.row.where
    return f"{where}: the reward {label} {error}{_COMPLETION}{attempt.text[:200]!r}"
