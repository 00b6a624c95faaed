"""A project's own subclass of verl's legacy trainer, in one process and with no actor."""

import importlib.util
import json
import math
import random
import sys
from contextlib import suppress
from types import SimpleNamespace
from unittest.mock import Mock, patch

import pytest
import torch
from omegaconf import OmegaConf
from ray.actor import ActorHandle

from raykeep import Divergence, RaykeepError, Snapshots
from raykeep.cli.main import main
from raykeep.errors import TrainingDiverged
from raykeep.integrations.verl.loop import Loop
from tests.support.local_run import local_run
from tests.support.runs import metrics, status

if not importlib.util.find_spec("verl"):
    pytest.skip("needs verl", allow_module_level=True)
for absent in ("trl", "deepspeed"):  # verl would import them, and fails on today's TRL
    sys.modules.setdefault(absent, None)

from torchdata.stateful_dataloader import StatefulDataLoader  # noqa: E402
from torchdata.stateful_dataloader.sampler import RandomSampler  # noqa: E402
from verl.trainer.ppo.ray_trainer import RayPPOTrainer  # noqa: E402
from verl.utils.tracking import Tracking  # noqa: E402

pytestmark = [pytest.mark.trainer, pytest.mark.verl]


class Cut(BaseException):
    pass


class Rows(torch.utils.data.Dataset):
    def __init__(self):
        self.rows, self.level = list(range(10)), 0

    def __len__(self):
        return len(self.rows)

    def __getitem__(self, index):
        return self.rows[index] + 100 * self.level


class Curriculum:
    """It draws each row when it is asked, from as many as the steps have opened so far."""

    def __init__(self):
        self.draw, self.opened = random.Random(0), 2

    def __len__(self):
        return 10

    def __iter__(self):
        return (self.draw.randrange(self.opened) for _ in range(10))


class StatefulCurriculum(Curriculum):
    given = 0

    def __iter__(self):
        while self.given < 10:
            self.given += 1
            yield self.draw.randrange(self.opened)
        self.given = 0

    def state_dict(self):
        return {"given": self.given}

    def load_state_dict(self, state):
        self.given = state["given"]


class Filtering:
    """As in DAPO, a step takes batches until it has enough rows that are of use."""

    def __init__(self, config, see, workers=0, sampler=None):
        self.config, self.total_training_steps = config, config.trainer.total_training_steps
        self.train_dataset, self.use_critic = Rows(), False
        seeded = torch.Generator().manual_seed(1)
        self.train_dataloader = StatefulDataLoader(
            self.train_dataset,
            batch_size=2,
            num_workers=workers,
            sampler=sampler() if sampler else RandomSampler(self.train_dataset, generator=seeded),
        )
        self.outside = SimpleNamespace(see=see)
        self.checkpoint_manager = SimpleNamespace(update_weights=lambda step: see("push", step))
        self.actor_rollout_wg = SimpleNamespace(load_checkpoint=lambda *args, **kwargs: None)

    raykeep_transient = ("self.outside",)

    def _load_checkpoint(self):
        super()._load_checkpoint()
        self.history = [f"began at {self.global_steps}"]

    def is_of_use(self, row):
        return row % 3 > 0

    def after_step(self):
        pass

    def fit(self):
        logger = Tracking("project", "experiment", [])
        self.global_steps = self.gen_steps = 0
        self._load_checkpoint()
        self.checkpoint_manager.update_weights(self.global_steps)
        if self.config.trainer.val_before_train:
            logger.log({"val-core/score": 0.0}, self.global_steps)
        self.global_steps += 1
        kept, baseline = [], 0.0
        first_epoch = self.global_steps // len(self.train_dataloader)
        for epoch in range(first_epoch, self.config.trainer.total_epochs):
            for batch in self.train_dataloader:
                self.gen_steps += 1
                kept += [row for row in batch.tolist() if self.is_of_use(row)]
                if len(kept) < 2:
                    continue
                baseline = (baseline + sum(kept) + torch.rand(()).item()) / 2
                self.history.append(kept)
                self.config.temperature *= 0.5
                seen = epoch, self.gen_steps, baseline, self.config.temperature, self.history
                loss = self.outside.see("step", self.global_steps, kept, *seen)
                logger.log({"loss": loss, "val-core/score": self.global_steps}, self.global_steps)
                kept = []
                if self.global_steps >= self.total_training_steps:
                    return
                self.global_steps += 1
                if self.after_step() == "next epoch":
                    break


