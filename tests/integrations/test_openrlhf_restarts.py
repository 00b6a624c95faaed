"""The level Checkpoints, on stand-ins for OpenRLHF's trainer and ranks, with no Ray."""

import json
import math
from collections import defaultdict
from contextlib import contextmanager, nullcontext
from itertools import count
from pathlib import Path
from types import SimpleNamespace as Section

import pytest
import ray

from raykeep import RaykeepError
from raykeep.integrations.openrlhf import actors, in_rank, main, prompts, restarts, support
from raykeep.integrations.openrlhf.evaluations import Evaluations
from raykeep.launch import checkpointed
from raykeep.store.folder import RunFolder
from raykeep.store.launching import VARIABLE, Launch
from raykeep.store.stop import StopRequest, write_stop

FLAGS = {
    **{"ckpt.path": "saves", "ckpt.output_dir": "out", "ckpt.load_enable": False},
    **{"ckpt.save_steps": math.inf, "ds.use_universal_ckpt": False, "ds.enable_sleep": False},
    **{"actor.model_name_or_path": "model", "critic.model_name_or_path": None},
    **{"train.async_enable": False, "train.agent_func_path": None, "train.num_episodes": 1},
    **{"reward.remote_url": ["reward.py"], "data.prompt_dataset": "rows", "eval.dataset": None},
    **{"logger.wandb.key": None, "logger.wandb.run_name": "", "logger.tensorboard_dir": None},
    **{"algo.kl.init_coef": 0.1, "algo.kl.target": None, "actor.adam.lr": 1, "vllm.num_engines": 1},
    "use_ms": True,
}


class Dataset:
    days = count()

    def __init__(self, rows):
        day = next(self.days)
        self.prompts, self.labels = [f"Day {day}: {row['input']}" for row in rows], []


class Rank:
    def __init__(self, args):
        self.actor = Section(model=Section(save_checkpoint=self._save))
        self.trainer = Section(replay_buffer=Section(items=[]))
        self.strategy = Section(args=args, time_steps={}, get_rank=int, load_ckpt=self._load)

    def _save(self, folder, **_):
        Path(folder).mkdir()

    def _load(self, engine, folder):
        return folder if Path(folder).exists() else None, {}


class Trainer:
    """Each start trains one step, in which its KL doubles and its best value becomes 0.5."""

    best_eval_metric_key, best_eval_metric_value, _latest_eval_metric_value = "pass1", 0.5, 0.5
    critic_model_group = None

    def __init__(self, args):
        self.args, self.kl_ctl, rank = args, Section(value=args.algo.kl.init_coef), Rank(args)
        self.actor_model_group = Section(async_run_method=lambda _, f, *a: [f(rank, *a)])
        self.samples_generator = Section(generate_samples=list)
        self.prompts_dataloader = Section(dataset=Dataset([{"input": Path("rows").read_text()}]))

    def init_checkpoint_states(self): ...

    def save_logs_and_checkpoints(self, *_): ...

    def fit(self):
        place = self.init_checkpoint_states()
        self.began = place | {"kl": self.kl_ctl.value}
        self.kl_ctl.value *= 2
        step = place["global_step"] + 1
        self.save_logs_and_checkpoints(step, {}, place | {"global_step": step})
        self.samples_generator.generate_samples()


def sections(flags):
    own, below = {}, defaultdict(dict)
    for key, value in flags.items():
        first, _, rest = key.partition(".")
        (below[first] if rest else own)[rest or first] = value
    return Section(**own, **{name: sections(each) for name, each in below.items()})


@pytest.fixture
def budgets(monkeypatch):
    monkeypatch.setattr(in_rank, "stage_saves", lambda *budget: given.extend(budget))
    return (given := [])


@pytest.fixture
def train(tmp_path, run_dir, monkeypatch, budgets):
    """Starts the job once, and returns what its trainer began with."""
    monkeypatch.chdir(tmp_path)
    for folder in (run_dir, tmp_path / "model"):
        folder.mkdir(exist_ok=True)
    for name in ("rows", "reward.py", "model/model.safetensors"):
        Path(name).write_text("a = 1")
    takers, starts = [], count()
    for owner, name, value in [
        (checkpointed, "ended_actors", list),
        (checkpointed, "_LOOK_SECONDS", 1000.0),
        (ray, "is_initialized", lambda: True),
        (ray, "get", list),
        (support, "why_not_at_all", lambda _: None),
        (support, "reasons_against_actors", lambda _: ["it is a stand-in"]),
        (prompts, "_DATASET", f"{__name__}:Dataset"),
        (actors, "with_the_trainer_here", lambda _, take: nullcontext(takers.append(take))),
        (main.Training, "finish", lambda _: None),
    ]:
        monkeypatch.setattr(owner, name, value)

    def start(flags=None, **options):
        launch = Launch(str(run_dir), f"start-{next(starts)}", options=options)
        monkeypatch.setenv(VARIABLE, launch.environment()[VARIABLE])
        with main.running(args := sections(FLAGS | (flags or {}))):
            takers.pop()(trainer := Trainer(args))
            trainer.fit()
        return trainer.began

    return start


