import pytest
import ray

import raykeep
from tests.support.runs import kill_actor
from tests.support.servers import Engine, calls_of


class Trainer(raykeep.KeptActor):
    def __init__(self, faults):
        with (faults.folder / "calls").open("a") as file:
            print("build", file=file)

    @raykeep.push
    def push(self):
        ray.get(raykeep.get_actor("engine").set_weights.remote(1))


@pytest.mark.parametrize("asks", [True, False])
def test_a_server_makes_way_before_its_trainer_is_built_again(cluster, run_dir, faults, asks):
    with raykeep.start(run_dir):
        policy = Trainer.options(name="policy").remote(faults)
        ray.get(policy.__ray_ready__.remote())
        options = {"recovery": "restart", "shares_gpu_with": "policy", "asks_for_weights": asks}
        engine = Engine.options(name="engine", **options).remote(faults)
        ray.get(policy.push.remote())
        kill_actor(run_dir, "policy")
        ray.get(policy.__ray_ready__.remote())
        assert ray.get(engine.generate.remote(0)) == (0, 1 if asks else None)
        pushed_again = ["set-1"] * asks
        assert calls_of(faults, "") == [
            "build",
            "set-1",
            "make-way",
            "build",
            *pushed_again,
            "generate-0",
        ]
        for cls, given, message in [
            (Engine, options | {"shares_gpu_with": "polcy"}, "none named 'polcy'"),
            (Engine, options | {"recovery": "replay"}, "are for a server"),
            (type("Plain", (raykeep.KeptActor,), {}), options, "needs a method make_way"),
        ]:
            with pytest.raises(raykeep.RaykeepError, match=message):
                cls.options(**given).remote()
