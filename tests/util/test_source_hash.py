"""A resume is refused after an edit of the reward's code, and only then."""

import pytest

from raykeep import RaykeepError
from raykeep.driver.launch.claim import claimed
from raykeep.history.settings import Settings
from raykeep.util import code_hash
from raykeep.util.source_hash import source_hash
from tests.support.made_run import MadeRun

TEXT = "import json\nfrom judges import exact\ndef f(x):\n    return x\n"
AS_0282E6C_STORED = "reward.py 26d3eeeaf902"


@pytest.fixture
def reward(tmp_path):
    (tmp_path / "judges").mkdir()
    (tmp_path / "judges/exact.py").write_text("LIMIT = 0\n")
    (tmp_path / "reward.py").write_text(TEXT)
    return tmp_path / "reward.py"


def settings_for(where):
    hashes = {"reward_code": source_hash([str(where)])}
    return Settings.of(hashes, hashes, False)


def resume(where, stored):
    settings_for(where).require_allowed("the folder", stored)


def test_its_layout_and_its_docstrings_do_not_count(reward, monkeypatch):
    stored = settings_for(reward).config
    assert stored["reward_code"].split()[0] == "reward.py"
    text = "# é\r\nimport json\r\nfrom judges import exact\r\n\r\ndef f( x ):\r\n"
    text += "\t'A docstring.'\r\n\treturn x"
    reward.write_bytes(text.encode("utf-8-sig"))
    monkeypatch.chdir(reward.parent)
    assert source_hash([str(reward)]) == source_hash(["reward"])
    resume(reward, stored)


@pytest.mark.parametrize("is_older", [False, True])
def test_an_edit_of_what_it_imports_counts(reward, is_older):
    stored = {"reward_code": AS_0282E6C_STORED} if is_older else settings_for(reward).config
    resume(reward, stored)
    (reward.parent / "judges/exact.py").write_text("LIMIT = 0.0\n")
    with pytest.raises(RaykeepError, match=r"reward_code was 'reward\.py"):
        resume(reward, stored)


def test_the_same_text_resumes_under_a_python_with_other_bytecode(reward, monkeypatch):
    stored = settings_for(reward).config
    monkeypatch.setattr(code_hash, "hash_of", lambda codes: "0" * 16)
    resume(reward, stored)
    reward.write_text(TEXT.replace("return x", "return -x"))
    with pytest.raises(RaykeepError, match="reward_code was"):
        resume(reward, stored)


def test_odd_files_have_hashes_of_their_own(reward):
    seen = set()
    for text in ("def f(:", "if a:\n b\n c", "if a:\n b\nc", "x = " + "a + " * 1200 + "1"):
        reward.write_text(text)
        seen.add(source_hash([str(reward)]).partition("-")[0])
    assert len(seen) == 4


def test_a_launch_takes_the_runs_own_value_for_the_same_code(reward, run_dir):
    (run := MadeRun(run_dir)).add_steps(1)
    with claimed(run.folder, None) as claim:
        claim.update(config={"reward_code": AS_0282E6C_STORED})
    with claimed(run.folder, settings_for(reward)) as claim:
        assert (claim.settings, claim.all_changes()) == ({"reward_code": AS_0282E6C_STORED}, [])


def test_a_launch_stores_it_as_plain_text(reward):
    settings = settings_for(reward)
    sides = settings.config, settings.defaults, settings.given
    assert {type(each["reward_code"]) for each in sides} == {str}
