"""Tells a run whose first steps were scored by earlier rules of `math` and `exact_match`."""

import raykeep
from raykeep.recipes.config import Reward
from raykeep.recipes.tasks.reward_worker import WITH_AN_ANSWER
from raykeep.recipes.tasks.splits import print_warning


class ScoringRules:
    """Make it before `run.steps`, and call `announce` after. An older run has no such state."""

    def __init__(self, run: raykeep.Run, config: Reward) -> None:
        self._run = run
        self._names = [name for name in WITH_AN_ANSWER if name in config.functions]
        self._since: int | None = None  # the step from which today's rules hold
        run.keep("scoring rules", self)

    def state_dict(self) -> dict[str, int]:
        return {"since": self._since or 0}

    def load_state_dict(self, state: dict[str, int]) -> None:
        self._since = state["since"]

    def announce(self) -> None:
        if self._since is None:
            self._since = self._run.step if self._names else 0
        if self._since:
            self._run.log(steps_under_old_scoring=self._since)
            names = " and ".join(self._names or WITH_AN_ANSWER)
            print_warning(
                f"this run began under the old scoring of {names}, which could misjudge a final "
                f"answer, such as one in <answer> tags. The rewards of its first {self._since} "
                "steps are not comparable with the later ones"
            )
