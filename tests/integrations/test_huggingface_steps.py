"""The Trainer at the level Steps, in one process. Each job is compared with its plain run."""

import dataclasses
import itertools
import json
import random
import shutil
import threading
import types

import datasets
import pytest
import torch
import transformers

from raykeep.integrations.huggingface import support
from raykeep.launch import stepped
from raykeep.launch.steps import durable, saves
from raykeep.store import launching
from raykeep.store.stop import StopRequest, write_stop
from raykeep.store.warnings import read_warnings
from tests.support.launched_here import Died, Here, Steps
from tests.support.tiny_model import write_tiny_model

pytestmark = pytest.mark.slow


@pytest.fixture
def here(tmp_path):
    with Here(tmp_path / "run") as launched:
        yield launched


class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.layers = torch.nn.Sequential(
            torch.nn.Linear(4, 8), torch.nn.Dropout(0.3), torch.nn.Linear(8, 1)
        )

    def forward(self, x, labels):
        guesses = self.layers(x).squeeze(-1)
        return {"loss": (guesses - labels).square().mean(), "logits": guesses}


def row(n):
    return {"x": torch.tensor([n % 3, n % 5, n % 7, 1.0]), "labels": float(n % 4)}


class Rows(torch.utils.data.Dataset):
    def __init__(self, count=21, noise=0.0, first=0):
        self.count, self.noise, self.first = count, noise, first

    def __len__(self):
        return self.count

    def __getitem__(self, n):
        found = row(self.first + n)
        return found | {"x": found["x"] + self.noise * torch.rand(4)} if self.noise else found


class Stream(torch.utils.data.IterableDataset):
    """It has no length, and shuffles its rows in place for each epoch."""

    def __init__(self):
        self.order, self.dice = list(range(13)), random.Random(0)

    def __iter__(self):
        self.dice.shuffle(self.order)
        return map(row, self.order)


def builder(folder, data=Rows, cls=transformers.Trainer, callbacks=list, **settings):
    def build():
        defaults = {"max_steps": 12, "per_device_train_batch_size": 2, "learning_rate": 0.01}
        defaults |= {"use_cpu": True, "report_to": [], "disable_tqdm": True, "logging_steps": 5}
        args = transformers.TrainingArguments(str(folder), **defaults | settings)
        sets = {"train_dataset": data(), "eval_dataset": Rows(4, noise=0.1)}
        return cls(model=Model(), args=args, callbacks=callbacks(), **sets)

    return build


def plain(build, **arguments):
    trainer = build()
    trainer.output = trainer.train(**arguments)
    return trainer


def assert_the_same(kept, calm):
    torch.testing.assert_close(kept.model.state_dict(), calm.model.state_dict(), rtol=0, atol=0)
    timeless = [
        [{k: v for k, v in each.items() if "time" not in k and "second" not in k} for each in logs]
        for logs in (kept.state.log_history, calm.state.log_history)
    ]
    assert timeless[0] == timeless[1]


def deaths(*steps):
    return Steps(*(("step", each) for each in steps))


class Curriculum(transformers.TrainerCallback):
    def on_step_end(self, args, state, control, train_dataloader, **_):
        train_dataloader.dataset.first = state.global_step


class Reordered(Rows):
    def __init__(self):
        super().__init__()
        self.order = list(range(self.count))

    def __getitem__(self, n):
        return row(self.order[n])


class Reordering(transformers.TrainerCallback):
    def on_epoch_end(self, args, state, control, train_dataloader, **_):
        random.shuffle(train_dataloader.dataset.order)


class Shuffling(transformers.Trainer):
    """Its plain loader draws each epoch's order from the process's generator."""

    def get_train_dataloader(self):
        return torch.utils.data.DataLoader(self.train_dataset, 2, shuffle=True)


