"""verl's real asynchronous loop and replay buffer, in one process, with a dict for its queue."""

import importlib.util
import math
import sys
from contextlib import suppress
from types import SimpleNamespace
from unittest.mock import MagicMock, patch

import pytest
import torch

from raykeep import Divergence, RaykeepError, Snapshots
from raykeep.cli.main import main
from raykeep.errors import TrainingDiverged
from raykeep.integrations.verl.loop import Loop
from tests.support.local_run import local_run
from tests.support.runs import metrics

if not importlib.util.find_spec("verl"):
    pytest.skip("needs verl", allow_module_level=True)
for absent in ("trl", "deepspeed"):  # verl would import them, and fails on today's TRL
    sys.modules.setdefault(absent, None)

import hydra  # noqa: E402
import transfer_queue  # noqa: E402
from verl.trainer.ppo.v1 import trainer_base  # noqa: E402
from verl.trainer.ppo.v1.replay_buffer import ReplayBufferAsync  # noqa: E402
from verl.trainer.ppo.v1.trainer_colocate_async import PPOTrainerColocateAsync  # noqa: E402
from verl.utils.tracking import Tracking  # noqa: E402

pytestmark = [pytest.mark.trainer, pytest.mark.verl]
STEPS = 7


class Cut(BaseException):
    pass


class Queue:
    """A prompt is finished as soon as it is sent."""

    def __init__(self):
        self.tags, self.sent = {}, []

    def kv_list(self, partition_id=None):
        return {"train": dict(self.tags)}

    def kv_batch_put(self, keys, partition_id, tags, fields=None):
        self.tags |= zip(keys, tags, strict=True)

    def kv_clear(self, keys, partition_id):
        self.tags = {key: tag for key, tag in self.tags.items() if key not in keys}

    def generate_sequences(self, batch):
        for uid, row, (message,) in zip(
            batch["uid"], batch["row"].tolist(), batch["raw_prompt"], strict=True
        ):
            assert message == {"content": str(row)}
            self.tags[uid]["status"], self.tags[f"{uid}_0_0"] = "finished", {"row": row}
            self.sent.append(row)


class Counting(ReplayBufferAsync):
    """A project's sampler, with a count of its own. It takes the oldest prompts."""

    samples = 0

    def _select_prompt_uids(self, partition_id, sampleable, size):
        self.samples += 1
        in_order = [uid for uid in self.prompt_global_steps[partition_id] if uid in sampleable]
        return super()._select_prompt_uids(partition_id, in_order, size)


class Replaying(Counting):
    def sample(self, *args, **kwargs):
        transfer_queue.kv_batch_put(["old_0_0"], "train", [{"row": 0}])
        return super().sample(*args, **kwargs)


class WithoutActors:
    raykeep_transient = "self.outside", "self.agent_loop_manager"

    def _setup(self):
        self.tokenizer = self.processor = None
        self.checkpoint_manager = MagicMock()
        self._init_dataloader()
        self._init_dump_executor()
        self._load_checkpoint()

    def _step_once(self, metrics, timing_raw, size):
        batch, _ = self.replay_buffer.sample(
            global_steps=self.global_steps, partition_id="train", batch_size=size
        )
        rows = [tag["row"] for tag in batch.tags]
        self.outside.loss = self.outside.train(self.global_steps, rows, self.replay_buffer.samples)
        return batch

    def _compute_metrics(self, batch, metrics, *args, **kwargs):
        metrics["loss"] = self.outside.loss


def launch(folder, *, cut_in=None, nan_in=None, plain=False, sampler="Counting"):
    """Returns what each finished step trained on, and the rows that were sent to be answered."""
    queue, trained = Queue(), []

    def train(step, *seen):
        if step == cut_in:
            raise Cut
        trained.append((step, *seen))
        return math.nan if step == nan_in else 1.0

    words = ["data.train_batch_size=2", "data.dataloader_num_workers=0", "data.seed=1"]
    words += ["trainer.logger=[]", "trainer.val_before_train=False"]
    words += [f"trainer.total_training_steps={STEPS}", f"trainer.default_local_dir={folder}"]
    words += ["trainer.v1.trainer_mode=colocate_async"]
    words += ["trainer.v1.colocate_async.num_warmup_batches=2"]
    words += [f"trainer.v1.sampler.custom_sampler.path=pkg://{__name__}"]
    words += [f"trainer.v1.sampler.custom_sampler.name={sampler}"]
    with hydra.initialize_config_module("verl.trainer.config", version_base=None):
        config = hydra.compose("ppo_trainer", words)
    rows = [{"row": torch.tensor(n), "raw_prompt": [{"content": str(n)}]} for n in range(9)]
    cls, base = type("Own", (WithoutActors, PPOTrainerColocateAsync), {}), trainer_base.PPOTrainer

    def fit():
        trainer = cls(config)
        trainer.outside = SimpleNamespace(train=train)
        trainer.init()
        trainer.fit(queue)

    own = {name: getattr(queue, name) for name in ("kv_list", "kv_batch_put", "kv_clear")}
    with (
        suppress(Cut),
        patch.multiple(transfer_queue, **own),
        patch.object(trainer_base, "create_rl_dataset", lambda *args, **kwargs: rows),
        patch.multiple(Tracking, log=Tracking.log, __init__=Tracking.__init__),
        patch.object(base, "_load_checkpoint", base._load_checkpoint),
    ):
        if plain:
            fit()
        else:
            guard = Divergence(patience=1, rollbacks=1)
            with local_run(folder / "run", None, Snapshots(every=1, keep=9), guard) as run:
                Loop(run, config.trainer).take_over(cls, is_v1=True)
                fit()
    return trained, queue.sent


def test_each_prompt_is_trained_on_once_through_a_death_in_every_step(tmp_path):
    calm, sent = launch(tmp_path, plain=True)
    launches = [launch(tmp_path, cut_in=step) for step in (1, 2, 2, 3, 4, 5, 6, 7, None)]
    assert [each for trained, _ in launches for each in trained] == calm
    assert launches[-1][1] == sent[-6:]  # the two batches that waited, and the last step's own
    assert launch(tmp_path)[0] == []


@pytest.mark.parametrize("step", [0, 3])
def test_a_rollback_brings_back_the_prompts_that_waited_then(tmp_path, step):
    calm, _ = launch(tmp_path, plain=True)
    launch(tmp_path, cut_in=step + 2)
    assert main(["rollback", str(tmp_path / "run"), "--step", str(step)]) == 0
    assert launch(tmp_path)[0] == calm[step:]


@pytest.mark.parametrize("step", [3, STEPS])
def test_a_nan_is_rolled_back_and_its_prompts_are_dropped(tmp_path, step):
    calm, _ = launch(tmp_path, plain=True)
    with pytest.raises(TrainingDiverged):
        launch(tmp_path, nan_in=step)
    assert launch(tmp_path)[0] == calm[step:]
    skipped = [row["step"] + 1 for row in metrics(tmp_path / "run") if row.get("skipped")]
    assert (skipped, len(metrics(tmp_path / "run"))) == ([step - 1, step], STEPS)


def test_a_sampler_that_keeps_trajectories_for_later_is_refused(tmp_path):
    with pytest.raises(RaykeepError, match="Replaying has left 1 trajectories"):
        launch(tmp_path, sampler="Replaying")
