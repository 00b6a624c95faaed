"""Debian's Slurm on loopback: a controller and two nodes, with no cgroup plug-in and no munge."""

import contextlib
import getpass
import os
import shutil
import socket
import subprocess
import tempfile
from pathlib import Path

import psutil
import pytest

from tests.support.faults import wait_for
from tests.support.runs import Job, survivors

CONFIG = """
ClusterName=test
SlurmctldHost={host}(127.0.0.1)
SlurmUser={user}
SlurmdUser={user}
AuthType=auth/none
CredType=cred/none
AuthInfo=cred_expire=10
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
MailProg=/bin/true
SelectType=select/cons_tres
GresTypes=gpu
SlurmdParameters=config_overrides
SchedulerParameters=sched_interval=2,bf_interval=2
KillWait=10
StateSaveLocation={folder}/state
SlurmdSpoolDir={folder}/spool-%n
SlurmctldPidFile={folder}/controller.pid
SlurmdPidFile={folder}/%n.pid
NodeName=DEFAULT CPUs=64 RealMemory=8000 Gres=gpu:8
NodeName=n1 NodeHostname={host} NodeAddr=127.0.0.2 Port=17001
NodeName=n2 NodeHostname={host} NodeAddr=127.0.0.3 Port=17002
PartitionName=all Nodes=n1,n2 Default=YES State=UP
"""
SECOND_ADDRESS = "127.0.0.254/8", "dev", "lo"
PATH = f"{os.environ['PATH']}:/usr/sbin"


class Slurm(contextlib.ExitStack):
    def __enter__(self):
        if not shutil.which("slurmctld", path=PATH):
            pytest.skip("needs slurmctld, slurmd and slurm-client")
        if psutil.net_if_addrs().keys() != {"lo"}:  # it takes anyone's word for who they are
            pytest.skip("needs the network namespace that scripts/test makes")
        folder = self.folder = Path(self.enter_context(tempfile.TemporaryDirectory(prefix="rk")))
        host, user = socket.gethostname().partition(".")[0], getpass.getuser()
        (folder / "slurm.conf").write_text(CONFIG.format(host=host, user=user, folder=folder))
        for number in range(8):  # Slurm counts a GPU's device file, and never opens it
            os.symlink("/dev/null", folder / f"gpu{number}")
        (folder / "gres.conf").write_text(f"Name=gpu File={folder}/gpu[0-7]\n")
        self.env = {"SLURM_CONF": str(folder / "slurm.conf"), "PATH": PATH}
        # Slurm resolves no IPv4 address at all while 127.0.0.1 is the only one.
        if refusal := self.run("ip", "address", "add", *SECOND_ADDRESS):
            self.close()
            pytest.skip(f"needs to add an address to its loopback: {refusal}")
        self.callback(self.run, "ip", "address", "delete", *SECOND_ADDRESS)
        self._daemon("controller", "slurmctld", "-D", "-i")
        for node in ("n1", "n2"):
            self._daemon(node, "slurmd", "-D", "-N", node)
        self.callback(self._end_the_jobs)
        wait_for(lambda: self.run("sinfo", "-ho", "%t %D") == "idle 2", "Slurm's nodes", 60)
        return self

    def _daemon(self, name, program, *options):
        (logs := self.folder / name).mkdir()
        self.enter_context(
            Job(logs, *options, python=shutil.which(program, path=PATH), env=self.env)
        )

    def run(self, *command, env=None, **options):
        environment = os.environ | self.env | (env or {})
        words = [*map(str, command)]
        done = subprocess.run(words, env=environment, capture_output=True, text=True, **options)
        return (done.stdout or done.stderr).strip()

    def processes_of_jobs(self):
        """Those that have this cluster's config in their environment, and belong to a job."""
        found = []
        for process in psutil.process_iter():
            with contextlib.suppress(psutil.Error):
                variables = process.environ()
                if variables.get("SLURM_CONF") == self.env["SLURM_CONF"]:
                    found += [process] * ("SLURM_JOB_ID" in variables)
        return survivors(found)

    def _end_the_jobs(self):
        self.run("scancel", "--user", getpass.getuser())
        wait_for(lambda: not self.run("squeue", "-h"), "the jobs' end", 60)
        for process in self.processes_of_jobs():
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()
