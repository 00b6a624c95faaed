"""A project in the shape of verl's recipes: its own main module, runner and trainer subclass."""

import hydra
import ray
from omegaconf import OmegaConf
from verl.trainer import main_ppo_v0
from verl.trainer.constants_ppo import get_ppo_ray_runtime_env
from verl.trainer.ppo.ray_trainer import RayPPOTrainer


class ProjectsTrainer(RayPPOTrainer):
    def fit(self):
        print("the project's own fit")
        super().fit()


@ray.remote(num_cpus=1)
class Runner:
    def run(self, config):
        main_ppo_v0.RayPPOTrainer = ProjectsTrainer
        main_ppo_v0.TaskRunner.__ray_actor_class__().run(config)
        return "the runner's result"


@hydra.main(config_path="pkg://verl.trainer.config", config_name="ppo_trainer", version_base=None)
def main(config):
    given = OmegaConf.to_container(config.ray_kwargs.ray_init)
    ray.init(**given | {"runtime_env": get_ppo_ray_runtime_env()})
    print(ray.get(Runner.remote().run.remote(config)))


if __name__ == "__main__":
    main()
