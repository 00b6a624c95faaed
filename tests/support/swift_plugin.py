"""A plug-in for ms-swift, with a reward that has state, and the points of `trainer_points`."""

from swift.rewards import ORM, orms

from tests.support import trainer_points


class Threes(ORM):
    calls = 0

    def __call__(self, completions, **_):
        self.calls += 1
        return [each.count("3") + len(each) // 4 / (self.calls + 10) for each in completions]


orms["threes"] = Threes
trainer_points.install()
