"""A real cgroup limit, a real OOM killer and a real Linux 6.1, in an emulated guest."""

import json
import re
import shlex
import sys
from pathlib import Path

import pytest

from raykeep.rules.creep import MIB, Action, Growth, action_for
from tests.support.runs import ROOT, run_python

pytestmark = [pytest.mark.guest, pytest.mark.timeout(1200)]

PRELUDE = f"""
set -u
export PYTHONPATH={shlex.quote(str(ROOT))} OMP_NUM_THREADS=1
python={shlex.quote(sys.executable)}
raykeep() {{ "$python" -m raykeep "$@"; }}
container() {{ mkdir /sys/fs/cgroup/$1 && echo $2 >/sys/fs/cgroup/$1/memory.max; }}
inside() {{ (echo 0 >/sys/fs/cgroup/$1/cgroup.procs && shift && "$@"); }}
report() {{ echo "REPORT $1 $(tr -d '\\n')"; }}
cd /d
"""


def in_the_guest(tmp_path, script, **programs):
    """Returns the JSON documents that the script has piped to `report NAME`, and all its output."""
    for name, text in programs.items():
        (tmp_path / f"{name}.py").write_text(text)
    (tmp_path / "job").write_text(f"{PRELUDE}here={tmp_path}\n{script}")
    folders = {ROOT, Path(sys.prefix), Path(sys.base_prefix), tmp_path, Path("/usr")}
    folders.add(Path(pytest.__file__).parents[1])  # which another environment may lend
    outermost = [f for f in folders if not folders & set(f.parents) and f != Path("/usr")]
    output = run_python(
        tmp_path, tmp_path / "job", *outermost, python=ROOT / "scripts/guest"
    ).stdout
    assert "exit status 0" in output, output
    return {m[1]: json.loads(m[2]) for m in re.finditer(r"REPORT (\w+) (.*)", output)}, output


SAVE = """
import json, sys, torch
from raykeep import checkpoint

state = {f"layer{n}.weight": torch.full((8 << 20,), float(n)) for n in range(20)}  # 640 MiB
print("step 1", file=sys.stderr)
if sys.argv[1] == "copying":
    print("saving", file=sys.stderr)
    torch.save({name: tensor.clone() for name, tensor in state.items()}, "copy.pt")
checkpoint.save({"model": state}, "staged")
for tensor in state.values():
    tensor.zero_()
checkpoint.load({"model": state}, "staged")
print(json.dumps([[tensor.min().item(), tensor.max().item()] for tensor in state.values()]))
"""


def test_a_copying_save_is_killed_and_named_where_the_staged_save_and_the_export_survive(tmp_path):
    script = """
container job 1100M
inside job raykeep guard --dir copying -- "$python" $here/save.py copying
raykeep explain --json copying | report copying
grep oom_kill\\  /sys/fs/cgroup/job/memory.events | cut -d' ' -f2 | report kills
inside job "$python" $here/save.py staged | report loaded
mkdir base && echo '{"model_type": "test"}' >base/config.json
container export 550M
inside export raykeep export staged exported --base base >&2
raykeep verify --json exported | report exported
stat -c %s exported/model.safetensors | report size
cat /sys/fs/cgroup/*/memory.events | awk '/^oom_kill / {n += $2} END {print n}' | report all_kills
"""
    found, output = in_the_guest(tmp_path, script, save=SAVE)
    assert [found["copying"][key] for key in ("cause", "step", "doing")] == [
        "host_oom",
        1,
        "while saving",
    ]
    assert "Memory cgroup out of memory: Killed process" in found["copying"]["evidence"][0]
    assert found["loaded"] == [[n, n] for n in range(20)]
    assert found["exported"]["ok"], output
    assert 640 * MIB < found["size"] < 641 * MIB  # which is more than its limit
    assert found["kills"] == found["all_kills"] == 1


CACHE = """
import json, pathlib, time
from raykeep.util import memory

with open("data", "wb") as file:
    for _ in range(1500):
        file.write(b"x" * (1 << 20))
for _ in range(3):  # which makes its pages active
    with open("data", "rb", buffering=0) as file:
        while file.read(1 << 20):
            pass
folder = pathlib.Path("/sys/fs/cgroup/job")
files = {name: (folder / f"memory.{name}").read_text() for name in ("stat", "current")}
pathlib.Path("seen.json").write_text(json.dumps(files | memory.of_node(None)._asdict()))
"""


def test_a_full_page_cache_raises_no_alarm(tmp_path):
    from ray._private.utils import get_cgroup_used_memory

    script = """
container job 1600M
inside job raykeep guard --dir guard -- "$python" $here/cache.py
report seen <seen.json
raykeep status --json guard | report status
inside job raykeep doctor --json | report doctor
"""
    found, _ = in_the_guest(tmp_path, script, cache=CACHE)
    seen = found["seen"]
    assert int(seen["current"]) > 0.93 * seen["limit"] == 0.93 * 1600 * MIB
    assert int(re.search(r"\nactive_file (\d+)", seen["stat"])[1]) > 1200 * MIB
    for name in ("stat", "current"):
        (tmp_path / name).write_text(seen[name])
    rays = get_cgroup_used_memory(
        tmp_path / "stat", tmp_path / "current", "inactive_file", "active_file"
    )
    assert seen["used"] == pytest.approx(rays, abs=4 * MIB)
    assert seen["room"] > 1400 * MIB
    assert action_for(Growth(10 * MIB, 100 * MIB, 10), seen["room"], 10 * MIB, 50) is Action.WATCH
    assert (found["status"]["state"], found["status"]["warnings"]) == ("finished", [])
    assert [c["level"] for c in found["doctor"]["checks"] if c["name"] == "memory"] == ["ok"]