LONG = {"gradient_accumulation_steps": 4, "max_steps": 20}
STANDARD = "work at each epoch's end", "random rows", "a stream"
LOADERS = {
    "epochs with a short last step": {"gradient_accumulation_steps": 3},
    "work at each epoch's end": {"gradient_accumulation_steps": 3, "eval_on_start": True}
    | {"eval_strategy": "epoch", "save_strategy": "epoch", "load_best_model_at_end": True},
    "random rows": {"data": lambda: Rows(70, 0.5), **LONG},
    "random rows in a worker": {"data": lambda: Rows(70, 0.5), "dataloader_num_workers": 1, **LONG},
    "a persistent worker": {"data": lambda: Rows(9, 0.5), "dataloader_num_workers": 1}
    | {"dataloader_persistent_workers": True},
    "a stream": {"data": Stream, "gradient_accumulation_steps": 2},
    "a curriculum": {"data": lambda: Rows(70), "callbacks": lambda: [Curriculum()], **LONG},
    "rows that each epoch changes": {"data": Reordered, "callbacks": lambda: [Reordering()]}
    | {"gradient_accumulation_steps": 3},
    "a plain loader": {"cls": Shuffling, "gradient_accumulation_steps": 2},
    "ignore_data_skip": {"ignore_data_skip": True},
}


@pytest.mark.parametrize(
    "name", [pytest.param(n, marks=[pytest.mark.long] * (n not in STANDARD)) for n in LOADERS]
)
def test_a_death_costs_only_its_step_whatever_the_loader(here, tmp_path, name):
    calm = plain(builder(tmp_path / "calm", **LOADERS[name]))
    loader = calm.callback_handler.train_dataloader
    if support.miscounts_on_a_resume(calm, loader, 0, 1):
        here.start(builder(tmp_path / "out", **LOADERS[name]))
        assert "before 4.57" in launching.read_level(here.folder).reason
        return
    last = calm.state.global_step
    steps = deaths(*(at := [1, 4, 5, 8, 11, last]))
    kept = here.through(builder(tmp_path / "out", **LOADERS[name]), steps)
    assert_the_same(kept, calm)
    assert steps.made == sorted([*range(1, last + 1), *at])
    assert kept.output.training_loss == calm.output.training_loss
    folders = [sorted(e.name for e in (tmp_path / n).iterdir()) for n in ("out", "calm")]
    assert folders[0] == folders[1]
    assert read_warnings(here.folder) == []


@pytest.mark.long
def test_a_restart_passes_over_the_earlier_rows_without_reading_them(here, tmp_path):
    class Counted(Rows):
        def __getitem__(self, n):
            with open(tmp_path / "read", "a") as file:
                file.write(".")
            return row(n)

    build = builder(tmp_path / "out", lambda: Counted(1000), gradient_accumulation_steps=20)
    with pytest.raises(Died):
        here.start(build, deaths(12))
    (tmp_path / "read").unlink()
    kept = here.start(build)
    assert len((tmp_path / "read").read_text()) < 100
    torch.testing.assert_close(
        kept.model.state_dict(), plain(build).model.state_dict(), rtol=0, atol=0
    )


weights = {"of the loss": 1.0}


class Averaging(transformers.TrainerCallback):
    def __init__(self, path):
        self.path, self.lock, self.seen = path, threading.Lock(), 0

    def on_train_begin(self, args, state, control, model, **_):
        self.average = torch.optim.swa_utils.AveragedModel(model)
        self.file = open(self.path, "a")  # noqa: SIM115

    def on_step_end(self, args, state, control, model, **_):
        self.average.update_parameters(model)
        self.seen += 1
        args.max_grad_norm *= 0.9

    def on_train_end(self, args, state, control, model, **_):
        model.load_state_dict(self.average.module.state_dict())
        self.file.close()


class WithItsOwnState(transformers.Trainer):
    transient = ("is_connected",)

    def __init__(self, **given):
        super().__init__(**given)
        weights["of the loss"] = 1.0
        self.extra = (n / 10 for n in itertools.count())
        self.is_connected, self.connections = False, []

    def compute_loss(self, model, inputs, **options):
        if not self.is_connected:
            self.is_connected = True
        self.baseline = 0.9 * getattr(self, "baseline", 0.0) + next(self.extra)
        weights["of the loss"] *= 0.95
        scale = weights["of the loss"] + self.baseline + random.random()
        return super().compute_loss(model, inputs, **options) * scale


