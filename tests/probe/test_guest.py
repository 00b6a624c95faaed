"""A real cgroup limit, a real OOM killer and a real Linux 6.1, in an emulated guest."""

import json
import re
import shlex
import sys
from pathlib import Path

import pytest

from raykeep.watchdog.creep import MIB, Action, Growth, action_for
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
from raykeep import memory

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