@contextmanager
def refused(capsys, why):
    with pytest.raises(SystemExit, match=r"^1$"):
        yield
    assert why in capsys.readouterr().err


def test_it_goes_on_with_a_dated_template_and_more_engines_within_its_budget(train, budgets):
    train()
    assert train({"vllm.num_engines": 2}, budget="1MiB")["global_step"] == 1
    assert train({"vllm.num_engines": 3}, allow_change=True)["global_step"] == 2
    assert budgets == ["1MiB"]


@pytest.mark.parametrize(
    ("name", "why"),
    [
        ("rows", "the prompts or labels of rows"),
        ("reward.py", "reward_code"),
        ("model/model.safetensors", "model_hash"),
    ],
)
def test_an_edited_file_is_refused_until_it_is_put_back(train, capsys, name, why):
    train()
    Path(name).write_text("a = 2")
    with refused(capsys, why):
        train()
    Path(name).write_text("a = 1")
    assert train()["global_step"] == 1


def test_only_changes_that_take_effect_are_allowed(train, capsys):
    train()
    with refused(capsys, "actor.adam.lr"):
        train({"actor.adam.lr": 2}, allow_change=True)
    Path("reward.py").write_text("a = 2")
    assert train(changed := {"algo.kl.init_coef": 4}, allow_change=True)["kl"] == 4
    assert train(changed | {"algo.kl.target": 1}, allow_change=True)["kl"] == 8
    with refused(capsys, "algo.kl.init_coef"):
        train({"algo.kl.init_coef": 5, "algo.kl.target": 1}, allow_change=True)


def test_the_best_value_is_that_of_the_checkpoint_that_remains(train):
    train()
    (best := Path("saves/_actor/best_global_step1")).mkdir(parents=True)
    (best / "metric.json").write_text(json.dumps({"metric_key": "pass1", "metric_value": 0.75}))
    assert train()["best_eval_metric_value"] == 0.75
    best.rename("set-aside")
    assert train()["best_eval_metric_value"] == -math.inf


def test_it_makes_no_saves_that_a_rank_would_not_see(train, run_dir, monkeypatch, capsys):
    monkeypatch.setattr(restarts, "_sees", lambda *_: False)
    train()
    assert "raykeep makes no checkpoints" in capsys.readouterr().err
    stop = RunFolder(run_dir), StopRequest("stopped", "a test")
    monkeypatch.setattr(Trainer, "save_logs_and_checkpoints", lambda *_: write_stop(*stop))
    with pytest.raises(SystemExit, match=r"^75$"):
        train()
    assert not [*Path("saves").rglob("step-*")]


def test_a_rank_that_loads_nothing_raises(tmp_path):
    with pytest.raises(RaykeepError, match="has found no checkpoint to load"):
        in_rank.load(Rank(sections(FLAGS)), str(tmp_path))


def test_a_wait_for_an_evaluation_is_not_timed_by_a_shorter_one():
    longest, usual, payloads = {}, [], iter([("samples",), ("eval", 2), ("eval", 4)])

    @contextmanager
    def doing(what):
        usual.append(longest.get(what))
        yield
        longest[what] = max(longest.get(what, 0), seconds.pop(0))

    trainer = Section(
        args=Section(eval=Section(dataset="rows", steps=2)),
        rollout_slots=Section(put=lambda step: None),
        rollout_queue=Section(get=payloads.__next__),
        broadcast_to_vllm=list,
    )
    Evaluations(Section(doing=doing, longest=longest.get), trainer)
    seconds, put, get = [1, 900, 1, 800], trainer.rollout_slots.put, trainer.rollout_queue.get
    put(2), get(), trainer.broadcast_to_vllm(), get()
    put(2), put(3), trainer.broadcast_to_vllm()  # a step's own wait
    put(4), get()
    assert usual == [None, None, None, 900]