def test_what_a_subclass_its_callbacks_and_its_module_change_comes_back(here, tmp_path):
    def build(name):
        callbacks = lambda: [Averaging(tmp_path / "log")]  # noqa: E731
        return builder(tmp_path / name, cls=WithItsOwnState, callbacks=callbacks)

    calm, kept = plain(build("calm")), here.through(build("out"), deaths(2, 7))
    assert_the_same(kept, calm)
    assert kept.pop_callback(Averaging).seen == 12
    assert read_warnings(here.folder) == []


@pytest.mark.long
def test_early_stopping_counts_on_through_a_death(here, tmp_path):
    def build(name):
        stopping = lambda: [transformers.EarlyStoppingCallback(3, 100.0)]  # noqa: E731
        every = {"eval_strategy": "steps", "eval_steps": 2, "save_steps": 2}
        return builder(tmp_path / name, callbacks=stopping, load_best_model_at_end=True, **every)

    calm, kept = plain(build("calm")), here.through(build("out"), Steps(("save", 6)))
    assert kept.state.global_step == calm.state.global_step == 8
    assert_the_same(kept, calm)


def test_state_that_cannot_be_kept_is_named(here, tmp_path):
    class Lazy(transformers.Trainer):
        def compute_loss(self, *args, **options):
            next(vars(self).setdefault("numbers", (n for n in itertools.count())))
            return super().compute_loss(*args, **options)

    here.start(builder(tmp_path / "out", cls=Lazy))
    (warning,) = read_warnings(here.folder)
    assert warning.text.startswith("Lazy.numbers is not kept")


@pytest.mark.long
def test_an_object_that_a_step_makes_does_not_come_back_without_its_lock(here, tmp_path):
    class Pooled(transformers.Trainer):
        def __init__(self, **given):
            super().__init__(**given)
            self.pool = {None: []}

        def compute_loss(self, *args, **options):
            self.pool[None] = self.pool[None] or [types.SimpleNamespace(lock=threading.Lock())]
            with self.pool[None][0].lock:
                return super().compute_loss(*args, **options)

    build = builder(tmp_path / "out", cls=Pooled)
    assert_the_same(here.through(build, deaths(4)), plain(build))
    assert [each.text.split()[0] for each in read_warnings(here.folder)] == ["Pooled.pool"]


@pytest.mark.long
def test_a_model_that_a_step_makes_unsaveable_goes_on_at_the_level_below(here, tmp_path):
    class Spoiling(transformers.TrainerCallback):
        def on_step_end(self, args, state, control, model, **_):
            if state.global_step >= 3:
                model.numbers = (n for n in range(3))

    build = builder(tmp_path / "out", callbacks=lambda: [Spoiling()], save_strategy="no")
    here.through(build, steps := deaths(4, 7))
    assert steps.made == [1, 2, 3, 4, 3, 4, 5, 6, 7, *range(5, 13)]
    assert launching.read_level(here.folder).name == "Checkpoints"
    assert list((here.folder.path / "states").iterdir()) == []


class Pause(transformers.TrainerCallback):
    """As for a time limit of the script's own."""

    def on_step_end(self, args, state, control, **_):
        if state.global_step == 5:
            control.should_save = control.should_training_stop = True


def test_a_training_that_a_callback_has_paused_goes_on_when_it_is_asked_to(here, tmp_path):
    build = builder(tmp_path / "out", callbacks=lambda: [Pause()])
    here.start(build)
    here.start(build, steps := Steps(), resume_from_checkpoint=True)  # a restart after a death
    assert steps.made == []
    here.launch = dataclasses.replace(here.launch, id="the next")
    here.start(build, steps, resume_from_checkpoint=True)
    assert steps.made == list(range(6, 13))


def test_a_callbacks_answer_to_a_stop_is_not_the_trainings_end(here, tmp_path):
    stop_after(here, builder(tmp_path / "out", callbacks=lambda: [Pause()]), 5, is_flushed=True)
    here.start(builder(tmp_path / "out"), steps := Steps())
    assert steps.made == list(range(5, 13))


def test_a_finished_training_only_loads(here, tmp_path):
    build = builder(tmp_path / "out")
    first = here.start(build)
    here.lose_the_fast_tier()
    again = here.start(build, steps := Steps())
    assert (steps.made, again.output, again.is_in_train) == ([], first.output, False)
    assert_the_same(again, first)
    assert len(list((here.folder.path / "states").iterdir())) == 1


