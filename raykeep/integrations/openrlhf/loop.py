"""Makes each of OpenRLHF's `global_step`s one step of the run.

A step is finished when `fit` has trained and asks for more samples, or returns. So it includes its
logs, its checkpoint and its evaluation. A resume goes through OpenRLHF's own way of resuming.
"""

import copy
import json
import math
from collections import deque
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import ray

import raykeep
from raykeep.integrations.openrlhf import prompts
from raykeep.integrations.openrlhf.checkpoints import Checkpoints
from raykeep.integrations.openrlhf.place import LOADER, Place, best_of, place_in, trained_groups
from raykeep.integrations.openrlhf.tracking import Trackers
from raykeep.integrations.patching import wrap
from raykeep.util.log import ignoring

_VERSION = 1
# What OpenRLHF's own trainer holds: each launch makes its own, or `Loop` has it. The run keeps
# the rest by itself, which is the KL controller and whatever an edited trainer adds.
_OF_FIT = (
    *(
        "episode",
        "global_step",
        "total_consumed_prompts",
        "pbar",
        "checkpoint_states",
        "state_dict",
    ),
    *("t_gen_start", "client_states"),
)
_OF_THE_TRAINER = (
    *("*_dataloader", "*tokenizer", "*_logger", "*_model_group", "*vllm_engines"),
    *("*eval_metric_*", "samples_generator._*dataloader_iter", "samples_generator._sample_buffer"),
)
_ADVICE = (
    "Under OpenRLHF, put that name in `raykeep_transient` instead, a tuple in the trainer's class"
)
Samples = tuple[list[Any], float | None, int, bool]  # with the prompts taken, and an episode's end


class _Stored:
    """For `run.keep`: the trainer's place as the last step has left it."""

    def __init__(self) -> None:
        self.value: Any = None

    def state_dict(self) -> dict[str, Any]:
        return {"version": _VERSION, "value": self.value}

    def load_state_dict(self, stored: dict[str, Any]) -> None:
        if stored["version"] > _VERSION:
            raise raykeep.RaykeepError("a newer raykeep has stored this run's state of OpenRLHF")
        self.value = stored["value"] or self.value  # or a change of settings has put None there

    def on_change(self, old: object, new: object) -> None:
        """Keep it, since no setting of the loader may change."""


