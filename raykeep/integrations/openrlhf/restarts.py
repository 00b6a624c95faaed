"""Runs an OpenRLHF job at the level Checkpoints: it goes on from its last whole checkpoint.

That lies in the run's own folder below `ckpt.path`, where OpenRLHF's rotation cannot remove it. It
has the policy and the critic of one step in OpenRLHF's format, and beside them what OpenRLHF leaves
out: the moving average, the KL controller, the ranks' generators and their untrained samples.
"""

import os
import pickle
import shutil
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import ray

from raykeep import RaykeepError
from raykeep.integrations.openrlhf import in_rank, prompts
from raykeep.integrations.openrlhf.checkpoints import Checkpoints
from raykeep.integrations.openrlhf.evaluations import Evaluations
from raykeep.integrations.openrlhf.place import LOADER, Place, best_of, place_in, trained_groups
from raykeep.integrations.openrlhf.tracking import Trackers
from raykeep.integrations.patching import wrap
from raykeep.launch.checkpointed import SAVE, STEP, VALIDATION, Checkpointed
from raykeep.launch.training import warn
from raykeep.util.log import ignoring

_VERSION = 1
_TIMES_A_SAVE = 20  # between the saves of a job with no `save_steps`, which so cost it 5%
_OF_THE_TRAINER = "trainer.pkl"


