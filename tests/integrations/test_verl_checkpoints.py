"""verl's own checkpoints that are newer than a run's state are never written over."""

import pytest

from raykeep import RaykeepError
from raykeep.integrations.verl.checkpoints import Checkpoints

LATEST = "latest_checkpointed_iteration.txt"


def save(folder, steps, run=None, whole=True):
    """As verl does, by itself or under a run."""
    for step in steps:
        if run:
            Checkpoints(folder, run).before_saving(step)
        (path := folder / f"global_step_{step}").mkdir(exist_ok=True)
        (path / "actor").write_text(f"{run} {step}")
        if whole:
            (path / "data.pt").touch()
            (folder / LATEST).write_text(str(step))


def stored(folder, pattern="global_step_*"):
    return sorted(path.read_text() for path in folder.glob(f"{pattern}/actor"))


@pytest.mark.parametrize("other", [None, "origin"])
def test_those_of_plain_verl_or_another_run_are_refused_by_name(tmp_path, other):
    save(tmp_path, [1], "ours")
    save(tmp_path, [2, 10], other)
    before = stored(tmp_path)
    with pytest.raises(RaykeepError, match=r"global_step_2, global_step_10\. To go on"):
        Checkpoints(tmp_path, "ours").make_way_after(1)
    with pytest.raises(RaykeepError, match="global_step_10"):
        save(tmp_path, [10], "ours")
    assert (stored(tmp_path), (tmp_path / LATEST).read_text()) == (before, "10")


def test_its_own_are_set_aside_when_it_goes_back(tmp_path):
    save(tmp_path, [1, 2, 3], "ours")
    Checkpoints(tmp_path, "ours").make_way_after(1)
    assert (stored(tmp_path), (tmp_path / LATEST).read_text()) == (["ours 1"], "1")
    assert stored(tmp_path, "set-aside-at-step-1-*/*") == ["ours 2", "ours 3"]


def test_a_save_that_a_death_cut_short_is_made_again(tmp_path):
    save(tmp_path, [1], "ours")
    save(tmp_path, [2], "ours", whole=False)
    save(tmp_path, [2], "ours")
    assert sorted(path.name for path in tmp_path.iterdir())[1:] == ["global_step_2", LATEST]


def test_a_run_at_step_0_begins_where_it_first_did(tmp_path):
    save(tmp_path, [4])
    save(tmp_path, [5, 6], "ours")
    ours = Checkpoints(tmp_path, "ours")
    assert Checkpoints(tmp_path, "new").step_to_begin_after("auto", None) == 6
    assert ours.step_to_begin_after("disable", None) == 0
    assert ours.step_to_begin_after("resume_path", "elsewhere/global_step_2/") == 2
    ours.make_way_after(ours.step_to_begin_after("auto", None))
    assert (stored(tmp_path), (tmp_path / LATEST).read_text()) == (["None 4"], "4")