def launch(folder, project=Filtering, *, steps=8, cut_in=None, nan_in=None, **options):
    """Returns what the finished steps saw. With `plain`, the project runs by itself."""
    seen = []

    def see(what, step, *values):
        if (what, step) == ("step", cut_in):
            raise Cut
        seen.append((what, step, repr(values)))
        return math.nan if values and values[0] == nan_in else 1.0

    settings = {"total_training_steps": steps, "total_epochs": 3, "val_before_train": True}
    settings |= {"default_local_dir": str(folder / "saves"), "default_hdfs_dir": None}
    settings |= {"resume_mode": "auto", "resume_from_path": None, "save_freq": -1}
    settings["del_local_ckpt_after_load"] = False
    config = OmegaConf.create({"trainer": settings, "temperature": 1.0})
    trainer = type("Project", (project, RayPPOTrainer), {})
    torch.manual_seed(0)
    if options.pop("plain", False):
        trainer(config, see, **options).fit()
        return seen
    guard = Divergence(patience=1, rollbacks=1)
    with (
        suppress(Cut),
        patch.multiple(Tracking, log=Tracking.log, __init__=Tracking.__init__),
        patch.object(RayPPOTrainer, "_load_checkpoint", RayPPOTrainer._load_checkpoint),
        local_run(folder / "run", None, Snapshots(every=1, keep=20), guard) as run,
    ):
        Loop(run, config.trainer).take_over(trainer, is_v1=False)
        trainer(config, see, **options).fit()
    return seen


def steps_of(seen):
    return [each for each in seen if each[0] == "step"]


def rows_of(seen):
    return {step: json.loads(text[1:].split("]")[0] + "]") for _, step, text in steps_of(seen)}


def move_from_verl(folder, step):
    (folder / f"saves/global_step_{step}").mkdir(parents=True)
    (folder / "saves/latest_checkpointed_iteration.txt").write_text(str(step))


class Unfiltered(Filtering):
    def is_of_use(self, row):
        return True


class Hasty(Filtering):
    def after_step(self):
        return "next epoch" if self.global_steps == 3 else None


class Harder(Filtering):
    def after_step(self):
        self.train_dataset.level += 1


class Opening(Filtering):
    def after_step(self):
        self.train_dataloader.sampler.opened += 1


@pytest.mark.parametrize(
    ("project", "options", "first"),
    [
        (Filtering, {}, 0),
        (Filtering, {}, 4),
        (Filtering, {"workers": 1}, 0),
        (Unfiltered, {}, 0),
        (Hasty, {}, 0),
        (Harder, {}, 0),
        (Opening, {"sampler": StatefulCurriculum}, 0),
    ],
)
def test_a_project_resumed_after_each_step_goes_on_as_by_itself(tmp_path, project, options, first):
    if first:
        move_from_verl(tmp_path, first)
    calm = launch(tmp_path, project, plain=True, **options)
    cuts = [*range(first + 1, calm[-1][1] + 1), None]
    launches = [launch(tmp_path, project, cut_in=step, **options) for step in cuts]
    assert [each for seen in launches for each in steps_of(seen)] == steps_of(calm)
    assert [seen[0][1] for seen in launches] == [first, *range(first, calm[-1][1])]
    assert [row["step"] + 1 for row in metrics(tmp_path / "run")] == cuts[:-1]
    assert (status(tmp_path / "run")["state"], calm[-1][1] > first + 2) == ("finished", True)
    assert steps_of(launch(tmp_path, project, **options)) == []


def test_a_project_that_runs_out_of_epochs_has_finished(tmp_path):
    calm = steps_of(launch(tmp_path, steps=15, plain=True))
    assert launch(tmp_path, steps=15, cut_in=7)[1:] + launch(tmp_path, steps=15)[1:] == calm
    shown = status(tmp_path / "run")
    assert (shown["state"], shown["step"], shown["steps"]) == ("finished", len(calm), len(calm))
    assert steps_of(launch(tmp_path, steps=15)) == []


def test_the_first_models_score_is_in_the_first_row_and_not_the_result(tmp_path):
    launch(tmp_path, cut_in=3)
    assert status(tmp_path / "run")["summary"] == {}
    launch(tmp_path, steps=4)
    assert status(tmp_path / "run")["summary"] == {"val-core/score": 4}
    rows = metrics(tmp_path / "run")
    assert [row.get("initial/val-core/score") for row in rows] == [0.0, None, None, None]
    launch(tmp_path, cut_in=6)
    assert status(tmp_path / "run")["summary"] == {}


