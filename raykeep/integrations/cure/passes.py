"""Makes a step of each pass that CURE's own `train` takes over a data file.

A resume runs that loop from its start, and the passes that are finished do nothing in it.
"""

import asyncio
import hashlib
import math
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import raykeep
from raykeep.integrations import patching
from raykeep.integrations.cure import figures
from raykeep.launch.series import Series
from raykeep.util.log import ignored

# A checkpoint follows a pass if it takes no longer than this, or than that share of the pass.
_QUICK_SECONDS, _SHARE_OF_A_PASS = 10.0, 0.25
_ADVICE = (
    "If that is not state, give the trainer's class `raykeep_transient`, a tuple of such paths"
)


class DataFiles:
    """The files that a training reads, in their order, as they were at its start."""

    def __init__(self, config: Any) -> None:
        is_separate = config.separate_training == True  # noqa: E712 (as CURE has it)
        keys = ("rl_code_data", "rl_case_data") if is_separate else ("rl_data",)
        self.paths = {key: Path(getattr(config, key)) for key in keys}
        self.hashes = self._hashes_now()

    def require_unchanged(self) -> None:
        if changed := [key for key, each in self._hashes_now().items() if each != self.hashes[key]]:
            path = self.paths[changed[0].removesuffix("_content")]
            raise raykeep.RaykeepError(f"{path} has changed since this training began")

    def _hashes_now(self) -> dict[str, str]:
        try:
            return {
                f"{key}_content": hashlib.sha256(path.read_bytes()).hexdigest()[:16]
                for key, path in self.paths.items()
            }
        except OSError as error:
            raise raykeep.RaykeepError(
                f"CURE's data in {error.filename} cannot be read: {error.strerror}"
            ) from error


class Passes:
    def __init__(self, run: raykeep.Run, series: Series, data: DataFiles) -> None:
        self._run, self._series, self._data = run, series, data
        self._first, self._count = series.first_step, len(data.paths)
        self._begun = 0  # passes, the finished ones included
        self._steps: Iterator[int] | None = None
        self._step: float = -1  # that is under way; infinite after the last
        self._is_repeat = False  # the pass was finished in an earlier launch
        self._is_published = False
        self._save_seconds = self._began = 0.0  # of a checkpoint; when the pass began
        self._trainer: Any = None

    def following(self, trainer_class: type, group_class: type) -> ExitStack:
        """Follow the trainer's loop, until the returned stack is closed."""
        stack = ExitStack()
        stack.enter_context(patching.wrap(trainer_class, "train", self._train))
        stack.enter_context(patching.wrap(group_class, "async_save_model", self._save))
        return stack

    async def _train(self, train: Callable[..., Any], trainer: Any, *args: Any, **more: Any) -> Any:
        run, self._trainer = self._run, trainer
        run.loop_is_in("train_utils", advice=_ADVICE)
        run.transient("self.tokenizer", *getattr(trainer, "raykeep_transient", ()))
        run.watch("self", trainer)
        with (
            patching.wrap(trainer, "make_experience", self._make_experience),
            patching.wrap(trainer, "ppo_local_train_policy", self._update),
            figures.forwarding(getattr(trainer, "writer", None), self._log),
        ):
            result = await train(trainer, *args, **more)
        await self._advance_to(math.inf)
        if not self._is_published:
            self._series.publish()
        return result

    async def _make_experience(self, make: Callable[..., Any], *args: Any, **more: Any) -> Any:
        """A pass begins here. Any more passes than there are files belong to the last step."""
        if self._is_published:
            raise raykeep.RaykeepError(
                "this trainer trains on after it has saved its model and read each data file, "
                "which raykeep cannot keep; run it without `raykeep launch`"
            )
        step = self._first + min(self._begun, self._count - 1)
        self._begun += 1
        if step >= self._run.step:
            await self._advance_to(step)
        self._is_repeat = step != self._step
        if self._is_repeat:
            return None
        self._data.require_unchanged()
        result = await make(*args, **more)
        self._log(figures.of_samples(next(iter(args), None)))
        if step == self._first:
            self._log(figures.of_the_execution(next(iter(self._data.paths.values()))))
        return result

    async def _update(self, update: Callable[..., Any], *args: Any, **more: Any) -> Any:
        if self._is_repeat:
            return None
        result = await update(*args, **more)
        self._log((await self._trainer.policy_model.async_run_method("raykeep_figures"))[0])
        return result

    async def _save(self, save: Callable[..., Any], *args: Any, **more: Any) -> Any:
        """The last step is finished first, so that a death in the save costs only the save."""
        is_last = self._begun >= self._count
        await self._advance_to(math.inf if is_last else self._first)
        result = await save(*args, **more)
        if is_last:
            self._series.publish()
            self._is_published = True
        return result

    def _log(self, values: dict[str, Any]) -> None:
        if not self._is_repeat:
            self._run.log(**values)

    async def _advance_to(self, step: float) -> None:
        """Finish the steps before that one. The first time, a resume restores everything.

        That happens in a task of its own, as a resume would otherwise take the trainer's loop for
        one that it must put back in its place.
        """

        async def advance() -> BaseException | None:
            try:
                self._finish_steps_before(step)
            except BaseException as error:  # asyncio would raise a stop outside `raykeep.start`
                ignored(error)
                return error
            return None

        if error := await asyncio.create_task(advance()):
            raise error

    def _finish_steps_before(self, step: float) -> None:
        if self._steps is None:
            began, total = time.monotonic(), self._first + self._count
            self._steps = self._run.steps(total, first=self._first, progress=False)
            self._save_seconds = time.monotonic() - began  # it saves or loads
        before = self._step
        while self._step < step:
            self._step = next(self._steps, math.inf)
        # Without it, a stop or the death of a small model's rank would have the pass replayed.
        allowed = max(_QUICK_SECONDS, _SHARE_OF_A_PASS * (time.monotonic() - self._began))
        if self._save_seconds < allowed and 0 <= before < self._step < math.inf:
            self._run.checkpoint()
        self._began = time.monotonic() if before < self._step else self._began
