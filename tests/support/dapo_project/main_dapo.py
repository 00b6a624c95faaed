"""The project's main module, with a config, a runner and a trainer of its own."""

import hydra
import ray
import transfer_queue
from omegaconf import OmegaConf
from verl.trainer.main_ppo import run_ppo
from verl.trainer.ppo.v1 import AgentLoopManagerTQ
from verl.trainer.ppo.v1.trainer_sync import PPOTrainerSync


class DapoTrainer(PPOTrainerSync):
    """It has state of its own, which a resume must bring back."""

    def __init__(self, config):
        super().__init__(config)
        self.samples_seen = 0

    def _update_actor(self, batch, metrics):
        self.samples_seen += len(batch.keys)
        metrics["dapo/samples_seen"] = self.samples_seen
        return super()._update_actor(batch, metrics)


@ray.remote
class Runner:
    def run(self, config):
        config.transfer_queue.enable = True
        OmegaConf.resolve(config)
        transfer_queue.init(config.transfer_queue)
        trainer = DapoTrainer(config)
        trainer.init()
        manager = AgentLoopManagerTQ.create(
            config=config,
            llm_client=trainer.get_llm_client(),
            reward_loop_worker_handles=trainer.get_reward_handles(),
        )
        trainer.fit(manager)
        transfer_queue.close()


@hydra.main(config_path=".", config_name="dapo", version_base=None)
def main(config):
    run_ppo(config, task_runner_class=Runner)


if __name__ == "__main__":
    main()
