import shutil
import subprocess

import pytest

_TRIAL = "bwrap", "--unshare-all", "--ro-bind", "/", "/", "true"
needs_bwrap = pytest.mark.skipif(
    not shutil.which("bwrap") or subprocess.call(_TRIAL) != 0, reason="needs bubblewrap"
)
