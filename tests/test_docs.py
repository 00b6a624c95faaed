import re

import pytest

from tests.support.runs import ROOT, run_python


@pytest.mark.parametrize("page", ["actors.md", "checkpoints.md", "groups.md"])
def test_the_examples_in_a_page_run(cluster, tmp_path, page):
    blocks = re.findall(r"```python\n(.*?)```", (ROOT / "docs" / page).read_text(), re.S)
    script = "\n".join([*blocks, "print('reached the end')"])
    job = run_python(tmp_path, "-c", script, cwd=tmp_path, env={"RAY_ADDRESS": cluster})
    assert len(blocks) >= 2
    assert "reached the end" in job.stdout
