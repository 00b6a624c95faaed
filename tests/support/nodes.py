"""A cluster of several raylets on loopback, each started with `ray start`."""

import contextlib
import json
import secrets
import socket
import sys
import tempfile
from pathlib import Path

import psutil
import pytest

from tests.support.runs import BARE_RAY, Job

# So that Ray declares a silent node dead in about 6 s and not in a minute.
HEALTH = {
    "health_check_initial_delay_ms": 0,
    "health_check_period_ms": 200,
    "health_check_timeout_ms": 2000,
    "health_check_failure_threshold": 3,
}
# Ray's own command. On Python 3.10, Ray 2.43 cannot copy the options of click 8.3 without help.
RAY = """
import enum
enum.Enum.__deepcopy__ = lambda member, _: member
from ray.scripts.scripts import main
main()
"""


class Nodes(contextlib.ExitStack):
    def __init__(self, *, dashboard=False):
        super().__init__()
        self._has_dashboard = dashboard

    def __enter__(self):
        if psutil.net_if_addrs().keys() != {"lo"}:  # a node looks outward for its address
            pytest.skip("needs the network namespace that scripts/test makes")
        self._hosts = (f"127.0.0.{n}" for n in range(2, 255))
        # Short, since Ray puts sockets in it.
        self._folder = Path(self.enter_context(tempfile.TemporaryDirectory(prefix="rk")))
        with socket.create_server(("127.0.0.1", 0)) as unused:
            port = unused.getsockname()[1]
        self.env = {
            **({} if self._has_dashboard else BARE_RAY),
            "RAY_ADDRESS": f"127.0.0.2:{port}",
            "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "1",
            "RAY_AUTH_MODE": "token",
            "RAY_AUTH_TOKEN": secrets.token_hex(),
            "RAY_USAGE_STATS_ENABLED": "0",
            "RAY_TMPDIR": str(self._folder),
            "PYTHONUNBUFFERED": "1",
        }
        head = "--head", f"--port={port}", f"--include-dashboard={self._has_dashboard}"
        self._start([*head, f"--system-config={json.dumps(HEALTH)}"])
        return self

    def add(self, prefix=(), gpus=0, **resources):
        """Ray hands out the ids of `gpus` without looking for a device."""
        options = f"--address={self.env['RAY_ADDRESS']}", f"--num-gpus={gpus}"
        return self._start([*options, f"--resources={json.dumps(resources)}"], prefix)

    def _start(self, options, prefix=()):
        command = [*prefix, sys.executable, "-c", RAY, "start", "--block"]
        small = "--num-cpus=1", "--object-store-memory=100000000", "--dashboard-agent-listen-port=0"
        options = [*options, f"--node-ip-address={next(self._hosts)}"]
        logs = tempfile.mkdtemp(dir=self._folder)
        node = Job(logs, *command[1:], *options, *small, python=command[0], env=self.env)
        self.enter_context(node)
        node.until(lambda: "Ray runtime started" in node.stdout, "the node's start")
        # Each node of an older Ray writes its address here, and a driver then joins that node.
        for path in self._folder.glob("ray/session_latest/node_ip_address.json"):
            path.write_text(json.dumps({"node_ip_address": "127.0.0.2"}))
        return node

    def wake(self, processes):
        """A woken raylet exits, and leaves orphans that its node's `Job` no longer finds."""
        for process in processes:
            self.callback(_quietly, process.kill)
            _quietly(process.resume)


def _quietly(action):
    with contextlib.suppress(psutil.NoSuchProcess):
        action()
