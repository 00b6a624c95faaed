import ipaddress
import json
import re
import shutil
import socket
import subprocess
import sys

import pytest
import ray

from raykeep._ray import private
from tests.support.runs import ROOT, Job

pytestmark = pytest.mark.slow

EMBEDDED = """
import json, os, sys, time
import psutil, ray, raykeep

class Home(raykeep.KeptActor):
    def home(self):
        return os.environ["HOME"]

with raykeep.start(sys.argv[1]):
    home = ray.get(Home.remote().home.remote())
    # By the time that a group is up, so are the dashboard's modules, which start late.
    ray.get(Home.options(name="ranks").group(2).home.remote())
    time.sleep(1)
    everyone = [psutil.Process(), *psutil.Process().children(recursive=True)]
    listening = [c.laddr.ip for c in psutil.net_connections() if c.status == "LISTEN"]
left = [p.name() for p in psutil.wait_procs(everyone[1:], timeout=20)[1]]
print(json.dumps({"home": home, "listening": listening, "left": left}))
"""

# A private network that looks connected: an address and a default route, on a link to nowhere.
LOOKS_CONNECTED = """
ip link set lo up
ip link add out0 type veth peer name out1
ip address add 192.0.2.2/24 dev out0
ip link set out0 up && ip link set out1 up
ip route add default via 192.0.2.1
exec "$@"
"""
UNSHARE = ["unshare", "--map-root-user", "--net", "sh", "-ec", LOOKS_CONNECTED, "sh"]


def is_loopback(text):
    address = ipaddress.ip_address(text)
    return (getattr(address, "ipv4_mapped", None) or address).is_loopback


def without_searches_for_a_port(trace):
    """That Ray binds any address to see whether a port is free, and never listens there."""
    wildcard = r'^(\d+) +bind\((\d+), .*"0\.0\.0\.0".*'
    for found in re.finditer(wildcard, trace, re.MULTILINE):
        then = re.search(rf"^{found[1]} +(\w+)\({found[2]},", trace[found.end() :], re.MULTILINE)
        assert not then or then[1] != "listen"
    return re.sub(wildcard, "", trace, flags=re.MULTILINE)


def test_the_embedded_cluster_keeps_to_loopback_and_leaves_no_process(tmp_path):
    if not all(map(shutil.which, ["strace", "ip"])) or subprocess.call([*UNSHARE, "true"]):
        pytest.skip("needs strace, ip and a network namespace")
    (home := tmp_path / "home").mkdir()
    calls = "trace=connect,bind,listen,sendto,sendmsg,sendmmsg"
    strace = ["strace", "-f", "--seccomp-bpf", "-qq", "-e", calls, "-o", tmp_path / "trace"]
    command = [*UNSHARE, *strace, sys.executable, "-c", EMBEDDED, tmp_path / "run"]
    # None of the settings that would do raykeep's work for it.
    bare = ["-u", "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER", "-u", "RAY_USAGE_STATS_ENABLED"]
    with Job(tmp_path, *bare, *command, python="env", env={"HOME": str(home)}) as job:
        report = json.loads(job.finish().stdout)

    tab = (
        "with a raykeep tab"
        if private.DASHBOARD_HOOK.find()
        else "so its dashboard has no raykeep tab"
    )
    assert (tab in job.stderr, "raykeep panel: http://127.0.0.1:" in job.stderr) == (True, True)

    trace = (tmp_path / "trace").read_text()
    if ray.__version__.startswith("2.43."):
        trace = without_searches_for_a_port(trace)
    addresses = set(re.findall(r'(?:inet_addr\(|inet_pton\(AF_INET6, )"([^"]+)"', trace))
    assert "127.0.0.1" in addresses
    assert [address for address in addresses if not is_loopback(address)] == []
    assert report["listening"]
    assert all(map(is_loopback, report["listening"]))
    assert (report["home"], report["left"]) == (str(home), [])
    assert not (home / "ray_bootstrap_config.yaml").exists()


def test_a_cluster_that_is_not_there_is_named_at_once(tmp_path):
    script = "import raykeep, sys; raykeep.start(sys.argv[1]).__enter__()"
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{unused.getsockname()[1]}"
        with Job(tmp_path, "-c", script, tmp_path / "run", env={"RAY_ADDRESS": address}) as job:
            assert f"cannot join Ray at RAY_ADDRESS={address}" in job.finish(1).stderr


def test_the_example_survives_its_own_kill(cluster, tmp_path):
    script = ROOT / "examples/line_fit.py"
    with Job(tmp_path, script, tmp_path / "run", env={"RAY_ADDRESS": cluster}) as job:
        slope, intercept = map(float, re.findall(r"\d\.\d+", job.finish().stdout))
    assert (slope, intercept) == pytest.approx((3, 2), abs=0.01)
    assert "learner died at step 100" in job.stderr


MANY_TASKS = """
import sys, time, ray, raykeep
from raykeep._ray import gcs

@ray.remote(num_cpus=0)
class Plain:
    def call(self): ...
    def last(self): ...

def stored():
    events = gcs.accessor().get_task_events()
    return events if any(b"Plain.last" in each for each in events) else None

with raykeep.start(sys.argv[1]):
    actor = Plain.remote()
    ray.get([actor.call.remote() for _ in range(11_000)] + [actor.last.remote()])
    while not (events := stored()):
        time.sleep(0.5)
    print(len(events))
"""


@pytest.mark.drills
def test_the_embedded_cluster_forgets_old_tasks(tmp_path):
    with Job(tmp_path, "-c", MANY_TASKS, tmp_path / "run") as job:
        job.finish()
    assert job.stdout.split()[-1] == "10000"
