"""Stored pickles name no module of raykeep's but one, and those of a release still load."""

import pickle
import shutil

import pytest

import raykeep
from raykeep import checkpoint, recipes, rewards
from raykeep.checkpoint import tree
from raykeep.stored_names import LOCATIONS, lookup
from raykeep.upgrades.pickled_names import OLD_NAMES
from raykeep.util import pickling
from tests.releases import jobs
from tests.releases.freeze import SCRIPTS
from tests.support.grpo import train_here
from tests.support.pickles import modules_named, modules_named_in
from tests.support.releases import unpack_release
from tests.support.runs import run_python
from tests.support.tiny_model import tiny_overrides

STABLE = {"raykeep.stored_names"}


@pytest.mark.parametrize("name", LOCATIONS)
def test_each_stored_name_is_written_as_that_and_read_back(name):
    data = pickling.dumps(lookup(name))
    assert modules_named(data) == STABLE
    assert pickling.loads(data) is lookup(name)


def test_every_public_class_and_function_has_a_stored_name():
    names = {*raykeep.__all__, *checkpoint.__all__, *rewards.__all__, *recipes.__all__}
    assert names - LOCATIONS.keys() == {"checkpoint", "rewards"}
    assert lookup("samples") is recipes.Samples


def test_every_name_that_the_release_wrote_loads():
    for module, names in OLD_NAMES.items():
        for name, stored_name in names.items():
            assert pickling.loads(f"c{module}\n{name}\n.".encode()) is lookup(stored_name)


def test_the_table_has_every_module_that_the_released_folders_name(tmp_path):
    home = unpack_release(tmp_path)
    for path in home.rglob("*.blueprint"):  # only the launch that wrote one reads it
        path.unlink()
    named = modules_named_in(home)
    assert "raykeep.actor.book" in named
    assert named <= OLD_NAMES.keys()


def test_a_function_that_mentioned_a_module_which_has_gone_still_loads():
    def importing(name):
        return pickling.loads(f"cray.cloudpickle.cloudpickle\nsubimport\n(V{name}\ntR.".encode())

    assert importing("raykeep.gone") is raykeep
    with pytest.raises(ModuleNotFoundError):
        importing("gone")


def test_a_version_in_a_plain_checkpoint_loads_by_either_name(tmp_path, monkeypatch):
    state = {"version": raykeep.Version("policy.3", "versions", 1 << 20)}
    checkpoint.save(state, tmp_path / "new")
    assert modules_named_in(tmp_path / "new") == STABLE

    class AsReleased(pickle._Pickler):
        def save_global(self, value, name=None):
            self.write(b"craykeep.actor.versions\nVersion\n")

    monkeypatch.setattr(tree.pickling, "Pickler", AsReleased)
    checkpoint.save(state, tmp_path / "old")
    assert modules_named_in(tmp_path / "old") == {"raykeep.actor.versions"}
    assert [checkpoint.load({}, tmp_path / name) for name in ("old", "new")] == [state, state]


def test_fresh_run_folders_name_only_the_stable_module(cluster, tiny_model, tmp_path):
    script, runs = shutil.copy(jobs.__file__, tmp_path), tmp_path / "runs"
    run_python(tmp_path, script, runs, *SCRIPTS, env={"RAY_ADDRESS": cluster})
    train_here("grpo", *tiny_overrides(tiny_model), f"run_dir={runs / 'grpo'}", "steps=2")
    for name in (*SCRIPTS, "grpo"):
        assert modules_named_in(runs / name) == STABLE, name
