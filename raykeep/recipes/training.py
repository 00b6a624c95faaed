"""Does what comes before and after the loop of every recipe."""

import sys
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager

import raykeep
from raykeep.integrations import MLflow, TensorBoard, WandB
from raykeep.recipes.config import REWARD_KEY, ROWS_KEY, Log, RecipeConfig
from raykeep.recipes.models.pretrained import Pretrained
from raykeep.recipes.roles.clients import Rollouts
from raykeep.recipes.tasks.problems import Problem, fingerprint
from raykeep.recipes.tasks.rewards import code_of

_ROWS_NAMED = 5


def describe_rows(problems: Sequence[Problem]) -> str:
    return f"{len(problems)} rows with the hash {fingerprint(problems)}"


def start_run(
    config: RecipeConfig, pretrained: Pretrained, rows: str
) -> AbstractContextManager[raykeep.Run]:
    """Call `raykeep.start`, so that a resume notices other settings, weights, data or rewards."""
    hashes = pretrained.fixed_settings() | {ROWS_KEY: rows}
    if code := code_of(config.reward):
        hashes[REWARD_KEY] = code
    return raykeep.start(
        config.run_dir,
        config=config.fixed_settings() | hashes,
        defaults=config.defaults() | hashes,
        allow_change=config.changeable(),
        snapshots=config.snapshots,
        divergence=config.divergence,
        mirror=config.snapshots.mirror,
        callbacks=trackers(config.log),
        **vars(config.checkpoint),
        **vars(config.cluster),
    )


def trackers(log: Log) -> list[raykeep.Callback]:
    chosen: list[raykeep.Callback] = [TensorBoard()] if log.tensorboard else []
    chosen += [WandB(log.wandb)] if log.wandb else []
    return chosen + ([MLflow(log.mlflow)] if log.mlflow else [])


def drop_long_prompts(
    run: raykeep.Run, rollout: Rollouts, problems: Sequence[Problem], held_out: Sequence[Problem]
) -> tuple[list[Problem], list[Problem]]:
    """Return both lists without the prompts that are too long, and log how many those were."""
    kept = _short_enough(problems, rollout, may_be_empty=False)
    kept_held_out = _short_enough(held_out, rollout, may_be_empty=True)
    dropped = len(problems) + len(held_out) - len(kept) - len(kept_held_out)
    run.log(prompts=len(kept), prompts_too_long=dropped)
    return kept, kept_held_out


def _short_enough(
    problems: Sequence[Problem], rollout: Rollouts, *, may_be_empty: bool
) -> list[Problem]:
    lengths, limit = rollout.measure(problems)
    long = [each.row.where for each, n in zip(problems, lengths, strict=True) if n > limit]
    more = "; ..." if len(long) > _ROWS_NAMED else ""
    text = (
        f"{len(long)} of {len(problems)} prompts have more than {limit} tokens "
        f"(data.max_prompt_tokens, or the model's context): {'; '.join(long[:_ROWS_NAMED])}{more}"
    )
    if len(long) == len(problems) and not may_be_empty:
        raise raykeep.RaykeepError(text)
    if long:
        print(f"warning: left out {text}", file=sys.stderr)
    return [each for each, n in zip(problems, lengths, strict=True) if n <= limit]


def print_result(run: raykeep.Run, before: Mapping[str, float], after: Mapping[str, float]) -> None:
    """Print the held-out reward, if there is one, and where the model is."""
    for first, last in zip(before.values(), after.values(), strict=True):
        print(f"Held-out reward: {first:.2f} before, {last:.2f} after.")
    print(f"The model is in {run.path / 'model'}.")