def test_more_steps_for_a_finished_run_say_what_begins_anew(tmp_path, capsys):
    calm = rows_of(launch(tmp_path, steps=4, plain=True))
    assert rows_of(launch(tmp_path, steps=2)) | rows_of(launch(tmp_path, steps=4)) == calm
    assert "the variables that it assigns begin anew" in capsys.readouterr().err


def test_a_moved_run_is_rolled_back_by_verls_numbers(tmp_path):
    move_from_verl(tmp_path, 4)
    calm = steps_of(launch(tmp_path))
    assert main(["rollback", str(tmp_path / "run"), "--step", "6"]) == 0
    assert steps_of(launch(tmp_path)) == calm[2:]


@pytest.mark.parametrize("blamed", [2, 3, 4, 5])
def test_a_nan_is_rolled_back_and_all_its_batches_are_skipped(tmp_path, blamed):
    calm = rows_of(launch(tmp_path, steps=6, plain=True))
    with pytest.raises(TrainingDiverged):
        launch(tmp_path, steps=6, nan_in=calm[blamed])
    again = rows_of(launch(tmp_path, steps=6))
    skipped = [row["step"] + 1 for row in metrics(tmp_path / "run") if row.get("skipped")]
    assert (blamed in skipped, blamed in again) == (True, False)
    assert again == {step: calm[step] for step in range(min(again), 7) if step not in skipped}


@pytest.mark.parametrize(("first", "finished"), [(0, 3), (0, 5), (5, 2), (5, 5)])
def test_a_run_of_an_earlier_release_goes_on_with_its_own_count(tmp_path, first, finished):
    """That counted from 0, and committed an epoch's last step after the loader's end."""
    if first:
        move_from_verl(tmp_path, first)
    calm = steps_of(launch(tmp_path, Unfiltered, steps=12, plain=True))
    sampler = RandomSampler(Rows(), generator=torch.Generator().manual_seed(1))
    loader = StatefulDataLoader(Rows(), batch_size=2, sampler=sampler)
    batches = iter(loader)
    with local_run(tmp_path / "run") as run:
        run.transient("*")
        state = run.keep("verl", Earlier(loader=None, kl=None, before=first))
        for step in run.steps(finished):
            for _ in range(1 + (step == 4)):
                next(batches, None)
            state["loader"] = loader.state_dict()
            run.log(**{"training/global_step": first + step + 1})

    def batches_and_epochs(seen):
        return [(step, text.split(", ")[:3]) for _, step, text in seen]

    resumed = steps_of(launch(tmp_path, Unfiltered, steps=12))
    assert batches_and_epochs(resumed) == batches_and_epochs(calm[finished:])
    assert status(tmp_path / "run")["step"] == 12 - first


class Earlier(dict):
    def state_dict(self):
        return dict(self)

    def load_state_dict(self, state):
        self.update(state)


def test_a_plain_actor_that_may_hold_state_is_named(tmp_path, capsys):
    class WithAnActor(Filtering):
        def _load_checkpoint(self):
            self.replay = Mock(ActorHandle)
            super()._load_checkpoint()

    launch(tmp_path, WithAnActor, steps=1)
    assert "does not bring back the state of self.replay," in capsys.readouterr().err


class Growing(Filtering):
    def after_step(self):
        self.train_dataset.rows.append(1)


class Reloading(Filtering):
    def after_step(self):
        self.train_dataloader = StatefulDataLoader(self.train_dataset)


class Jumping(Filtering):
    def after_step(self):
        self.global_steps += 1


class Generating(Filtering):
    def after_step(self):
        self.later = (n for n in range(3))


@pytest.mark.parametrize(
    ("project", "options", "message"),
    [
        (Opening, {"sampler": Curriculum}, r"self\.train_dataloader\.sampler\..* a state_dict"),
        (Harder, {"workers": 1}, r"self\.train_dataset\.level .*dataloader_num_workers=0"),
        (Growing, {}, r"length of self\.train_dataset"),
        (Reloading, {}, r"replaced self\.train_dataloader"),
        (Jumping, {}, "global_steps has gone from 1 to 3"),
        (Generating, {}, r"self\.later goes from one step .*`raykeep_transient`"),
    ],
)
def test_what_cannot_come_back_is_refused_by_its_path(tmp_path, project, options, message):
    with pytest.raises(RaykeepError, match=message):
        launch(tmp_path, project, **options)
    assert status(tmp_path / "run")["step"] == 0
