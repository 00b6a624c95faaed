"""The policy with a chunk size of the test's choosing."""

from raykeep.recipes.models import sharding
from raykeep.recipes.roles import chunked_head
from raykeep.recipes.roles.policy import Policy


class ChunkedPolicy(Policy):
    def __init__(self, config, pretrained, logits_at_once):
        chunked_head.LOGITS_AT_ONCE = logits_at_once
        super().__init__(config, pretrained)

    def gradient(self, samples, advantages):
        self._accumulate(samples, advantages, None, {})
        found = [sharding.whole(each.grad) for each in self.model.parameters()]
        self.optimizer.zero_grad()
        return found
