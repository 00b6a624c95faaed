"""The training loop. It has no `try`: a dead actor is only a slow call."""

import ray

import raykeep
from raykeep.recipes.grpo import arithmetic
from raykeep.recipes.grpo.config import Config
from raykeep.recipes.grpo.objective import group_advantages
from raykeep.recipes.grpo.pretrained import Pretrained
from raykeep.recipes.grpo.roles import Policy, Reference
from raykeep.recipes.grpo.workers import Rollouts, ranks_of


def train(config: Config) -> None:
    pretrained = Pretrained.find(config.model)
    problems, held_out = arithmetic.split(config.task.largest, config.task.held_out, config.seed)
    group_size = config.sampling.group_size
    settings = vars(config.checkpoint) | vars(config.cluster)

    with raykeep.start(config.run_dir, config=config.meaning(), **settings) as run:
        policy = ranks_of(Policy, "policy", config, pretrained)
        reference = ranks_of(Reference, "reference", config, pretrained)
        rollout = Rollouts(config, pretrained)
        deck = run.keep("deck", arithmetic.Deck(problems, config.seed))

        def score() -> float:
            samples = rollout.generate([each.prompt for each in held_out], greedy=True)
            return arithmetic.rewards(held_out, samples).mean().item()

        before = score()
        run.log(held_out_before=before)

        steps = run.steps(config.steps)
        if run.step:  # a resume may have added replicas
            ray.get(rollout.load_weights(policy.publish.remote()[0]))
        for _ in steps:
            batch = [each for each in deck.deal(config.sampling.prompts) for _ in range(group_size)]
            samples = rollout.generate([each.prompt for each in batch])
            rewards = arithmetic.rewards(batch, samples)
            advantages = group_advantages(rewards, group_size)
            logprobs = reference.logprobs.remote(samples)
            trained = policy.train.remote(samples, advantages, logprobs[0])
            published = policy.publish.remote()
            loaded = rollout.load_weights(published[0])
            stats, *_ = ray.get([*trained, *logprobs, *published, *loaded])
            run.log(reward=rewards.mean(), **stats)

        after = score()
        run.log(held_out_after=after)
        ray.get(policy.save_model.remote(run.path / "model"))

    print(f"Held-out reward: {before:.2f} before, {after:.2f} after.")
    print(f"The model is in {run.path / 'model'}.")