def stopping_after(here, step):
    class Stop(Steps):
        __module__ = Steps.__module__

        def on_step_begin(self, args, state, control, **_):
            if state.global_step + 1 == step:
                write_stop(here.folder, StopRequest("stopped", "a test"))

    return Stop()


def stop_after(here, build, step, *, is_flushed=False):
    with pytest.raises(SystemExit, match="75"):
        here.start(build, stopping_after(here, step))
    if is_flushed:
        list(durable.flush(here.launch))
    here.folder.stop.unlink()
    here.lose_the_fast_tier()


@pytest.mark.parametrize("has_room", [True, False])
def test_a_stop_saves_its_step_in_the_run_folder(here, tmp_path, monkeypatch, has_room):
    if not has_room:
        monkeypatch.setattr(saves.Space, "reserve", lambda *_: None)
    build = builder(tmp_path / "out")
    stop_after(here, build, 7)
    kept = here.start(build, steps := Steps())
    assert steps.made == [8, 9, 10, 11, 12]
    assert len(read_warnings(here.folder)) == (not has_room)
    assert_the_same(kept, plain(build))


@pytest.fixture
def one_write(monkeypatch):
    monkeypatch.setattr(saves, "_TIMES_A_WRITE", 1e9)


@pytest.mark.parametrize(("is_flushed", "first"), [(True, 9), (False, 2)])
def test_without_the_fast_tier_it_goes_on_from_the_run_folder(
    here, tmp_path, one_write, is_flushed, first
):
    build = builder(tmp_path / "out")
    with pytest.raises(Died):
        here.start(build, deaths(9))
    if is_flushed:
        assert [each.step for each in durable.flush(here.launch)] == [8]
    here.lose_the_fast_tier()
    kept = here.start(build, steps := Steps())
    assert steps.made[0] == first
    assert [each.steps_lost for each in read_warnings(here.folder)] == [7] * (not is_flushed)
    assert_the_same(kept, plain(build))


@pytest.mark.long
def test_a_copy_that_is_lost_during_its_load_gives_way_to_the_run_folders(
    here, tmp_path, one_write, monkeypatch
):
    build = builder(tmp_path / "out")
    with pytest.raises(Died):
        here.start(build, deaths(9))
    with monkeypatch.context() as patch:
        begin = stepped.KeptObject
        patch.setattr(stepped, "KeptObject", lambda *a: here.lose_the_fast_tier() or begin(*a))
        with pytest.raises(SystemExit, match="1"):
            here.start(build)
    assert launching.read_ending(here.launch).state == "dead"
    assert_the_same(here.start(build), plain(build))


@pytest.mark.long
def test_saves_that_take_too_much_of_the_time_are_spread_out(here, tmp_path, monkeypatch):
    monkeypatch.setattr(stepped, "_SECONDS_IN_HAND", 0.0)
    monkeypatch.setattr(stepped, "_SHARE_OF_THE_TIME", 1e-9)
    build = builder(tmp_path / "out")
    kept = here.through(build, steps := deaths(5))
    assert steps.made[:7] == [1, 2, 3, 4, 5, 2, 3]
    assert_the_same(kept, plain(build))


def refusal(here, capsys, build, **arguments):
    with pytest.raises(SystemExit, match="1"):
        here.start(build, **arguments)
    return capsys.readouterr().err.splitlines()[-1]


def test_a_change_that_the_state_would_hide_is_refused(here, tmp_path, capsys):
    out, allowed = tmp_path / "out", {"options": {"allow_change": True}}
    stop_after(here, builder(out), 5)
    assert "learning_rate" in refusal(here, capsys, builder(out, learning_rate=0.5), **allowed)
    assert "--allow-change" in refusal(here, capsys, builder(out, max_steps=14))
    assert "cannot end at 3" in refusal(here, capsys, builder(out, max_steps=3), **allowed)
    assert "other data" in refusal(here, capsys, builder(out, lambda: Rows(first=1)))
    kept = here.start(builder(tmp_path / "new", max_steps=14, logging_steps=7), **allowed)
    assert [each["step"] for each in kept.state.log_history] == [5, 7, 14, 14]
    assert not any(kept.lr_scheduler.get_last_lr())