class Steps:
    """Follows the synchronous trainer, or the training half of the asynchronous one."""

    _trainer: Any
    _generator: Any  # the asynchronous trainer's actor
    _prompts: str

    def __init__(
        self,
        run: Checkpointed,
        checkpoints: Checkpoints,
        trackers: Trackers,
        budget: int | str | None,
    ) -> None:
        self._budget = [] if budget is None else [budget]
        self._run, self._checkpoints, self._trackers = run, checkpoints, trackers
        self._stored = _read(run.checkpoint) if run.checkpoint else None
        step: int | None = self._stored["place"]["global_step"] if self._stored else None
        checkpoints.begin_after(step)
        self._saved = step or checkpoints.first
        self._saved_at = time.monotonic()
        self._place = place_in({})
        self._has_trained = False  # since the last step's end
        self._can_save = True
        self._until_the_end = ExitStack()

    @contextmanager
    def running(self) -> Iterator[None]:
        with self._run.running(self._saved, on_stop=lambda: None), self._until_the_end:
            yield

    def on_generator(self, handle: Any) -> None:
        self._generator = handle

    def take_over(self, trainer: Any) -> None:
        self._trainer = trainer
        self._checkpoints.follow(trainer.actor_model_group)
        wrap(trainer, "fit", self._fit)
        wrap(trainer, "init_checkpoint_states", self._begin)
        wrap(trainer, "save_logs_and_checkpoints", self._report)
        if hasattr(trainer, "evaluate"):
            wrap(trainer, "evaluate", self._evaluate)
        if trainer.args.train.async_enable:
            Evaluations(self._run, trainer)
            wrap(trainer.rollout_queue, "get", self._after_a_step)
        else:
            wrap(trainer.samples_generator, "generate_samples", self._after_a_step)

    def _begin(self, _: object) -> Place:
        checkpoints = self._checkpoints
        self._on_ranks(checkpoints.roles, _stage_saves, *self._budget)
        self._look_at_the_folder()
        if (args := self._trainer.args).train.async_enable:
            self._prompts = ray.get(self._generator.__ray_call__.remote(prompts.hash_of))
        else:
            self._prompts = prompts.hash_of(self._trainer)
        if self._stored:
            prompts.require_the_same(self._stored["prompts"], self._prompts, args)
            self._on_ranks(checkpoints.roles, _load, str(self._run.checkpoint))
            self._place = self._stored["place"]
            if args.algo.kl.target:  # a fixed one follows the command
                self._trainer.kl_ctl.value = self._stored["kl"]
        elif checkpoints.first:
            roles, folder = checkpoints.roles_to_load(), str(checkpoints.folder)
            self._place = place_in(self._on_ranks(roles, in_rank.load, folder)[0])
        if self._saved:
            self._place |= checkpoints.best()
        self._trackers.begin_after(self._saved)
        self._run.on_step(self._saved, None)
        return dict(self._place)

    def _look_at_the_folder(self) -> None:
        """Make no saves unless all ranks see it: nothing could load them, or remove them all."""
        checkpoints = self._checkpoints
        checkpoints.own.mkdir(parents=True, exist_ok=True)
        with tempfile.NamedTemporaryFile(dir=checkpoints.own) as file:
            self._can_save = all(self._on_ranks(checkpoints.roles, _sees, file.name))
        if not self._can_save:
            warn(
                f"not every rank sees this node's {checkpoints.folder}, so raykeep makes no "
                "checkpoints, and a restart or a stop loses the steps of this start. Give "
                "--ckpt.path a folder that all nodes share"
            )

    def _fit(self, fit: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        fit(*args, **kwargs)
        if (step := self._place["global_step"]) > self._saved and self._can_save:
            self._save()
        self._run.on_step(step, step)
        self._until_the_end.enter_context(self._run.doing(SAVE))

    def _report(self, report: Callable[..., None], step: int, logs: Any, states: Place) -> None:
        self._place, self._has_trained = place_in(states), True
        # From such a state OpenRLHF would go through the finished episode once more.
        self._place["episode"] += bool(states[LOADER].get("_iterator_finished"))
        self._run.require_no_death()
        with self._run.doing(SAVE if self._is_asked_for(step) else STEP):
            report(step, logs, states)

    def _evaluate(self, evaluate: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        with self._run.doing(VALIDATION):
            return evaluate(*args, **kwargs)

    def _after_a_step(self, ask: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        self._trackers.end_step()
        if self._has_trained:
            self._has_trained, step = False, self._place["global_step"]
            if self._can_save and (self._run.is_stopping or self._is_due(step)):
                self._save()
            self._run.on_step(step, None)
            if self._run.is_stopping and not self._can_save:
                raise SystemExit(os.EX_TEMPFAIL)  # the exit code of a stop
        return ask(*args, **kwargs)

    def _is_asked_for(self, step: int) -> bool:
        every = self._trainer.args.ckpt.save_steps
        return bool(every > 0 and step % every == 0)

    def _is_due(self, step: int) -> bool:
        """With no `save_steps`, the first is made at once, which shows what one costs."""
        if 0 < self._trainer.args.ckpt.save_steps < float("inf"):
            return self._is_asked_for(step)
        waited, seconds = time.monotonic() - self._saved_at, self._run.longest(SAVE) or 0.0
        return self._run.checkpoint is None or waited >= _TIMES_A_SAVE * seconds

    def _save(self) -> None:
        trainer, checkpoints, step = self._trainer, self._checkpoints, self._place["global_step"]
        self._run.require_no_death()
        with self._run.doing(SAVE):
            folder, tag = checkpoints.own / f"step-{step}", f"global_step{step}"
            shutil.rmtree(folder, ignore_errors=True)
            folder.mkdir(parents=True)
            place = self._place | best_of(trainer)
            is_there = self._is_asked_for(step) and self._link(folder, tag)
            self._on_ranks(checkpoints.roles, _save, str(folder), None if is_there else tag, place)
            stored = {"version": _VERSION, "place": place, "kl": trainer.kl_ctl.value}
            stored |= {"prompts": self._prompts}
            (folder / _OF_THE_TRAINER).write_bytes(pickle.dumps(stored))
            self._run.on_saved(folder, step)
            for earlier in {*checkpoints.own.glob("step-*")} - {folder}:
                shutil.rmtree(earlier)
        self._saved, self._saved_at = step, time.monotonic()

    def _link(self, folder: Path, tag: str) -> bool:
        """Take the checkpoint that OpenRLHF has just written, if it has, and storage has links."""
        with ignoring(OSError):
            for role in self._checkpoints.roles:
                theirs = self._checkpoints.folder / role / tag
                shutil.copytree(theirs, folder / role / tag, copy_function=os.link)
                (folder / role / in_rank.LATEST).write_text(tag)
            return True
        for role in self._checkpoints.roles:  # or a save would write through the links
            shutil.rmtree(folder / role, ignore_errors=True)
        return False

    def _on_ranks(self, roles: list[str], function: Callable[..., Any], *args: Any) -> list[Any]:
        """Call it on one group after the other, as they may have their GPUs in turn."""
        groups = trained_groups(self._trainer, roles)
        return [
            result
            for group in groups
            for result in ray.get(group.async_run_method("__ray_call__", function, *args))
        ]


def _read(folder: Path) -> dict[str, Any]:
    if not (folder / _OF_THE_TRAINER).exists():
        raise RaykeepError(
            f"this job's last checkpoint, {folder}, is gone; put it back, or use another --dir"
        )
    stored: dict[str, Any] = pickle.loads((folder / _OF_THE_TRAINER).read_bytes())
    if stored["version"] > _VERSION:
        raise RaykeepError(f"a newer raykeep has written {folder}")
    return stored


def _stage_saves(rank: Any, *budget: int | str) -> None:
    in_rank.stage_saves(*budget)


def _sees(rank: Any, path: str) -> bool:
    return os.path.exists(path)


def _average_of(rank: Any) -> list[Any]:
    """Return this rank's part of the moving average of the policy, if there is one."""
    parameters = rank.ema_model.parameters() if getattr(rank, "ema_model", None) else ()
    return [getattr(each, "ds_tensor", each).data for each in parameters]


def _file_of(rank: Any, folder: str) -> Path:
    return Path(folder, f"rank{in_rank.engine_of(rank)[1]}-{rank.strategy.get_rank()}.pt")


def _save(rank: Any, folder: str, tag: str | None, place: Place) -> None:
    import torch

    if tag is not None:
        engine, name = in_rank.engine_of(rank)
        engine.save_checkpoint(os.path.join(folder, name), tag=tag, client_state=place)
    counts, samples = dict(rank.strategy.time_steps), rank.trainer.replay_buffer.items
    torch.save((_average_of(rank), counts, samples, torch.get_rng_state()), _file_of(rank, folder))


def _load(rank: Any, folder: str) -> None:
    import torch

    in_rank.load(rank, folder)
    stored = torch.load(_file_of(rank, folder), "cpu", weights_only=False, mmap=True)
    average, counts, rank.trainer.replay_buffer.items, generator = stored
    for own, values in zip(_average_of(rank), average, strict=True):
        own.copy_(values)
    rank.strategy.time_steps.update(counts)
    torch.set_rng_state(generator)
