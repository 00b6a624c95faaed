"""Runs CURE's training loop. Each program is run on the true tests and the generated ones."""

from collections.abc import Iterator, Sequence
from statistics import fmean
from typing import Any

import torch

from raykeep.recipes.cure import rewards
from raykeep.recipes.cure.config import CureConfig
from raykeep.recipes.cure.sandbox import ProgramRun, Sandbox
from raykeep.recipes.cure.tasks import Test, asking_for_a_test, program_in, read_tasks, unit_test_in
from raykeep.recipes.engines.samples import Samples
from raykeep.recipes.models.pretrained import Pretrained
from raykeep.recipes.roles.batches import Batches
from raykeep.recipes.roles.clients import Learner, Rollouts
from raykeep.recipes.roles.objective import group_advantages
from raykeep.recipes.roles.schedule import learning_rate
from raykeep.recipes.sample_log import SampleLog
from raykeep.recipes.tasks.problems import Problem
from raykeep.recipes.training import (
    describe_rows,
    drop_long_prompts,
    print_result,
    start_run,
    training_steps,
)

Groups = list[list[float] | None]  # each task's rewards


def train(config: CureConfig) -> None:
    tasks, held_out = read_tasks(config)
    sandbox, pretrained = Sandbox(config.sandbox), Pretrained.find(config.model)
    sizes, every = config.cure, config.log.evaluate_every
    rows = describe_rows(tasks)
    with start_run(config, pretrained, tasks) as run:
        learner = Learner(config, pretrained)
        rollout = Rollouts(config, pretrained)
        tasks, held_out = drop_long_prompts(run, rollout, tasks, held_out)

        def begin(batch: list[Problem]) -> list[Any]:
            programs = [t for t in batch for _ in range(sizes.programs)]
            tests = [asking_for_a_test(t) for t in batch for _ in range(sizes.tests)]
            return [rollout.begin(programs), rollout.begin(tests)]

        batches = Batches(run, config, tasks, rows, begin)
        sample_log = SampleLog(run, config.log)

        def evaluate(key: str) -> dict[str, float]:
            if not held_out:
                return {}
            texts = rollout.generate(held_out, greedy=True).texts
            scores, _ = judge(sandbox, list(held_out), texts, [])
            return {key: _mean(scores)}

        run.log(**(before := evaluate("held_out_before")))

        for step in training_steps(run, config, learner, rollout, batches.skip):
            batch, sampling = batches.next()
            programs, tests = map(rollout.collect, sampling)
            of_programs, of_tests = judge(sandbox, batch, programs.texts, tests.texts)
            rollout.release_gpus()
            row = {"reward": _mean(of_programs)}
            rate = learning_rate(config.training, step, config.steps)
            for kind, samples, groups in (
                ("programs", programs, of_programs),
                ("tests", tests, of_tests),
            ):
                stats = _update(learner, samples, groups, rate, config.training.scale_rewards)
                row |= {f"{kind}/{key}": value for key, value in stats.items()}
                sample_log.add(_sample_rows(kind, batch, samples, groups))
            rollout.load_weights(learner.publish())
            run.log(**row, **(evaluate("held_out") if every and (step + 1) % every == 0 else {}))

        run.log(**(after := evaluate("held_out_after")))
        rollout.release_gpus()
        learner.save_model(run.path)

    print_result(run, before, after)


def judge(
    sandbox: Sandbox, tasks: Sequence[Problem], programs: Sequence[str], tests: Sequence[str]
) -> tuple[Groups, Groups]:
    """Return the rewards of the programs and of the tests, which are in the tasks' order."""
    written = zip(tasks, _by_task(list(programs), len(tasks)), strict=True)
    codes = [[program_in(text, task) for text in some] for task, some in written]
    generated = _by_task([*map(unit_test_in, tests)], len(tasks))
    true = _passes(sandbox, tasks, codes, [each.row.values["tests"] for each in tasks])
    judged = [
        some if any(map(all, rows)) else [] for some, rows in zip(generated, true, strict=True)
    ]
    passes = _passes(sandbox, tasks, codes, judged)
    return [*map(rewards.of_programs, true)], [*map(rewards.of_tests, true, passes)]


def _passes(
    sandbox: Sandbox,
    tasks: Sequence[Problem],
    codes: list[list[str]],
    tests: list[list[Test | None]],
) -> list[rewards.Passes]:
    limits = [each.row.values["seconds"] for each in tasks]
    cases = list(zip(codes, tests, limits, strict=True))
    printed = sandbox.run_all(
        ProgramRun(code, test.input, s)
        for some, its, s in cases
        for code in some
        for test in its
        if test
    )

    def passes(code: str, test: Test | None, seconds: float) -> bool:
        output = printed[ProgramRun(code, test.input, seconds)] if test else None
        return test is not None and output is not None and output.split() == test.output.split()

    return [[[passes(code, test, s) for test in its] for code in some] for some, its, s in cases]


def _update(
    learner: Learner, samples: Samples, groups: Groups, rate: float, scale: bool
) -> dict[str, float]:
    """Train on the samples, without the groups whose rewards are all the same."""
    size = len(samples) // len(groups)
    kept = {n: some for n, some in enumerate(groups) if some and max(some) > min(some)}
    stats = {"reward": _mean(groups), "groups": len(kept)}
    if not kept:
        return stats
    advantages = group_advantages(torch.tensor(list(kept.values())), size, scale=scale)
    rows = [n * size + at for n in kept for at in range(size)]
    stats["advantage"] = advantages.abs().mean().item()
    return stats | learner.train(samples.only(rows), advantages, rate)


def _by_task(items: list[Any], tasks: int) -> list[list[Any]]:
    size = len(items) // tasks
    return [items[n * size : (n + 1) * size] for n in range(tasks)]


def _mean(groups: Groups) -> float:
    return fmean([each for some in groups for each in some or ()] or [float("nan")])


def _sample_rows(
    kind: str, tasks: Sequence[Problem], samples: Samples, groups: Groups
) -> Iterator[dict[str, Any]]:
    for task, texts, some in zip(tasks, _by_task(samples.texts, len(tasks)), groups, strict=True):
        for n, text in enumerate(texts):
            yield {
                "row": task.row.where,
                "kind": kind,
                "completion": text,
                "reward": some and some[n],
            }
