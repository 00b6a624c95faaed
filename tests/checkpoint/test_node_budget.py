import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from raykeep.checkpoint.node_budget import rank_budget, share
from raykeep.util import memory

MIB = 1 << 20


@pytest.mark.parametrize(
    ("ranks", "available", "expected"),
    [
        (1, None, (64 * MIB, False)),
        (8, 1000 * MIB, (8 * MIB, False)),
        (8, 64 * MIB, (2 * MIB, False)),
        (8, 16 * MIB, (4 * MIB, True)),
        (128, None, (64 * MIB, True)),
        (1, -5, (MIB, False)),
    ],
)
def test_ranks_divide_the_budget_shrink_it_or_take_turns(ranks, available, expected):
    assert share(64 * MIB, ranks, available) == expected


def test_ranks_that_take_turns_are_never_inside_together(monkeypatch, tmp_path):
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "4")
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    events = []

    def rank(_):
        with rank_budget(2 * MIB) as size:
            events.append(size)
            time.sleep(0.02)
            events.append("out")

    with ThreadPoolExecutor(4) as ranks:
        list(ranks.map(rank, range(4)))
    assert events == [2 * MIB, "out"] * 4


@pytest.mark.parametrize(
    "files",
    [
        {
            "proc/self/cgroup": "0::/job/task",
            "sys/fs/cgroup/job/task/memory.max": "max",
            "sys/fs/cgroup/job/memory.max": "1000",
            "sys/fs/cgroup/job/memory.current": "900",
            "sys/fs/cgroup/job/memory.stat": "anon 800\ninactive_file 23\n",
        },
        {
            "proc/self/cgroup": "5:cpu:/\n4:memory:/outside/the/container",
            "sys/fs/cgroup/memory/memory.limit_in_bytes": "1000",
            "sys/fs/cgroup/memory/memory.usage_in_bytes": "900",
            "sys/fs/cgroup/memory/memory.stat": "inactive_file 1\ntotal_inactive_file 23\n",
        },
    ],
)
def test_the_tightest_cgroup_counts(tmp_path, files):
    for name, text in (
        files | {"proc/meminfo": "MemTotal: 9000 kB\nMemAvailable: 5000 kB"}
    ).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert memory.available(tmp_path) == 123


SHORT_OF_MEMORY = """
import resource, sys, psutil, torch
from raykeep.checkpoint import load, save
torch.set_num_threads(1)
state = {"a": torch.ones(30 << 20)}
limit = psutil.Process().memory_info().vms + (int(sys.argv[2]) << 20)
resource.setrlimit(resource.RLIMIT_AS, (limit, limit))
save(state, sys.argv[1], "1GiB")
state["a"].zero_()
print(load(state, sys.argv[1], "1GiB")["a"].min().item())
"""


@pytest.mark.parametrize("spare_mib", [8, 40])
@pytest.mark.slow
def test_a_process_with_almost_no_memory_left_still_saves_and_loads(tmp_path, spare_mib):
    command = [sys.executable, "-c", SHORT_OF_MEMORY, tmp_path / "c", str(spare_mib)]
    assert subprocess.check_output(command, text=True) == "1.0\n"
