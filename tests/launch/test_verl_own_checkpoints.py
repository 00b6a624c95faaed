"""The level Checkpoints, on a trainer that saves and resumes as verl's do, with no Ray."""

from contextlib import nullcontext
from pathlib import Path

import pytest
from omegaconf import OmegaConf

from raykeep import RaykeepError
from raykeep.integrations.verl import own_checkpoints
from raykeep.launch import checkpointed
from raykeep.launch.training import Training
from raykeep.store.folder import RunFolder
from raykeep.store.launching import Launch
from raykeep.store.stop import StopRequest, write_stop
from raykeep.store.warnings import read_warnings

TRACKER = "latest_checkpointed_iteration.txt"


class Death(BaseException):
    pass


def die():
    raise Death


class Trainer:
    total_training_steps = 6

    def __init__(self, config, events):
        self.config, self.events, self.trained = config, events, []

    def fit(self):
        settings, self.global_steps = self.config.trainer, 0
        if settings.resume_mode == "resume_path":
            assert Path(settings.resume_from_path, "data.pt").exists()
            self.global_steps = int(settings.resume_from_path.rpartition("_")[2])
        self.global_steps += 1
        while True:
            self.events.get(f"step {self.global_steps}", list)()
            self.trained.append(self.global_steps)
            is_last = self.global_steps >= self.total_training_steps
            if settings.save_freq > 0 and (is_last or self.global_steps % settings.save_freq == 0):
                self._save_checkpoint()
            self.global_steps += 1
            if is_last:
                return

    def _save_checkpoint(self):
        folder = Path(self.config.trainer.default_local_dir)
        (path := folder / f"global_step_{self.global_steps}").mkdir(parents=True, exist_ok=True)
        (path / "actor").touch()
        self.events.get(f"save {self.global_steps}", list)()
        (path / "data.pt").touch()
        (folder / TRACKER).write_text(str(self.global_steps))


@pytest.fixture
def saves(tmp_path):
    return tmp_path / "saves"


@pytest.fixture
def train(run_dir, saves, monkeypatch):
    """Starts the job once, and returns the steps that it has trained."""
    monkeypatch.setattr(checkpointed, "ended_actors", list)
    monkeypatch.setattr(checkpointed, "_LOOK_SECONDS", 1000.0)
    starts = iter(range(100))

    def start(events=None, ending=None, **given):
        launch = Launch(str(run_dir), "launch", attempt=next(starts))
        for name, value in launch.environment().items():
            monkeypatch.setenv(name, value)
        settings = {"resume_mode": "disable", "resume_from_path": None, "save_freq": 2}
        config = OmegaConf.create({"trainer": settings | {"default_local_dir": str(saves)} | given})
        run, trainer = Training({}).with_checkpoints(["a test"]), Trainer(config, events or {})
        expected = pytest.raises(ending) if ending else nullcontext()
        with expected, own_checkpoints.following(run, Trainer, config):
            trainer.fit()
        return trainer.trained

    return start


def stored(folder):
    return sorted(int(path.name.rpartition("_")[2]) for path in folder.glob("global_step_*"))


def someone_elses(folder, step):
    (path := folder / f"global_step_{step}").mkdir(parents=True)
    (path / "data.pt").write_text("theirs")
    (folder / TRACKER).write_text(str(step))
    return path


def test_a_checkpoint_that_a_death_has_cut_short_is_passed_over(train, run_dir):
    train({"save 4": die}, Death)
    assert train() == [3, 4, 5, 6]
    assert [each.steps_lost for each in read_warnings(RunFolder(run_dir))] == [1]


def test_a_tracker_that_a_death_has_left_empty_does_no_harm(train, saves):
    train({"save 4": lambda: ((saves / TRACKER).write_text(""), die())}, Death)
    assert train() == [3, 4, 5, 6]


def test_a_resume_path_is_only_where_the_job_begins(train, tmp_path):
    first = someone_elses(tmp_path / "theirs", 1)
    given = {"resume_mode": "resume_path", "resume_from_path": str(first)}
    assert train({"step 5": die}, Death, **given) == [2, 3, 4]
    assert train(**given) == [5, 6]


def test_it_goes_on_though_each_start_names_another_folder(train, tmp_path):
    train({"step 3": die}, Death)
    assert train(default_local_dir=str(tmp_path / "later")) == [3, 4, 5, 6]


def test_a_finished_job_trains_no_more(train):
    train()
    assert train() == []


def test_a_stop_saves_its_step(train, run_dir, saves):
    def stop():
        write_stop(RunFolder(run_dir), StopRequest("none", "a test"))

    assert train({"step 1": stop}, SystemExit, save_freq=5) == [1, 2]
    assert stored(saves) == [2]


def test_a_job_that_never_saves_is_given_one_checkpoint_at_a_time(train, saves, monkeypatch):
    monkeypatch.setattr(own_checkpoints, "_TIMES_A_SAVE", 0)
    train({"step 4": die}, Death, save_freq=-1)
    assert [path.name for path in saves.glob("raykeep-*/global_step_*")] == ["global_step_3"]
    assert (stored(saves), (saves / TRACKER).exists()) == ([], False)  # for a later job to find
    assert train(save_freq=-1) == [4, 5, 6]
    assert [path.name for path in saves.glob("raykeep-*/global_step_*")] == ["global_step_6"]
    assert train(save_freq=-1) == []


def test_someone_elses_later_checkpoint_is_not_written_over(train, saves):
    theirs = someone_elses(saves, 6)
    with pytest.raises(RaykeepError, match="would write over later checkpoints"):
        train()
    assert train(save_freq=-1) == [1, 2, 3, 4, 5, 6]
    assert (stored(saves), (theirs / "data.pt").read_text()) == ([6], "theirs")


def test_a_checkpoint_that_someone_else_has_saved_since_is_not_taken_for_the_jobs(train, saves):
    train({"step 3": die}, Death)
    theirs = someone_elses(saves, 5)
    with pytest.raises(RaykeepError, match="would write over later checkpoints"):
        train()
    assert train(save_freq=-1) == [3, 4, 5, 6]
    assert (stored(saves), (theirs / "data.pt").read_text()) == ([2, 5], "theirs")


def test_steps_that_were_kept_are_not_started_over(train, monkeypatch):
    monkeypatch.setattr(RunFolder, "read_info", lambda _: object())
    monkeypatch.setattr("raykeep.launch.training.finished_steps", lambda _: 7)
    with pytest.raises(RaykeepError, match="holds 7 steps at the level Actors"):
        train()
