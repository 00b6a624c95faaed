"""Does what comes before and after the loop of every recipe."""

import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager
from pathlib import Path

import numpy

import raykeep
from raykeep.integrations import MLflow, TensorBoard, WandB
from raykeep.recipes.config import RECIPE_KEY, REWARD_KEY, ROWS_KEY, SCORING_KEY, Log, RecipeConfig
from raykeep.recipes.models.pretrained import Pretrained
from raykeep.recipes.roles.clients import Learner, Rollouts
from raykeep.recipes.tasks.problems import Problem, Problems
from raykeep.recipes.tasks.reward_worker import WITH_AN_ANSWER
from raykeep.recipes.tasks.rewards import code_of
from raykeep.recipes.tasks.splits import print_warning
from raykeep.util.source_hash import source_hash

# Raise it when a built-in reward scores differently. A run that has none stored had 1.
_SCORING_VERSION = 2
_ROWS_NAMED = 5
_MANY_PROMPTS = 50_000  # which take a noticeable time


def describe_rows(problems: Sequence[Problem]) -> str:
    return f"{len(problems)} rows with the hash {Problems.of(problems).fingerprint}"


def start_run(
    config: RecipeConfig, pretrained: Pretrained, problems: Sequence[Problem] = ()
) -> AbstractContextManager[raykeep.Run]:
    """Call `raykeep.start`, so that a resume notices other settings, weights, data or code."""
    _require_model_outside(config, pretrained)
    hashes = pretrained.fixed_settings() | {ROWS_KEY: describe_rows(problems)}
    if code := code_of(config.reward):
        hashes[REWARD_KEY] = code
    if own_code := config.recipe.rpartition(":")[0]:
        hashes[RECIPE_KEY] = source_hash([own_code])
    scoring = [SCORING_KEY] if {*WITH_AN_ANSWER} & {*config.reward.functions} else []
    return raykeep.start(
        config.run_dir,
        config=config.fixed_settings() | hashes | dict.fromkeys(scoring, _SCORING_VERSION),
        defaults=config.defaults() | hashes | dict.fromkeys(scoring, 1),
        allow_change=config.changeable(),
        record_only=[SCORING_KEY],
        snapshots=config.snapshots,
        divergence=config.divergence,
        mirror=config.snapshots.mirror,
        adopt_mirror=config.snapshots.adopt_mirror,
        callbacks=trackers(config.log),
        **vars(config.checkpoint),
        **vars(config.cluster),
    )


def _require_model_outside(config: RecipeConfig, pretrained: Pretrained) -> None:
    run_dir = Path(config.run_dir).expanduser().resolve()
    files = {path.resolve().parent for path in pretrained.folder.glob("*.safetensors")}
    if {pretrained.folder.resolve(), *files} & {run_dir / "model", run_dir / "previous-model"}:
        raise raykeep.RaykeepError(
            f"model: {config.model} is this run's own result, which it replaces; to train that "
            "model further, choose another run_dir"
        )


def trackers(log: Log) -> list[raykeep.Callback]:
    chosen: list[raykeep.Callback] = [TensorBoard()] if log.tensorboard else []
    chosen += [WandB(log.wandb)] if log.wandb else []
    return chosen + ([MLflow(log.mlflow)] if log.mlflow else [])


def training_steps(
    run: raykeep.Run,
    config: RecipeConfig,
    learner: Learner,
    rollout: Rollouts,
    skip: Callable[[int], object] | None = None,
) -> Iterable[int]:
    """Call `run.steps`, and on a resume give the engines the policy's weights."""
    rollout.release_gpus()  # for a resumed policy's replay
    steps = run.steps(config.steps, skip=skip)
    if run.step:  # a resume may have added replicas
        rollout.load_weights(learner.publish())
    return steps


def drop_long_prompts(
    run: raykeep.Run, rollout: Rollouts, problems: Sequence[Problem], held_out: Sequence[Problem]
) -> tuple[Problems, Problems]:
    """Return both without the prompts that are too long, and log how many those were."""
    kept = _short_enough(Problems.of(problems), rollout, may_be_empty=False)
    kept_held_out = _short_enough(Problems.of(held_out), rollout, may_be_empty=True)
    dropped = len(problems) + len(held_out) - len(kept) - len(kept_held_out)
    run.log(prompts=len(kept), prompts_too_long=dropped)
    return kept, kept_held_out


def _short_enough(problems: Problems, rollout: Rollouts, *, may_be_empty: bool) -> Problems:
    distinct = problems.distinct()
    if len(distinct) >= _MANY_PROMPTS:
        print(f"counting the tokens of {len(distinct)} prompts", file=sys.stderr)
    lengths, limit = rollout.measure(distinct)
    long = problems.like(distinct[numpy.array(lengths) > limit])
    named = [each.row.where for each in long[:_ROWS_NAMED]] + ["..."] * (len(long) > _ROWS_NAMED)
    text = (
        f"{len(long)} of {len(problems)} prompts have more than {limit} tokens "
        f"(data.max_prompt_tokens, or the model's context): {'; '.join(named)}"
    )
    if len(long) == len(problems) and not may_be_empty:
        raise raykeep.RaykeepError(text)
    if long:
        print_warning(f"left out {text}")
    return problems.unlike(long)


def print_result(run: raykeep.Run, before: Mapping[str, float], after: Mapping[str, float]) -> None:
    """Print the held-out reward, if there is one, and where the model is."""
    for first, last in zip(before.values(), after.values(), strict=True):
        print(f"Held-out reward: {first:.2f} before, {last:.2f} after.")
    print(f"The model is in {run.path / 'model'}.")
