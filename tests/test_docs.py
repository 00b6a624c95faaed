import re

import pytest

import raykeep
from raykeep import recipes
from tests.support.runs import ROOT, run_python


@pytest.mark.parametrize(
    "page",
    [
        "actors.md",
        "state.md",
        "checkpoints.md",
        "driver.md",
        "groups.md",
        "replay.md",
        "servers.md",
        "weights.md",
    ],
)
def test_the_examples_in_a_page_run(cluster, tmp_path, page):
    blocks = re.findall(r"```python\n(.*?)```", (ROOT / "docs" / page).read_text(), re.S)
    script = "\n".join(["import raykeep", *blocks, "print('reached the end')"])
    job = run_python(tmp_path, "-c", script, cwd=tmp_path, env={"RAY_ADDRESS": cluster})
    assert len(blocks) >= 2
    assert "reached the end" in job.stdout


PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def anchors_in(page):
    headings = re.findall(r"(?m)^#+ (.*)", page.read_text())
    return {re.sub(r"[^\w\- ]", "", each.lower()).replace(" ", "-") for each in headings}


def test_every_link_leads_somewhere_and_the_readme_links_every_page():
    reached = set()
    for page in PAGES:
        for target, anchor in re.findall(r"\]\((?!http)([^#)]*)#?([^)]*)\)", page.read_text()):
            path = (page.parent / target).resolve() if target else page
            assert path.exists(), f"{page.name}: {target}"
            assert not anchor or anchor in anchors_in(path), f"{page.name}: {target}#{anchor}"
            reached |= {path} if page == PAGES[0] else set()
    assert set(PAGES[1:]) <= reached


@pytest.mark.parametrize("page", ["architecture.md", "internals.md", "contributing.md"])
def test_the_source_files_that_a_page_names_exist(page):
    paths = re.findall(r"`(\w[\w/]*(?:\.py|/))`", (ROOT / "docs" / page).read_text())
    roots = ROOT, ROOT / "raykeep", ROOT / "raykeep/panel"
    assert len(paths) > 5
    assert [path for path in paths if not any((root / path).exists() for root in roots)] == []


def test_the_reference_has_every_public_name():
    text = "".join((ROOT / "docs" / page).read_text() for page in ("reference.md", "recipes.md"))
    names = [f"raykeep.{name}" for name in raykeep.__all__]
    names += [f"checkpoint.{name}" for name in raykeep.checkpoint.__all__]
    names += [f"rewards.{name}" for name in raykeep.rewards.__all__]
    names += [f"recipes.{name}" for name in recipes.__all__]
    assert [name for name in names if f"`{name}" not in text] == []
