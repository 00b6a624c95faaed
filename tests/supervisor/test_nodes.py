"""A job that is launched once on each of two nodes, which are two processes on this host."""

import json
import socket
import sys
from contextlib import ExitStack

import pytest

from raykeep.rules.placement import place_of
from raykeep.store.rounds import Place
from tests.support.runs import Job, cli, incidents, status

# `events/NODE-STEP` holds code that the node runs once, at the start of that step.
TRAINER = """
import os, sys, time
from pathlib import Path

node, out = int(os.environ["RANK"]), Path(sys.argv[1])
first, weight = map(int, Path(sys.argv[3]).read_text().split()) if sys.argv[2:] else (0, 1)
{setup}
out.mkdir(exist_ok=True)
for step in range(first + 1, 8):
    if (event := Path("events", f"{{node}}-{{step}}")).exists():
        code = event.read_text()
        event.unlink()
        exec(code)
    weight = summed(weight * (step + node)) % 1000003
    if step % 2 == 0:
        (out / f"saved-{{step}}").write_text(f"{{step}} {{weight:07}}")
    print("step", step)
print("weight", weight, "from", first)
"""
GLOO = """
import torch, torch.distributed as dist
dist.init_process_group("gloo")
def summed(value):
    dist.all_reduce(total := torch.tensor(value))
    return int(total)
"""
UNLINKED = "summed = int"
KILL, HANG = "os.kill(os.getpid(), 9)", "print('waiting'); time.sleep(600)"


def undisturbed():
    weight = 1
    for step in range(1, 8):
        weight = weight * (2 * step + 1) % 1000003
    return weight


class TwoNodes(ExitStack):
    def __init__(self, folder):
        super().__init__()
        self.folder = folder
        (folder / "events").mkdir()
        for name, setup in (("gloo", GLOO), ("unlinked", UNLINKED)):
            (folder / f"{name}.py").write_text(TRAINER.format(setup=setup))
        with socket.create_server(("127.0.0.1", 0)) as unused:
            self.port = unused.getsockname()[1]

    def plan(self, node, step, code):
        (self.folder / "events" / f"{node}-{step}").write_text(code)

    def launch(self, node, *command, run="run", flags=(), **env):
        (logs := self.folder / f"logs-{node}").mkdir(exist_ok=True)
        flags = f"--checkpoints={command[-1]}/saved-*", "--resume-with=--resume", *flags
        words = "-m", "raykeep", "launch", "--dir", run, *flags, "--", *command
        return self.enter_context(Job(logs, *words, cwd=self.folder, env=env))

    def unlinked(self, node, **options):
        """Its ranks have no link, so only the supervisors can tell one of the other's end."""
        command = sys.executable, "unlinked.py", f"out-{node}"
        return self.launch(node, *command, WORLD_SIZE="2", RANK=str(node), **options)

    def torchrun(self, node, *more, **options):
        static = f"--node-rank={node}", "--master-addr=127.0.0.1", f"--master-port={self.port}"
        launcher = sys.executable, "-m", "torch.distributed.run", "--nnodes=2", *(more or static)
        return self.launch(node, *launcher, "gloo.py", f"out-{node}", **options)


@pytest.fixture
def nodes(tmp_path):
    with TwoNodes(tmp_path) as nodes:
        yield nodes


def launchers(run_dir):
    return [
        (each["node"], each["state"], each["restarts"]) for each in status(run_dir)["launchers"]
    ]


def shown(folder):
    return json.loads(cli("status", "--json", folder).stdout)


def until_waiting(*jobs):
    for job in jobs:
        job.until(lambda job=job: "waiting" in job.stdout, "its step")


