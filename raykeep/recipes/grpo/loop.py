"""Runs GRPO's training loop. It has no `try`: a dead actor is only a slow call."""

import torch

from raykeep.recipes.grpo import task
from raykeep.recipes.grpo.config import GrpoConfig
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


def train(config: GrpoConfig) -> None:
    problems, held_out = task.read_problems(config)
    scorer, pretrained = task.Scorer(config), Pretrained.find(config.model)
    group_size, every = config.sampling.group_size, config.log.evaluate_every
    rows = describe_rows(problems)
    with start_run(config, pretrained, problems) as run:
        learner = Learner(config, pretrained)
        rollout = Rollouts(config, pretrained)
        scorer.start()
        problems, held_out = drop_long_prompts(run, rollout, problems, held_out)

        def in_groups(prompts: list[Problem]) -> list[Problem]:
            return [each for each in prompts for _ in range(group_size)]

        batches = Batches(run, config, problems, rows, lambda some: rollout.begin(in_groups(some)))
        sample_log = SampleLog(run, config.log)

        def evaluate(key: str, step: int) -> dict[str, float]:
            if not held_out:
                return {}
            return {key: scorer.score(held_out, rollout.generate(held_out, greedy=True), step).mean}

        run.log(**(before := evaluate("held_out_before", 0)))

        for step in training_steps(run, config, learner, rollout, batches.skip):
            prompts, sampling = batches.next()
            batch, samples = in_groups(prompts), rollout.collect(sampling)
            scores = scorer.score(batch, samples, step)
            advantages = group_advantages(
                torch.tensor(scores.totals), group_size, scale=config.training.scale_rewards
            )
            rollout.release_gpus()
            rate = learning_rate(config.training, step, config.steps)
            stats = learner.train(samples, advantages, rate, then_publish=True)
            rollout.load_weights(learner.publish())
            if every and (step + 1) % every == 0:
                stats |= evaluate("held_out", step + 1)
            run.log(**{"reward": scores.mean, **stats, **scores.metrics, **samples.statistics()})
            sample_log.add(task.sample_rows(batch, samples, scores))

        run.log(**(after := evaluate("held_out_after", run.step)))
        rollout.release_gpus()
        learner.save_model(run.path)

    print_result(run, before, after)
