"""A series of trainings in one run folder, with a driver's real loop and no Ray."""

import json
import shutil
from dataclasses import asdict

import pytest

from raykeep import RaykeepError
from raykeep.launch import series as module
from raykeep.launch.series import Series
from raykeep.store import launching
from raykeep.util import model_hash
from tests.support.local_run import local_run
from tests.support.runs import cli, metrics


class Killed(Exception):
    pass


class Trainer:
    """Each of its two steps adds the data to the weights."""

    def __init__(self, folder, monkeypatch):
        self.base, self.output, self.run_dir = folder / "base", folder / "output", folder / "run"
        self._monkeypatch, self._attempt, self.steps = monkeypatch, 0, 0
        write(self.base, "base ")
        (self.run_dir / "supervisor").mkdir(parents=True)
        (self.run_dir / "supervisor/lock").touch()
        self.restart()

    def restart(self, **options):
        self._attempt += 1
        launch = launching.Launch(str(self.run_dir), "id", options=options, attempt=self._attempt)
        self._monkeypatch.setenv(launching.VARIABLE, json.dumps(asdict(launch)))

    def train(self, model, data, die_after=None):
        series = Series("stand-in", "Advice")
        config = series.begin({"data": data}, model_hash.of_folder(str(model)), self.output)
        with local_run(series.path, config) as run:
            weights, first = run.hold("weights", read(model)), series.first_step
            for step in run.steps(first + 2, first=first):
                if step - first == die_after:
                    raise Killed
                weights.value += data
                self.steps += 1
                run.log(data=data)
            write(series.draft, weights.value)
            series.publish()
        series.finish()

    def die(self, *args, **options):
        with pytest.raises(Killed):
            self.train(*args, **options)
        self.restart()


def write(folder, weights):
    folder.mkdir(exist_ok=True)
    (folder / "model.safetensors").write_text(weights)


def read(folder):
    return (folder / "model.safetensors").read_text()


@pytest.fixture
def trainer(tmp_path, monkeypatch):
    return Trainer(tmp_path, monkeypatch)


def test_the_trainings_share_one_folder_and_one_count(trainer):
    trainer.train(trainer.base, "a")
    trainer.train(trainer.output, "b")
    trainer.die(trainer.output, "c", die_after=1)
    trainer.train(trainer.output, "c")
    assert (read(trainer.output), trainer.steps) == ("base aabbcc", 6)
    assert [(row["step"], row["data"]) for row in metrics(trainer.run_dir)] == [
        *enumerate("aabbcc")
    ]
    assert not (trainer.run_dir / "trainings").exists()


def test_new_data_after_a_finished_training_is_a_new_training(trainer):
    trainer.train(trainer.base, "a")
    trainer.restart()
    trainer.train(trainer.output, "b")
    assert read(trainer.output) == "base aabb"


def test_one_start_may_train_twice_on_the_same_data(trainer):
    for model in (trainer.base, trainer.output, trainer.output):
        trainer.train(model, "a")
    assert read(trainer.output) == "base aaaaaa"


@pytest.mark.parametrize("is_moved", [False, True])
def test_a_kill_around_the_save_over_the_input_does_not_train_again(trainer, monkeypatch, is_moved):
    def dying(draft, output, move=module._move):
        if is_moved:
            move(draft, output)
        raise Killed

    shutil.copytree(trainer.base, trainer.output)
    with monkeypatch.context() as patch:
        patch.setattr(module, "_move", dying)
        trainer.die(trainer.output, "a")
    trainer.train(trainer.output, "a")
    assert (read(trainer.output), trainer.steps) == ("base aa", 2)
    assert sorted(each.name for each in trainer.base.parent.iterdir()) == ["base", "output", "run"]


def test_a_loop_that_begins_again_is_refused(trainer):
    trainer.train(trainer.base, "a")
    trainer.die(trainer.output, "b", die_after=0)
    with pytest.raises(RaykeepError, match=r"starts from another one\. Advice"):
        trainer.train(trainer.base, "c")
    assert read(trainer.output) == "base aa"


def test_a_finished_training_is_not_taken_for_one_on_a_replaced_model(trainer):
    shutil.copytree(trainer.base, trainer.output)
    trainer.train(trainer.output, "a")
    trainer.restart()
    write(trainer.output, "another ")
    with pytest.raises(RaykeepError, match="starts from another one"):
        trainer.train(trainer.output, "a")


@pytest.mark.parametrize(
    ("weights", "data", "named"), [("base ", "b", "data was"), ("another ", "a", "model_hash was")]
)
def test_an_unfinished_training_is_given_up_only_on_request(trainer, weights, data, named):
    trainer.die(trainer.base, "a", die_after=1)
    write(trainer.base, weights)
    with pytest.raises(RaykeepError, match=named):
        trainer.train(trainer.base, data)
    trainer.restart(allow_change=True)
    trainer.train(trainer.base, data)
    assert read(trainer.output) == weights + data * 2


def test_a_training_with_no_finished_step_may_change(trainer):
    trainer.die(trainer.base, "a", die_after=0)
    trainer.train(trainer.base, "b")
    assert read(trainer.output) == "base bb"


def test_another_jobs_run_is_never_given_up(trainer):
    with local_run(trainer.run_dir, {"of": "another job"}) as run:
        assert [*run.steps(2)] == [0, 1]
    trainer.restart(allow_change=True)
    with pytest.raises(RaykeepError, match="the run of another job"):
        trainer.train(trainer.base, "a")


def test_a_training_that_has_saved_its_model_is_not_rolled_back(trainer):
    trainer.train(trainer.base, "a")
    refused = cli("rollback", trainer.run_dir)
    assert (refused.returncode, "would not undo" in refused.stderr) == (1, True)
