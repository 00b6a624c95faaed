"""Whose checkpoints OpenRLHF may load and replace. These need no OpenRLHF."""

from types import SimpleNamespace as Section

import pytest

from raykeep import RaykeepError
from raykeep.integrations.openrlhf.checkpoints import Checkpoints


def checkpoints(folder, *, run_id="ours", loads=False, save_steps=1):
    ckpt = Section(path=folder, load_enable=loads, save_steps=save_steps)
    others = {"critic": Section(model_name_or_path="model"), "eval": Section(dataset=None)}
    return Checkpoints(Section(ckpt=ckpt, ds=Section(use_universal_ckpt=False), **others), run_id)


def save(folder, step, by=None, roles=("_actor", "_critic")):
    def write(method_name, tag):
        (folder / f"{tag}_hf").mkdir(exist_ok=True)
        for role in roles:
            (folder / role / tag).mkdir(parents=True, exist_ok=True)
            (folder / role / "latest").write_text(tag)

    policy = Section(async_run_method=write)
    if by is not None:
        by.follow(policy)
    policy.async_run_method(method_name="save_checkpoint", tag=f"global_step{step}")


def test_a_run_that_goes_back_sets_its_later_ones_aside(tmp_path):
    for step in (9, 10):
        save(tmp_path, step, checkpoints(tmp_path))
    checkpoints(tmp_path).begin_after(9)
    assert (tmp_path / "_critic/latest").read_text() == "global_step9"
    (aside,) = tmp_path.glob("set-aside-at-step-9-*")
    moved = {str(path.relative_to(aside)) for path in tmp_path.rglob("global_step10*")}
    assert moved == {"_actor/global_step10", "_critic/global_step10", "global_step10_hf"}


def test_someone_elses_later_ones_are_refused_and_left(tmp_path):
    save(tmp_path, 2, checkpoints(tmp_path, run_id="theirs"))
    before = {*tmp_path.rglob("*")}
    for step in (None, 1):
        with pytest.raises(RaykeepError, match="has not written: _actor/global_step2"):
            checkpoints(tmp_path).begin_after(step)
    with pytest.raises(RaykeepError, match="has not written"):
        save(tmp_path, 2, checkpoints(tmp_path))
    checkpoints(tmp_path, save_steps=-1).begin_after(None)
    assert {*tmp_path.rglob("*")} == before


def test_a_run_with_no_finished_step_loads_what_it_first_did(tmp_path):
    save(tmp_path, 4)
    (first := checkpoints(tmp_path, loads=True)).begin_after(None)
    save(tmp_path, 5, first, roles=["_actor"])
    (again := checkpoints(tmp_path, loads=True)).begin_after(None)
    assert (first.first, again.first) == (4, 4)
    assert (tmp_path / "_actor/latest").read_text() == "global_step4"


def test_it_is_refused_if_the_rotation_has_removed_that_one(tmp_path):
    save(tmp_path, 4)
    (first := checkpoints(tmp_path, loads=True)).begin_after(None)
    save(tmp_path, 5, first)
    for path in tmp_path.glob("_*/global_step4"):
        path.rmdir()
    with pytest.raises(RaykeepError, match="began from the checkpoint of step 4"):
        checkpoints(tmp_path, loads=True).begin_after(None)


def test_a_policy_and_a_critic_of_different_steps_are_refused(tmp_path):
    save(tmp_path, 1)
    save(tmp_path, 2, roles=["_actor"])
    with pytest.raises(RaykeepError, match="of different steps"):
        checkpoints(tmp_path, loads=True).begin_after(None)
