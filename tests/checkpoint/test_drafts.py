"""`drafting` leaves a loader all of the old weights or all of the new, wherever it is cut off."""

import errno
import itertools
import json
import os
import shutil
from pathlib import Path

import pytest

from raykeep import checkpoint
from tests.support.own_saves import files_in

USERS = {"notes.txt": "mine", "ckpt/step-1/model.safetensors": "mine", "model.bin": "mine"}


def write(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)


def model(age, shards):
    names = [f"model-{n + 1:05d}-of-{shards:05d}.safetensors" for n in range(shards)]
    index = json.dumps({"weight_map": {f"w{n}": name for n, name in enumerate(names)}})
    in_shards = dict.fromkeys(names, age) | {"model.safetensors.index.json": index}
    return {"config.json": age} | (in_shards if shards > 1 else {"model.safetensors": age})


def loaded(folder):
    """Return the ages of the weights that transformers would read."""
    if (folder / "model.safetensors").exists():
        return {(folder / "model.safetensors").read_text()}
    if not (index := folder / "model.safetensors.index.json").exists():
        return set()
    return {(folder / n).read_text() for n in json.loads(index.read_text())["weight_map"].values()}


def save(folder, files):
    with checkpoint.drafting(folder) as draft:
        write(draft, files)


def states_in_a_save(root, files, monkeypatch):
    """Return copies of `root`, each as a kill would leave it before one change of a name."""
    copies = []

    def noting(function):
        def call(*args, **kwargs):
            copies.append(shutil.copytree(root, root.with_name(f"killed-{len(copies)}")))
            return function(*args, **kwargs)

        return call

    with monkeypatch.context() as patch:
        for owner, name in ((Path, "rename"), (Path, "replace"), (Path, "unlink"), (os, "link")):
            patch.setattr(owner, name, noting(getattr(owner, name)))
        save(root / "model", files)
    return copies


@pytest.mark.parametrize(("before", "after"), [*itertools.product((0, 1, 2, 3), (1, 2))])
def test_a_kill_at_any_point_leaves_one_whole_model(tmp_path, monkeypatch, before, after):
    monkeypatch.setattr(os, "fsync", lambda _: None)
    root, others = tmp_path / "root", USERS if before else {}
    root.mkdir()
    write(root / "model", others | (model("old", before) if before else {}))
    write(tmp_path / "expected" / "model", others | model("again", after))
    states = states_in_a_save(root, model("new", after), monkeypatch)
    assert loaded(states[0] / "model") == ({"old"} if before else set())
    assert loaded(root / "model") == {"new"}
    for state in (*states, root):
        assert loaded(state / "model") in ({"old"} if before else set(), {"new"})
        save(state / "model", model("again", after))
        assert loaded(state / "model") == {"again"}
        assert files_in(state) == files_in(tmp_path / "expected")
        assert all((state / "model" / name).read_text() == "mine" for name in others)


def test_an_error_leaves_the_folder_as_it_was(tmp_path):
    write(tmp_path / "model", model("old", 2))
    before = files_in(tmp_path)
    with pytest.raises(TypeError):
        save(tmp_path / "model", model("new", 2) | {"tokenizer.json": None})
    assert files_in(tmp_path) == before
    assert loaded(tmp_path / "model") == {"old"}


def test_a_mount_point_without_hard_links_takes_a_model(tmp_path, monkeypatch):
    def refuse(*_):
        raise OSError(errno.EXDEV, "Invalid cross-device link")

    write(tmp_path / "model", model("old", 2))
    monkeypatch.setattr(Path, "rename", refuse)
    monkeypatch.setattr(os, "link", refuse)
    save(tmp_path / "model", model("new", 2))
    assert loaded(tmp_path / "model") == {"new"}
    assert files_in(tmp_path / "model") == sorted(model("new", 2))


def failing(number):
    def fail(*_):
        raise OSError(number, os.strerror(number))

    return fail


@pytest.mark.parametrize("before", [0, 2])
def test_a_trainers_state_is_only_ever_beside_its_own_weights(tmp_path, monkeypatch, before):
    monkeypatch.setattr(os, "fsync", lambda _: None)
    monkeypatch.setattr(Path, "rename", failing(errno.ENOTSUP))
    root, state = tmp_path / "root", "trainer_state.json"
    root.mkdir()
    write(root / "model", model("old", before) | {state: "old"} if before else {})
    for each in states_in_a_save(root, model("new", 1) | {state: "new"}, monkeypatch):
        if (each / "model" / state).exists():
            assert loaded(each / "model") == {(each / "model" / state).read_text()}
    assert (root / "model" / state).read_text() == "new"


@pytest.mark.parametrize("lacking", ["rename replace", "fsync"])
def test_a_disk_that_cannot_move_files_is_written_in_place(tmp_path, monkeypatch, lacking):
    for name in lacking.split():
        monkeypatch.setattr(os if name == "fsync" else Path, name, failing(errno.EINVAL))
    with pytest.warns(UserWarning, match="cannot rename a file or sync a folder"):
        save(tmp_path / "model", model("new", 2))
    assert (loaded(tmp_path / "model"), os.listdir(tmp_path)) == ({"new"}, ["model"])


def test_a_draft_whose_move_has_failed_outlasts_the_next_save(tmp_path, monkeypatch):
    write(tmp_path / "model", model("old", 1))
    warnings = []
    drafting = checkpoint.drafting(tmp_path / "model", warn=warnings.append)
    write(drafting.__enter__(), model("new", 1))
    with monkeypatch.context() as patch:
        patch.setattr(Path, "replace", failing(errno.EIO))
        with pytest.raises(OSError, match="Input/output"):
            drafting.__exit__(None, None, None)
    save(tmp_path / "model", model("again", 1))
    assert loaded(Path(warnings[0].split()[-1])) == {"new"}


def test_an_adapter_replaces_an_adapter_and_leaves_a_model(tmp_path):
    write(tmp_path, model("old", 1) | {"adapter_model.safetensors": "old", "README.md": "card"})
    with checkpoint.drafting(tmp_path) as draft:
        assert (draft / "README.md").read_text() == "card"
        write(draft, {"adapter_model.bin": "new"})
    assert files_in(tmp_path) == sorted([*model("old", 1), "README.md", "adapter_model.bin"])


def test_a_link_to_another_models_file_is_not_written_through(tmp_path):
    write(tmp_path / "cache", model("old", 1))
    (tmp_path / "model").mkdir()
    (tmp_path / "model" / "model.safetensors").symlink_to(tmp_path / "cache" / "model.safetensors")
    save(tmp_path / "model", model("new", 1))
    assert (loaded(tmp_path / "cache"), loaded(tmp_path / "model")) == ({"old"}, {"new"})


def test_a_file_is_refused(tmp_path):
    write(tmp_path, {"model": "mine"})
    with pytest.raises(checkpoint.CheckpointError, match="is a file"):
        save(tmp_path / "model", model("new", 1))
