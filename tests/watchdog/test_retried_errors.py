"""With `retry_errors`, a GPU that runs out of memory or a silent service gets one more try."""

import re

import pytest
import ray

import raykeep
from tests.support.failing import Fragile, Judge, arm, fail_if_armed
from tests.support.ranks import Summer
from tests.support.runs import incidents, status


def test_an_error_costs_a_restart_and_stops_the_run_if_it_comes_back(cluster, run_dir, faults):
    arm(faults.folder, "train-1", "oom")
    with pytest.raises(raykeep.ActorLost) as lost, raykeep.start(run_dir) as run:  # noqa: PT012
        actor = Fragile.options(name="actor", retry_errors=True).remote(faults)
        calm = Fragile.options(name="calm").remote(faults.of("calm"))
        for step in run.steps(3, progress=False):
            arm(faults.folder, "train-2", "oom", times=2 * (step == 2))
            assert ray.get(actor.train.remote(step)) == ray.get(calm.train.remote(step))
            if step == 1:  # without the option, the error is the script's to handle
                arm(faults.of("calm").folder, "train-9", "oom")
                with pytest.raises(RuntimeError, match="out of memory"):
                    ray.get(calm.train.remote(9))
                ray.get(actor.train.remote(9))
    assert incidents(run_dir, "actor", "cause", "step", "outcome") == [
        ("actor", "gpu_oom", 1, "recovered"),
        ("actor", "gpu_oom", 2, "recovered"),
        ("actor", "gpu_oom", 2, "lost"),
    ]
    for report in (str(lost.value), status(run_dir)["error"]):
        assert len(set(re.findall(r"(?:first|second) try, .*? (\d+) MiB", report))) == 2


class FragileRank(Summer):
    def train(self, step):
        self.total += 1
        fail_if_armed(self.faults.folder, f"train-{step}")
        return self.add(step)


@pytest.mark.long
def test_a_group_restarts_whether_one_rank_fails_or_all(cluster, run_dir, faults, timeouts):
    timeouts(service=1.0)
    arm(faults.of(1).folder, "train-1", "service")
    for rank in (0, 1):
        arm(faults.of(rank).folder, "train-2", "oom")
    with raykeep.start(run_dir) as run:
        group = FragileRank.options(retry_errors=True).group(2, faults)
        calm = FragileRank.group(2, faults.of("calm"))
        for step in run.steps(4, progress=False):
            assert ray.get(group.train.remote(step)) == ray.get(calm.train.remote(step))
    assert incidents(run_dir, "cause", "step", "outcome", "check") == [
        ("service", 1, "recovered", "identical"),
        ("gpu_oom", 2, "recovered", "identical"),
    ]
    assert incidents(run_dir, "seconds_lost")[0] > 1


@pytest.mark.long
@pytest.mark.parametrize("method", ["score", "swallow"])
def test_a_server_waits_for_a_service_and_never_hands_its_error_on(
    cluster, run_dir, faults, timeouts, method
):
    timeouts(service=0.5)
    folder, pids = faults.folder, []
    arm(folder, "score-1a", "service", times=3)
    arm(folder, "score-1b", "service")
    arm(folder, "score-2a", "oom")
    (folder / "score-3a.down").touch()
    with pytest.raises(raykeep.ActorLost, match="second try"), raykeep.start(run_dir) as run:  # noqa: PT012
        judge = Judge.options(recovery="restart", retry_errors=True).remote(folder)
        for step in run.steps(4, progress=False):
            scores = ray.get([getattr(judge, method).remote(f"{step}{n}") for n in "ab"])
            assert [tag for tag, _ in scores] == [f"{step}a", f"{step}b"]
            pids.append(scores[0][1])
    assert pids[0] == pids[1] != pids[2]
    assert incidents(run_dir, "cause", "step") == [("gpu_oom", 2), ("service", 3), ("service", 3)]
    assert {(each["kind"], each["step"]) for each in status(run_dir)["warnings"]} == {
        ("retried", 1),
        ("retried", 3),
    }


@pytest.mark.long
def test_an_error_before_any_step_stops_the_run_at_once(cluster, run_dir, faults):
    arm(faults.folder, "train-0", "oom")
    with raykeep.start(run_dir):
        with pytest.raises(raykeep.RaykeepError, match="is True or False, not 3"):
            Fragile.options(retry_errors=3).remote(faults)
        actor = Fragile.options(retry_errors=True).remote(faults)
        with pytest.raises(raykeep.ActorLost, match="the run has finished no step"):
            ray.get(actor.train.remote(0))
    assert incidents(run_dir, "cause", "outcome") == [("gpu_oom", "lost")]