class Loop:
    """Takes over a trainer's `fit`, through functions that it puts on the trainer itself."""

    _steps: Iterator[int]
    _place: Place

    def __init__(
        self, run: raykeep.Run, checkpoints: Checkpoints, trackers: Trackers, trainer: Any
    ) -> None:
        self._run, self._checkpoints, self._trackers = run, checkpoints, trackers
        self._trainer, self._generator = trainer, trainer.samples_generator
        self._generate = partial(self._generator.generate_samples, **trainer.generate_kwargs)
        self._prompts = prompts.hash_of(trainer)
        self._stored = _Stored()
        self._needs_a_step = True
        self._is_in_a_step = False
        self._skipped: deque[Samples] = deque()  # of which `fit` has yet to hear
        checkpoints.follow(trainer.actor_model_group)
        wrap(trainer, "fit", self._fit)
        wrap(trainer, "init_checkpoint_states", self._begin)
        wrap(trainer, "train_step", self._train)
        wrap(trainer, "save_logs_and_checkpoints", self._log)
        wrap(trainer, "evaluate", self._evaluate)
        wrap(self._generator, "generate_samples", self._samples)

    def _fit(self, fit: Callable[[], None]) -> None:
        fit()
        if self._needs_a_step:
            self._next_step()
        if self._is_in_a_step:  # filtering has left fewer steps than there might have been
            self._run.end_here()

    def _begin(self, _: object) -> Place:
        """Begin the run's loop, which on a resume restores the actors."""
        run, trainer, first = self._run, self._trainer, self._checkpoints.first
        self._place = place_in(self._load() if first else {})
        first = self._place["global_step"]
        if not run.step:
            trainer.prompts_dataloader.load_state_dict(self._place[LOADER])
            trainer.restore_best_checkpoint_state(self._place)
            self._note()
        run.loop_is_in("openrlhf", advice=_ADVICE)
        run.transient(*_OF_FIT, *(f"self.{name}" for name in _OF_THE_TRAINER))
        run.transient(*getattr(trainer, "raykeep_transient", ()))
        run.watch("self", trainer)
        run.keep("openrlhf", self._stored)
        self._steps = run.steps(self._most_steps(), first=first, progress=False, skip=self._skip)
        self._restore()
        self._checkpoints.make_way_after(run.step)  # the resume may have gone further back
        if run.step:
            self._place |= self._checkpoints.best()
        self._trackers.begin_after(run.step)
        return self._place | {"global_step": run.step, LOADER: {}}

    def _load(self) -> dict[str, Any]:
        groups = trained_groups(self._trainer, self._checkpoints.roles_to_load())
        folder = str(self._checkpoints.folder)
        states = [ray.get(each.async_run_method("load_checkpoint", folder)) for each in groups]
        return dict(states[0][0])

    def _most_steps(self) -> int:
        args, place = self._trainer.args, self._place
        size = min(args.rollout.batch_size, args.rollout.vllm_generate_batch_size or math.inf)
        per_episode = math.ceil(len(self._trainer.prompts_dataloader) / size)
        most = place["global_step"] + (args.train.num_episodes - place["episode"]) * per_episode
        if self._run.step:  # after a checkpoint of OpenRLHF's, it may do an episode again
            most = max(most, json.loads((self._run.path / "run.json").read_bytes())["steps"] or 0)
        return int(max(most, place["global_step"]))

    def _note(self) -> None:
        generator = self._generator
        self._place |= best_of(self._trainer)
        self._place[LOADER] = self._trainer.prompts_dataloader.state_dict()
        held = getattr(generator, "_sample_buffer", [])
        has_more = getattr(generator, "_dataloader_iter", None) is not None
        self._stored.value = copy.deepcopy((self._place, held, has_more, self._prompts))

    def _restore(self) -> None:
        self._place, held, has_more, stored = copy.deepcopy(self._stored.value)
        prompts.require_the_same(stored, self._prompts, self._trainer.args)
        (loader := self._trainer.prompts_dataloader).load_state_dict(self._place[LOADER])
        self._generator._sample_buffer = held
        self._generator._dataloader_iter = iter(loader) if has_more else None

    def _next_step(self) -> None:
        """Finish the step that is under way, if any, and begin the next."""
        if self._is_in_a_step:
            self._note()
            self._trackers.end_step()
        self._needs_a_step = False
        self._is_in_a_step = next(self._steps, None) is not None

    def _samples(self, generate: Callable[..., Samples], **settings: Any) -> Samples:
        if self._needs_a_step:
            self._next_step()
        return self._skipped.popleft() if self._skipped else self._counted(generate(**settings))

    def _counted(self, samples: Samples) -> Samples:
        self._place["total_consumed_prompts"] += samples[2]
        self._place["episode"] += samples[3]
        return samples

    def _skip(self, step: int) -> None:
        """Drop the samples of a step that a rollback has blamed for a divergence."""
        samples: list[Any] = []
        while not samples and self._place["episode"] < self._trainer.args.train.num_episodes:
            samples, _, taken, has_ended = self._counted(self._generate())
            self._skipped.append(([], None, taken, has_ended))
        self._note()

    def _train(self, train_step: Callable[..., Any], samples: Any, global_step: int) -> Any:
        if not self._is_in_a_step or self._needs_a_step:
            raise raykeep.RaykeepError(
                f"raykeep has not seen where the step after {global_step} begins. As in OpenRLHF's "
                "own `fit`, each step must call self.samples_generator.generate_samples first"
            )
        self._needs_a_step = True
        return train_step(samples, self._run.step)  # `fit` has not counted a skipped step

    def _log(self, report: Callable[..., None], step: int, logs: Any, *states: Any) -> None:
        self._add_to_the_row(logs)
        report(step, logs, *states)

    def _evaluate(self, evaluate: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        self._add_to_the_row(logs := evaluate(*args, **kwargs))
        return logs

    def _add_to_the_row(self, logs: dict[str, Any]) -> None:
        for key in (each for each in logs if each != "generated_samples"):
            with ignoring(raykeep.RaykeepError):  # it is only for OpenRLHF's own loggers
                self._run.log(**{key: logs[key]})
