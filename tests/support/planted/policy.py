"""A policy whose weights are multiplied by a factor, when one comes with the learning rate."""

from raykeep.recipes.roles.policy import Policy


class Harmed(Policy):
    def update(self, samples, advantages, reference, learning_rate):
        rate, factor = learning_rate if isinstance(learning_rate, tuple) else (learning_rate, 1.0)
        stats = super().update(samples, advantages, reference, rate)
        for weight in self.model.parameters():
            weight.data *= factor
        return stats
