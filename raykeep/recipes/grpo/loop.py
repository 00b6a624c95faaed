"""The training loop. It has no `try`: a dead actor is only a slow call."""

import torch

import raykeep
from raykeep.recipes.grpo import task
from raykeep.recipes.grpo.config import Config
from raykeep.recipes.grpo.objective import group_advantages
from raykeep.recipes.grpo.pretrained import Pretrained
from raykeep.recipes.grpo.records import Records
from raykeep.recipes.grpo.schedule import learning_rate
from raykeep.recipes.grpo.workers import Learner, Rollouts
from raykeep.recipes.tasks.problems import Deck, fingerprint


def train(config: Config) -> None:
    problems, held_out = task.read_problems(config)
    judge, pretrained = task.Judge(config), Pretrained.find(config.model)
    group_size, every = config.sampling.group_size, config.log.evaluate_every
    settings = vars(config.checkpoint) | vars(config.cluster)
    weights = pretrained.meaning()
    meaning, defaults = config.meaning() | weights, config.defaults() | weights

    with raykeep.start(config.run_dir, config=meaning, defaults=defaults, **settings) as run:
        learner = Learner(config, pretrained)
        rollout = Rollouts(config, pretrained)
        judge.start()
        count, problems = len(problems) + len(held_out), task.fitting(problems, rollout)
        held_out = task.fitting(held_out, rollout, may_be_none=True)
        run.log(prompts=len(problems), prompts_too_long=count - len(problems) - len(held_out))
        deck = run.keep("deck", Deck(problems, config.seed, fingerprint(problems)))
        records = Records(run, config.log)

        def evaluate(key: str, step: int) -> dict[str, float]:
            if not held_out:
                return {}
            return {key: judge.score(held_out, rollout.generate(held_out, greedy=True), step).mean}

        run.log(**(before := evaluate("held_out_before", 0)))

        steps = run.steps(config.steps)
        if run.step:  # a resume may have added replicas
            rollout.load_weights(learner.publish())
        for step in steps:
            batch = [each for each in deck.deal(config.sampling.prompts) for _ in range(group_size)]
            samples = rollout.generate(batch)
            scores = judge.score(batch, samples, step)
            advantages = group_advantages(torch.tensor(scores.totals), group_size)
            rollout.make_room()
            stats = learner.train(
                samples, advantages, learning_rate(config.training, step, config.steps)
            )
            rollout.load_weights(learner.publish())
            if every and (step + 1) % every == 0:
                stats |= evaluate("held_out", step + 1)
            records.log({"reward": scores.mean, **stats, **scores.metrics, **samples.statistics()})
            records.samples(task.described(batch, samples, scores))

        run.log(**(after := evaluate("held_out_after", run.step)))
        rollout.make_room()
        learner.save_model(run.path)

    if held_out:
        print(
            "Held-out reward: {:.2f} before, {:.2f} after.".format(
                *before.values(), *after.values()
            )
        )
    print(f"The model is in {run.path / 'model'}.")