HOG = """
import time
kept = []
while True:
    kept.append(b"x" * (8 << 20))
    time.sleep(0.2)
"""
WORKERS = """
import json, os, select, signal, time
from raykeep._ray import parent
from raykeep.probe.wait_status import ExitWatch

def status_of(end):
    # A worker starts as under the raylet, which has the kernel reap its children.
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    (ours, theirs), (gate, opener) = os.pipe(), os.pipe()
    if not os.fork():
        parent.fork_the_worker()
        os.write(theirs, str(os.getpid()).encode())
        os.read(gate, 1)
        end()
    watch = ExitWatch(int(os.read(ours, 20)))
    os.write(opener, b"!")
    select.select([watch.fd], [], [])
    time.sleep(0.3)
    return watch.status()

ends = lambda: os.kill(os.getpid(), 9), lambda: os._exit(3), lambda: os._exit(0)
print(json.dumps([parent.is_needed(), *map(status_of, ends)]))
"""


def test_a_container_that_is_killed_whole_is_named_by_the_next_and_so_is_a_workers_end(tmp_path):
    script = """
container pod 500M && echo 1 >/sys/fs/cgroup/pod/memory.oom.group
inside pod raykeep guard --dir guard --restarts 3 -- "$python" $here/hog.py
until rmdir /sys/fs/cgroup/pod; do sleep 1; done
container pod 500M && echo 1 >/sys/fs/cgroup/pod/memory.oom.group
inside pod raykeep explain --json guard | report next
"$python" $here/workers.py | report statuses
"""
    found, _ = in_the_guest(tmp_path, script, hog=HOG, workers=WORKERS)
    assert (found["next"]["state"], found["next"]["cause"]) == ("dead", "host_oom")
    assert "killed whole" in found["next"]["evidence"][1]
    assert found["statuses"] == [True, 9, 3 << 8, 0]


TIER = """
import json, os, pathlib, sys, time
from unittest.mock import patch
from raykeep.actor.saving import copier
from raykeep.fast_tier.client import TierSettings
from tests.support.growing import Growing, tier_of
from tests.support.local_job import LocalJob

def main(name):  # as the actor shares this process, and would keep its globals
    seen = {}
    tier = None if name == "without" else TierSettings(pathlib.Path("/d"))
    with (
        patch.object(copier, "_TIMES_A_COPY", 0),  # as an emulated copy takes seconds
        LocalJob(pathlib.Path("/d", name), Growing, 128, tier=tier) as job,
    ):
        job.begin()
        for step in range(4):
            if step == (0 if name == "full" else 2):
                seen["before"], seen["left"] = tier_of(job.folder), job.call("grow", 64)
            seen["last"] = job.call("train", 0.3)
            job.commit(step)
        seen["after"] = tier_of(job.folder)
        if name == "full":  # and now its disk fills, too
            free = os.statvfs("/d")
            with open("filler", "wb") as file:
                os.posix_fallocate(file.fileno(), 0, free.f_bavail * free.f_frsize - (300 << 20))
            while tier_of(job.folder)[1]:
                time.sleep(0.1)
            seen["then"] = job.call("train", 0.3), tier_of(job.folder)
            job.commit(4)
    print(json.dumps(seen))

main(sys.argv[1])
"""


def test_a_job_that_nearly_fills_its_container_survives_with_the_fast_tier(tmp_path):
    """Its actor runs in the driver's process, beside a real holder."""
    script = """
for name in without grows full; do
    container $name 1400M && echo 1 >/sys/fs/cgroup/$name/memory.oom.group
    inside $name "$python" $here/tier.py $name | report $name
    until ! grep -q . /sys/fs/cgroup/$name/cgroup.procs; do sleep 0.2; done
    rm -rf /d/$name /d/filler
done
cat /sys/fs/cgroup/*/memory.events | awk '/^oom_kill / {n += $2} END {print n}' | report kills
cat /sys/fs/cgroup/*/memory.stat | awk '/^shmem / {n += $2} END {print n}' | report memory_left
df -m /d | awk '/vda/ {print $3}' | report disk_left
"""
    found, output = in_the_guest(tmp_path, script, tier=TIER)
    assert (found["kills"], found["memory_left"]) == (0, 0), output
    assert found["disk_left"] < 16  # MiB
    for name in ("without", "grows", "full"):
        assert (found[name]["last"], found[name]["left"] < 128) == (5, True)
    assert (found["without"]["after"], found["grows"]["before"][0] >= 256) == (None, True)
    for name, words in {"grows": "gave memory up", "full": "too little"}.items():
        in_memory, on_disk, reason = found[name]["after"]
        assert (in_memory, on_disk >= 128, words in reason) == (0, True, True)
    last, (in_memory, on_disk, reason) = found["full"]["then"]
    assert (last, in_memory, on_disk, "/d had" in reason) == (6, 0, 0, True)