def test_a_lost_state_is_not_taken_for_a_new_job(here, tmp_path, capsys):
    stop_after(here, build := builder(tmp_path / "out"), 5)
    shutil.rmtree(here.folder.path / "states")
    assert "is missing or damaged" in refusal(here, capsys, build)


def test_it_begins_from_the_trainers_own_checkpoint_and_then_needs_it_no_more(here, tmp_path):
    plain(builder(tmp_path / "first", save_steps=3))
    build, given = builder(tmp_path / "out"), str(tmp_path / "first/checkpoint-3")
    calm = plain(build, resume_from_checkpoint=given)
    with pytest.raises(Died):
        here.start(build, deaths(6), resume_from_checkpoint=given)
    shutil.rmtree(given)
    kept = here.start(build, steps := Steps(), resume_from_checkpoint=given)
    assert steps.made[0] == 6
    assert_the_same(kept, calm)


@pytest.mark.long
def test_a_script_that_resumes_by_itself_gets_the_later_state(here, tmp_path, capsys):
    build = builder(tmp_path / "out", save_steps=2)
    stop_after(here, build, 5)
    older = str(tmp_path / "out/checkpoint-2")
    assert "has reached step 5" in refusal(here, capsys, build, resume_from_checkpoint=older)
    with pytest.raises(Died):
        here.start(build, steps := deaths(7), resume_from_checkpoint=True)
    assert steps.made == [6, 7]
    plain(build, resume_from_checkpoint=True)  # goes on to step 12 without raykeep
    shutil.rmtree(tmp_path / "out/checkpoint-12")
    here.start(build, steps := Steps(), resume_from_checkpoint=True)
    assert steps.made == [11, 12]


@pytest.mark.parametrize("reason", ["lacks", "cannot be saved"])
def test_the_level_below_goes_on_from_the_trainers_own_save(here, tmp_path, monkeypatch, reason):
    def build():
        trainer = builder(tmp_path / "out", save_steps=4)()
        if reason == "cannot be saved":
            trainer.model.numbers = (n for n in range(3))
        return trainer

    if reason == "lacks":
        needed = {"transformers.trainer:Trainer": "a_name_that_is_gone"}
        monkeypatch.setattr("raykeep.integrations.huggingface.support._NEEDED", needed)
    stop_after(here, build, 2)
    here.through(build, steps := deaths(6))
    assert steps.made[:6] == [3, 4, 5, 6, 5, 6]
    level = launching.read_level(here.folder)
    assert (level.name, reason in level.reason) == ("Checkpoints", True)


def grpo(tmp_path, name, **settings):
    import peft
    import trl

    def build():
        transformers.set_seed(0)
        given = {"max_steps": 10, "learning_rate": 0.01, "use_cpu": True, "bf16": False}
        given |= {"per_device_train_batch_size": 4, "num_generations": 4, "logging_steps": 3}
        given |= {"max_completion_length": 4, "report_to": [], "disable_tqdm": True} | settings
        lora = given.pop("lora", None) and peft.LoraConfig(target_modules="all-linear")
        return trl.GRPOTrainer(
            model=str(tmp_path / "model"),
            reward_funcs=lambda completions, **_: [each.count("3") / 2 for each in completions],
            args=trl.GRPOConfig(str(tmp_path / name), **given),
            train_dataset=datasets.Dataset.from_list([{"prompt": f"{n} + 1"} for n in range(3)]),
            peft_config=lora,
        )

    return build


@pytest.mark.parametrize(
    "settings",
    [
        {"num_iterations": 2, "beta": 0.1, "sync_ref_model": True, "ref_model_sync_steps": 2},
        {"steps_per_generation": 3, "lora": True, "beta": 0.1},
    ],
    ids=json.dumps,
)
@pytest.mark.long
def test_grpo_keeps_the_generations_that_it_holds_over_several_steps(here, tmp_path, settings):
    write_tiny_model(tmp_path / "model")
    calm = plain(grpo(tmp_path, "calm", **settings))
    kept = here.through(grpo(tmp_path, "out", **settings), steps := deaths(2, 5, 8))
    assert len(steps.made) == 13
    assert_the_same(kept, calm)
    assert read_warnings(here.folder) == []