@pytest.mark.parametrize(
    ("command", "variables", "place"),
    [
        ("torchrun --nnodes 2 --node-rank 1 t.py", {}, Place(2, 2, 1)),
        ("python -m torch.distributed.run --nnodes=2:4 --rdzv-backend c10d t.py", {}, Place(2, 4)),
        ("accelerate launch --num_machines 3 --machine_rank 2 t.py", {}, Place(3, 3, 2)),
        ("swift rlhf", {"NNODES": "2", "NODE_RANK": "1"}, Place(2, 2, 1)),
        ("env NNODES=2 NODE_RANK=0 swift rlhf", {}, Place(2, 2, 0)),
        ("bash train.sh", {"SLURM_STEP_NUM_TASKS": "4"}, Place(4, 4)),
        ("torchrun --nnodes 1 --node-rank 0 t.py", {"SLURM_STEP_NUM_TASKS": "4"}, None),
        ("bash train.sh", {"SLURM_STEP_NUM_TASKS": "4", "SLURM_PTY_PORT": "1"}, None),
        ("bash on_ray.sh trainer.nnodes=2", {"NNODES": "2"}, None),
        ("python on_ray.py --num_nodes 2", {}, None),
        ("torchrun --standalone t.py", {"WORLD_SIZE": "2", "RANK": "1"}, None),
        ("python -m verl.trainer.main_ppo", {"WORLD_SIZE": "2", "RANK": "1"}, None),
        ("accelerate launch --machine_rank 0 t.py", {}, None),
        ("accelerate launch --machine_rank 1 t.py", {}, Place(2, 4096, 1)),
        ("srun torchrun --nnodes 2 t.py", {}, None),
    ],
)
def test_a_nodes_place_is_read_from_its_command(command, variables, place):
    assert place_of(command.split(), variables) == place


@pytest.mark.slow
def test_all_nodes_restart_at_once_from_the_checkpoint_that_all_have(nodes, run_dir):
    nodes.plan(0, 6, HANG)
    nodes.plan(1, 4, f"while Path('events/0-6').exists(): time.sleep(0.05)\n{KILL}")
    for job in [nodes.unlinked(1), nodes.unlinked(0)]:
        assert job.finish().stdout.endswith("from 2\n")
    assert launchers(run_dir) == [(0, "finished", 1), (1, "finished", 1)]
    (incident,) = status(run_dir)["incidents"]
    assert (incident["cause"], incident["evidence"][0][:9]) == ("killed", "on node 1")
    assert "passed over out-0/saved-4 (another node lacks it)" in incident["done"]


@pytest.mark.long
@pytest.mark.parametrize(
    ("event", "flags", "cause"),
    [("1 / 0", [], "exception"), (KILL, ["--restarts=0"], "killed")],
)
def test_a_node_that_gives_up_ends_the_other(nodes, run_dir, event, flags, cause):
    nodes.plan(0, 3, HANG)
    until_waiting(first := nodes.unlinked(0))
    nodes.plan(1, 3, event)
    second = nodes.unlinked(1, flags=flags)
    assert first.process.wait() == second.process.wait() != 0
    assert launchers(run_dir) == [(0, "failed", 0), (1, "failed", 0)]
    assert status(run_dir)["cause"] == cause


@pytest.mark.long
@pytest.mark.parametrize("how", ["command", "signal"])
def test_a_stop_ends_all_nodes_and_they_go_on_together(nodes, run_dir, how):
    nodes.plan(0, 6, HANG)
    nodes.plan(1, 4, HANG)
    until_waiting(*(jobs := [nodes.unlinked(0), nodes.unlinked(1)]))
    assert "in use" in cli("launch", "--dir", run_dir, "--", sys.executable, "other.py").stderr
    if how == "command":
        assert "stopped" in cli("stop", run_dir).stdout
    else:
        jobs[1].process.terminate()
    assert [job.process.wait() for job in jobs] == [75, 75]
    assert launchers(run_dir) == [(0, "stopped", 0), (1, "stopped", 0)]
    first = nodes.unlinked(0)
    first.until(lambda: "waiting for the job's other nodes" in first.stderr, "its wait")
    for job in [nodes.unlinked(1), first]:
        assert job.finish().stdout.endswith("from 2\n")


