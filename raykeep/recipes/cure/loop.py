"""The training loop. Each program is run on the true tests, and on the generated ones."""

from collections.abc import Iterator, Sequence
from statistics import fmean
from typing import Any

import torch

import raykeep
from raykeep.recipes.cure import rewards
from raykeep.recipes.cure.config import Config
from raykeep.recipes.cure.sandbox import Job, Sandbox
from raykeep.recipes.cure.tasks import Test, asking_for_a_test, program_in, read_tasks, unit_test_in
from raykeep.recipes.grpo.objective import group_advantages
from raykeep.recipes.grpo.pretrained import Pretrained
from raykeep.recipes.grpo.records import Records
from raykeep.recipes.grpo.samples import Samples
from raykeep.recipes.grpo.schedule import learning_rate
from raykeep.recipes.grpo.task import fitting
from raykeep.recipes.grpo.workers import Learner, Rollouts
from raykeep.recipes.tasks.problems import Deck, Problem, fingerprint

Groups = list[list[float] | None]  # each task's rewards


def train(config: Config) -> None:
    tasks, held_out = read_tasks(config)
    sandbox, pretrained = Sandbox(config.sandbox), Pretrained.find(config.model)
    sizes, every = config.cure, config.log.evaluate_every
    settings = vars(config.checkpoint) | vars(config.cluster)
    weights = pretrained.meaning()
    meaning, defaults = config.meaning() | weights, config.defaults() | weights

    with raykeep.start(config.run_dir, config=meaning, defaults=defaults, **settings) as run:
        learner = Learner(config, pretrained)
        rollout = Rollouts(config, pretrained)
        count, tasks = len(tasks) + len(held_out), fitting(tasks, rollout)
        held_out = fitting(held_out, rollout, may_be_none=True)
        run.log(prompts=len(tasks), prompts_too_long=count - len(tasks) - len(held_out))
        deck = run.keep("deck", Deck(tasks, config.seed, fingerprint(tasks)))
        records = Records(run, config.log)

        def evaluate(key: str) -> dict[str, float]:
            if not held_out:
                return {}
            texts = rollout.generate(held_out, greedy=True).texts
            scores, _ = judge(sandbox, held_out, texts, [])
            return {key: _mean(scores)}

        run.log(**(before := evaluate("held_out_before")))

        steps = run.steps(config.steps)
        if run.step:  # a resume may have added replicas
            rollout.load_weights(learner.publish())
        for step in steps:
            batch = deck.deal(config.sampling.prompts)
            programs = rollout.generate([t for t in batch for _ in range(sizes.programs)])
            tests = rollout.generate(
                [asking_for_a_test(t) for t in batch for _ in range(sizes.tests)]
            )
            of_programs, of_tests = judge(sandbox, batch, programs.texts, tests.texts)
            rollout.make_room()
            row, rate = (
                {"reward": _mean(of_programs)},
                learning_rate(config.training, step, config.steps),
            )
            for kind, samples, groups in (
                ("programs", programs, of_programs),
                ("tests", tests, of_tests),
            ):
                stats = _update(learner, samples, groups, rate)
                row |= {f"{kind}/{key}": value for key, value in stats.items()}
                records.samples(_described(kind, batch, samples, groups))
            rollout.load_weights(learner.publish())
            records.log(row | (evaluate("held_out") if every and (step + 1) % every == 0 else {}))

        run.log(**(after := evaluate("held_out_after")))
        rollout.make_room()
        learner.save_model(run.path)

    if held_out:
        print(
            "Held-out reward: {:.2f} before, {:.2f} after.".format(
                *before.values(), *after.values()
            )
        )
    print(f"The model is in {run.path / 'model'}.")


def judge(
    sandbox: Sandbox, tasks: Sequence[Problem], programs: Sequence[str], tests: Sequence[str]
) -> tuple[Groups, Groups]:
    """The rewards of the programs and of the tests, whose completions are in the tasks' order."""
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
        Job(code, test.input, s) for some, its, s in cases for code in some for test in its if test
    )

    def passes(code: str, test: Test | None, seconds: float) -> bool:
        output = printed[Job(code, test.input, seconds)] if test else None
        return test is not None and output is not None and output.split() == test.output.split()

    return [[[passes(code, test, s) for test in its] for code in some] for some, its, s in cases]


def _update(learner: Learner, samples: Samples, groups: Groups, rate: float) -> dict[str, float]:
    """A group with no spread is dropped."""
    size = len(samples) // len(groups)
    kept = {n: some for n, some in enumerate(groups) if some and max(some) > min(some)}
    stats = {"reward": _mean(groups), "groups": len(kept)}
    if not kept:
        return stats
    advantages = group_advantages(torch.tensor(list(kept.values())), size)
    rows = [n * size + at for n in kept for at in range(size)]
    stats["advantage"] = advantages.abs().mean().item()
    return stats | learner.train(samples.only(rows), advantages, rate)


def _by_task(items: list[Any], tasks: int) -> list[list[Any]]:
    size = len(items) // tasks
    return [items[n * size : (n + 1) * size] for n in range(tasks)]


def _mean(groups: Groups) -> float:
    return fmean([each for some in groups for each in some or ()] or [float("nan")])


def _described(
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
