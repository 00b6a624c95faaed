"""The recipes' rollout actor, with an engine that hangs once after the run's sixth step."""

from pathlib import Path

import raykeep
from raykeep.recipes.roles.rollout import Rollout
from raykeep.store.folder import RunFolder
from raykeep.store.mark import finished_steps
from tests.support import stuck


class StuckRollout(Rollout):
    @raykeep.readonly
    def generate(self, prompts, *, greedy=False):
        folder = Path(self.config.run_dir)
        if (
            finished_steps(RunFolder(folder)) == 6
            and not (once := folder.with_name("once")).exists()
        ):
            once.touch()
            stuck.reads_a_socket()
        return super().generate(prompts, greedy=greedy)