@pytest.mark.long
def test_a_node_that_has_finished_restarts_with_one_that_has_not(nodes, run_dir):
    nodes.plan(0, 7, f"print('waiting')\nwhile not Path('go').exists(): time.sleep(0.05)\n{KILL}")
    until_waiting(first := nodes.unlinked(0))
    second = nodes.unlinked(1)
    second.until(lambda: "waiting for the command to end" in second.stderr, "its end")
    (nodes.folder / "go").touch()
    assert [job.finish().stdout.count("from 6") for job in (first, second)] == [1, 1]
    assert launchers(run_dir) == [(0, "finished", 1), (1, "finished", 1)]


@pytest.mark.long
@pytest.mark.parametrize("comes_back", [True, False])
def test_a_lost_node_is_waited_for(nodes, run_dir, timeouts, comes_back):
    timeouts(node=60.0 if comes_back else 1.0)
    nodes.plan(0, 4, HANG)
    nodes.plan(1, 6, HANG)
    until_waiting(*(jobs := [nodes.unlinked(0), nodes.unlinked(1)]))
    jobs[1].kill_everything()
    if comes_back:
        assert nodes.unlinked(1).finish().stdout.endswith("from 2\n")
    jobs[0].finish(0 if comes_back else 1)
    assert incidents(run_dir, "cause", "outcome") == [
        ("node_lost", "restarted" if comes_back else "lost")
    ]


@pytest.mark.long
@pytest.mark.parametrize("how", ["static", "c10d", "script"])
def test_torchrun_goes_through_the_death_of_a_rank_and_of_a_launcher(nodes, run_dir, how):
    nodes.plan(1, 4, KILL)
    nodes.plan(0, 6, "os.kill(os.getppid(), 9); time.sleep(600)")
    c10d = (
        "--rdzv-backend=c10d",
        f"--rdzv-endpoint=127.0.0.1:{nodes.port}",
        "--local-addr=127.0.0.1",
    )
    flags = f"--nnodes 2 --master-addr 127.0.0.1 --master-port {nodes.port} --node-rank $NUMBER"
    (nodes.folder / "job.sh").write_text(
        f'{sys.executable} -m torch.distributed.run {flags} gloo.py "$@"'
    )
    jobs = [
        nodes.launch(n, "bash", "job.sh", f"out-{n}", NUMBER=str(n))
        if how == "script"
        else nodes.torchrun(n, *c10d * (how == "c10d"))
        for n in (0, 1)
    ]
    for job in jobs:
        assert job.finish().stdout.endswith(f"weight {undisturbed()} from 4\n")
    assert launchers(run_dir) == [(0, "finished", 2), (1, "finished", 2)]
    assert incidents(run_dir, "cause") == ["killed", "killed"]
    assert incidents(run_dir, "actor")[0] == "rank 1"


@pytest.mark.long
def test_nodes_with_no_shared_folder_resume_from_one_checkpoint(nodes):
    nodes.plan(1, 5, f"(out / 'saved-4').unlink(); {KILL}")
    for job in [nodes.torchrun(n, run=f"run-{n}") for n in (0, 1)]:
        assert job.finish().stdout.endswith(f"weight {undisturbed()} from 2\n")
    first, second = (shown(nodes.folder / f"run-{n}")["incidents"][0] for n in (0, 1))
    assert (second["actor"], second["cause"]) == ("rank 1", "killed")
    assert "its link to another node broke" in first["evidence"][0]


@pytest.mark.long
@pytest.mark.parametrize("failing", [0, 1])
def test_a_node_with_no_shared_folder_gives_up_when_nobody_comes(nodes, timeouts, failing):
    timeouts(rejoin=4.0)
    nodes.plan(failing, 3, "1 / 0")
    for job in [nodes.torchrun(n, run=f"run-{n}") for n in (0, 1)]:
        job.finish(1)
    failed, other = (shown(nodes.folder / f"run-{n}") for n in (failing, 1 - failing))
    assert (failed["cause"], failed["supervisor"]["restarts"]) == ("exception", 0)
    assert (other["cause"], other["supervisor"]["restarts"]) == ("node_lost", 1)
