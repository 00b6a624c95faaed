"""The training loop. It has no `try`: a dead actor is only a slow call."""

import ray

import raykeep
from raykeep.recipes.grpo import arithmetic
from raykeep.recipes.grpo.config import Config
from raykeep.recipes.grpo.objective import group_advantages
from raykeep.recipes.grpo.pretrained import Pretrained
from raykeep.recipes.grpo.roles import Policy, Reference, Rollout, placement


def train(config: Config) -> None:
    pretrained = Pretrained.find(config.model)
    problems, held_out = arithmetic.split(config.task.largest, config.task.held_out, config.seed)
    group_size = config.sampling.group_size

    with raykeep.start(config.run_dir, config=config.meaning(), **vars(config.checkpoint)) as run:
        policy = Policy.options(**placement(config, "policy")).remote(config, pretrained)
        reference = Reference.options(**placement(config, "reference")).remote(config, pretrained)
        rollout = Rollout.options(**placement(config, "rollout")).remote(config, pretrained)
        deck = run.keep("deck", arithmetic.Deck(problems, config.seed))

        def score() -> float:
            samples = rollout.generate.remote([each.prompt for each in held_out], greedy=True)
            return arithmetic.rewards(held_out, ray.get(samples)).mean().item()

        before = score()
        run.log(held_out_before=before)

        for _ in run.steps(config.steps):
            batch = [each for each in deck.deal(config.sampling.prompts) for _ in range(group_size)]
            samples = ray.get(rollout.generate.remote([each.prompt for each in batch]))
            rewards = arithmetic.rewards(batch, samples)
            advantages = group_advantages(rewards, group_size)
            trained = policy.train.remote(samples, advantages, reference.logprobs.remote(samples))
            loaded = rollout.load_weights.remote(policy.publish.remote())
            stats, _ = ray.get([trained, loaded])
            run.log(reward=rewards.mean(), **stats)

        after = score()
        run.log(held_out_after=after)
        ray.get(policy.save_model.remote(run.path / "model"))

    print(f"Held-out reward: {before:.2f} before, {after:.2f} after.")
    print(f"The model is in {run.path / 'model'}.")
