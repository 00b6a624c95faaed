import bz2
import gzip
import html
import io
import json
import random
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest

from raykeep import RaykeepError
from raykeep.diagnose.log_text import passages
from raykeep.diagnose.log_verdict import events_of, explain
from tests.support.runs import ROOT, cli

LOGS = Path(__file__).parent / "logs"
LABELS = dict(line.split("\t")[:2] for line in (LOGS / "labels.tsv").read_text().splitlines()[1:])


def finding(*logs):
    data = (each if isinstance(each, bytes) else each.encode() for each in logs)
    return explain(
        {str(n): events_of(passages(io.BytesIO(d), "log", [])) for n, d in enumerate(data)}
    )


def each_line(change):
    return lambda text: "".join(f"{change(line)}\n" for line in text.split("\n"))


def folded(width):
    return each_line(lambda s: "\n".join(s[n : n + width] for n in range(0, len(s), width)))


def steps(first, count):
    return "".join(f"step {n} loss 0.{n % 97} lr 1e-05\n" for n in range(first, first + count))


FORMS = {
    "as it is": str,
    "colours": each_line(lambda s: f"\x1b[1;31m{s.replace(': ', chr(27) + '[0m: ')}\x1b[0m"),
    "colours without their escapes": each_line(lambda s: f"[36m(Worker pid=7)[0m {s}"),
    "Ray": each_line(lambda s: f"(TaskRunner pid=81, ip=192.0.2.4) {s}"),
    "vLLM": each_line(lambda s: f"(EngineCore_DP0 pid=5) ERROR 03-04 11:20:41 [core.py:720] {s}"),
    "containerd": each_line(lambda s: f"2026-03-04T11:20:41.123456789Z stderr F {s}"),
    "docker": each_line(lambda s: json.dumps({"log": f"{s}\n", "stream": "stderr"})),
    "compose": each_line(lambda s: f"trainer-1  | {s}"),
    "journald": each_line(lambda s: f"Mar  4 11:20:41 node01 bash[311]: {s}"),
    "srun -l": each_line(lambda s: f" 0: {s}"),
    "CRLF": lambda text: text.replace("\n", "\r\n"),
    "a terminal of 80 columns": folded(80),
    "a terminal of 57 columns": folded(57),
    "wrapped at spaces": each_line(lambda s: textwrap.fill(s, 72, break_on_hyphens=False)),
    "UTF-16": lambda text: text.encode("utf-16"),
    "UTF-16 without a mark": lambda text: text.encode("utf-16-be"),
    "UTF-32": lambda text: text.encode("utf-32"),
    "UTF-16 appended to UTF-8": lambda text: steps(1, 9).encode() + text.encode("utf-16-le"),
    "GBK": lambda text: f"开始训练\n{text}".encode("gbk"),
    "gzip": lambda text: gzip.compress(text.encode()),
    "bzip2": lambda text: bz2.compress(text.encode()),
    "a hole": lambda text: bytes(5000) + text.encode(),
    "a quotation": each_line(lambda s: f"> {s}"),
    "a web page": lambda text: (
        "Hi! My job dies. Could it be CUDA out of memory, or the OOM killer?\n"
        "Last week it said `RuntimeError: CUDA out of memory. Tried to allocate`, but not now.\n"
        f"<pre><code>{html.escape(text).replace('  ', chr(160) * 2)}</code></pre>\n"
        "I already raised the time limit, and no SIGKILL was sent by me. Thanks\n"
    ),
    "after an error that it survived": lambda text: (
        "Traceback (most recent call last):\nConnectionError: the hub is down\n"
        + steps(1, 5)
        + text
    ),
}


@pytest.mark.parametrize("form", FORMS)
def test_each_log_gets_its_label(form):
    texts = {name: (LOGS / name).read_bytes().decode() for name in LABELS}
    assert {name: finding(FORMS[form](text)).cause for name, text in texts.items()} == LABELS


@pytest.mark.parametrize(
    ("name", "rank", "step", "doing"),
    [
        ("torchrun-one-rank-killed.log", 2, 64, None),
        ("gpu-oom-then-timeout.log", 1, None, None),
        ("collective-timeout.log", None, None, None),
        ("slurm-oom.log", 3, None, None),
        ("deepspeed-rank.log", None, None, None),
        ("infiniband-error.log", None, None, None),
        ("tail-under-unknown-prefix.log", 5, None, None),
        ("handled-reward-error-then-oom.log", None, 45, None),
        ("actor-and-save-not-named.log", None, None, "while saving"),
        ("ray-actor-died-in-save.log", None, 40, "while saving"),
    ],
)
def test_the_rank_and_the_step_are_given_where_the_log_has_them(name, rank, step, doing):
    found = finding((LOGS / name).read_bytes())
    assert (found.rank, found.step, found.doing) == (rank, step, doing)


TRACEBACK = 'Traceback (most recent call last):\n  File "train.py", line 3, in <module>\n    go()\n'
KILLED = "[2026-03-04 11:20:41,000] [INFO] [launch.py:315:sigkill_handler] Killing subprocess 7\n[2026-03-04 11:20:42,000] [ERROR] [launch.py:321:sigkill_handler] ['python', '-u', 'a.py', '--local_rank=7'] exits with return code = {}\n"
KERNEL_OOM = "[ 812.4] python invoked oom-killer: gfp_mask=0xcc0(GFP_KERNEL), order=0, oom_score_adj=0\n[ 812.5] Memory cgroup out of memory: Killed process 912 (python) total-vm:91kB, anon-rss:88kB\n"
TIMEOUT = "[rank0]:[E304 11:30:41.0 ProcessGroupNCCL.cpp:632] [Rank 0] Watchdog caught collective operation timeout: WorkNCCL(SeqNum=8)\n"
RESET = "[rank0]: RuntimeError: [../third_party/gloo/gloo/transport/tcp/pair.cc:534] Connection closed by peer [192.0.2.1]:3\n"
TIME_LIMIT = "slurmstepd-n1: error: *** STEP 7.0 ON n1 CANCELLED AT 2026-03-04T11:20:41 DUE TO TIME LIMIT ***\n"
ENGINE_DEAD = "vllm.v1.engine.exceptions.EngineDeadError: EngineCore encountered an issue.\n"
CHAINED = "\nThe above exception was the direct cause of the following exception:\n\n"
ASSERT = "../aten/src/ATen/native/cuda/Indexing.cu:1308: indexSelectLargeIndex: block: [8,0,0], thread: [64,0,0] Assertion `srcIndex < srcSelectDimSize` failed.\n"
ACTOR_DIED = "ray.exceptions.ActorDiedError: The actor died unexpectedly before finishing this task.\n\tclass_name: build.<locals>.WorkerDict\n"
WAITING = "(autoscaler +5s) Warning: The following resource request cannot be scheduled right now: {'GPU': 1.0}\n"


def logged(catcher):
    return TRACEBACK.replace("<module>", catcher)


def in_actor(text):
    return "".join(f"(TaskRunner pid=5) {line}\n" for line in text.splitlines())


CASES = [
    ("killed", KILLED.format(-9)),
    ("crash", KILLED.format(-11)),
    ("exit", KILLED.format(3)),
    ("unknown", KILLED.format(1)),
    ("exception", f"{TRACEBACK}AssertionError\n{KILLED.format(1)}"),
    ("killed", "run.sh: line 9:  4410 Killed                  python train.py\nTraining finished\n"),
    ("killed", "step 3\nKilled\n"),
    ("hangup", "[1]+  Hangup                  python train.py\n"),
    ("crash", "Segmentation fault (core dumped)\n"),
    ("killed", f"{TRACEBACK}subprocess.CalledProcessError: Command '['python', 'a.py']' died with <Signals.SIGKILL: 9>.\n"),
    ("crash", f"{TRACEBACK}torch.multiprocessing.spawn.ProcessExitedException: process 1 terminated with signal SIGSEGV\n"),
    ("killed", "[rank: 1] Child process with PID 77 terminated with code -9. Forcefully terminating all other processes to avoid zombies\nKilled\n"),
    ("terminated", "[rank: 0] Received SIGTERM: 15\n"),
    ("interrupted", "Detected KeyboardInterrupt, attempting graceful shutdown ...\n"),
    ("interrupted", f"{TRACEBACK}KeyboardInterrupt\n"),
    ("killed", "mpirun noticed that process rank 3 with PID 0 on node n1 exited on signal 9 (Killed).\n"),
    ("killed", f"{TRACEBACK}_queue.Empty\n{CHAINED}{TRACEBACK}RuntimeError: DataLoader worker (pid 5) is killed by signal: Killed. \n"),
    ("host_oom", KERNEL_OOM),
    ("host_oom", f"{TRACEBACK}numpy._core._exceptions._ArrayMemoryError: Unable to allocate 74.5 GiB\n"),
    ("host_oom", f"{TRACEBACK}OSError: [Errno 12] Cannot allocate memory\n"),
    ("host_oom", "terminate called after throwing an instance of 'std::bad_alloc'\n  what():  std::bad_alloc\nAborted (core dumped)\n"),
    ("host_oom", "    Last State:     Terminated\n      Reason:       OOMKilled\n      Exit Code:    137\n"),
    ("host_oom", '{\n  "exitCode": 137,\n  "reason": "OOMKilled"\n}\n'),
    ("host_oom", "NAME      READY   STATUS      RESTARTS\ntrain-0   0/1     OOMKilled   0\n"),
    ("host_oom", "Warning  Evicted  3m  kubelet  The node was low on resource: memory.\n"),
    ("killed", "    Last State:     Terminated\n      Reason:       Error\n      Exit Code:    137\n"),
    ("time_limit", "Warning  DeadlineExceeded  2m  job-controller  Job was active longer than specified deadline\n"),
    ("time_limit", TIME_LIMIT.replace("TIME LIMIT", "PREEMPTION")),
    ("node_lost", TIME_LIMIT.replace("TIME LIMIT", "NODE FAILURE, SEE SLURMCTLD LOG FOR DETAILS")),
    ("terminated", TIME_LIMIT.replace(" DUE TO TIME LIMIT", "")),
    ("hang", TIMEOUT + TIME_LIMIT),
    ("exception", f"{TRACEBACK}ZeroDivisionError: division by zero\n{TIMEOUT}{TIME_LIMIT}"),
    ("gpu_fault", "[Wed Mar  4 11:20:41 2026] NVRM: Xid (PCI:0000:3b:00): 79, pid=7, GPU has fallen off the bus.\n"),
    ("gpu_fault", f"{TRACEBACK}torch.AcceleratorError: CUDA error: an illegal memory access was encountered\n{ENGINE_DEAD}"),
    ("gpu_fault", f"{TRACEBACK}RuntimeError: CUDA error: uncorrectable ECC error encountered\n"),
    ("gpu_oom", f"{TRACEBACK}torch.distributed.DistBackendError: NCCL error in: NCCLUtils.hpp:275, unhandled cuda error\nLast error:\nCuda failure 2 'out of memory'\n"),
    ("gpu_oom", f"ray.exceptions.RayTaskError(OutOfMemoryError): ray::Worker.train() (pid=7)\n{TRACEBACK}torch.OutOfMemoryError: CUDA out of memory. Tried to allocate 2 GiB\n"),
    ("gpu_oom", f"{TRACEBACK}ValueError: No available memory for the cache blocks.\n"),
    ("unknown", f"ERROR 03-04 11:20:41 [multiproc_executor.py:135] Worker proc VllmWorker-3 died unexpectedly, shutting down executor.\n{TRACEBACK}{ENGINE_DEAD}"),
    ("unknown", RESET),
    ("unknown", "ray.exceptions.RayTaskError(ActorDiedError): ray::Trainer.fit() (pid=7)\n"),
    ("exception", f"{TRACEBACK}ConnectionResetError: [Errno 104] Connection reset by peer\n"),
    ("terminated", "Finished training epoch 1\nbypassing sigterm\n"),
    ("killed", RESET + "E0304 11:20:43.2 900 api.py:869] failed (exitcode: -9) local_rank: 1 (pid: 9) of binary: python\n"),
    ("exception", f"{RESET}[rank1]: ValueError: bad row\n"),
    ("hang", f"{TRACEBACK}RuntimeError: [gloo/transport/tcp/unbound_buffer.cc:81] Timed out waiting 1800000ms for recv operation to complete\n"),
    ("disk_full", f"{TRACEBACK}safetensors_rust.SafetensorError: Error while serializing: I/O error: No space left on device (os error 28)\n"),
    ("disk_full", f"{TRACEBACK}OSError: [Errno 122] Disk quota exceeded\n"),
    ("shm_full", f"{TRACEBACK}RuntimeError: unable to write to file </torch_7_1_0>: No space left on device (28)\n"),
    ("process_limit", f"{TRACEBACK}RuntimeError: can't start new thread\n"),
    ("process_limit", f"{TRACEBACK}OSError: [Errno 24] Too many open files: 'a'\n"),
    ("exception", f"@@a17f~ {TRACEBACK.splitlines()[0]}\n@@b203~ TypeError: no\n"),
    ("none", f"{TRACEBACK}torch.OutOfMemoryError: CUDA out of memory. Tried to allocate 2 GiB\n{steps(1, 4)}"),
    ("none", f"Exception ignored in: <function f>\n{TRACEBACK}AttributeError: no\n"),
    ("none", '{"step": 3, "completion": "Traceback (most recent call last): KeyError: 1. Killed"}\n'),
    ("none", "{'train_runtime': 5.0}\n(Worker pid=3) *** SIGTERM received at time=1 on cpu 2 ***\n"),
    ("exception", f"{TRACEBACK}RuntimeError: CUDA error: CUBLAS_STATUS_EXECUTION_FAILED\n{ASSERT}Aborted (core dumped)\n"),
    ("exception", f"{ASSERT}[ 8.1] NVRM: Xid (PCI:0000:3b:00): 43, pid=7, Ch 00000008\n"),
    ("exception", 'Traceback (most recent call last):\n  File "a.py", line 2, in <module>\n    if rows: raise ValueError("there are far too many rows in it")\n             ^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^\nValueError: there are far too many rows\n'),
    ("network", f"n1:7:9 [0] net_ib.cc:1 NCCL WARN NET/IB : Got completion with error 12, opcode 0, len 0, vendor err 129\n{TIMEOUT}"),
    ("network", f"{TIMEOUT}n1:7:9 [0] NCCL WARN NET/IB : mlx5_0:1 async fatal event: local catastrophic error\n"),
    ("network", f"{TRACEBACK}torch.distributed.DistBackendError: NCCL error in: NCCLUtils.hpp:275\nLast error:\nsocketStartConnect: Connect to 192.0.2.7<4000> failed : Software caused connection abort\n"),
    ("network", f"{TRACEBACK}RuntimeError: Gloo connectFullMesh failed with [pair.cc:144] no error\n"),
    ("killed", "NET/IB: Got completion from peer 192.0.2.7<4> with status=12\nE0304 11:20:43.2 900 api.py:869] failed (exitcode: -9) local_rank: 1 (pid: 9) of binary: python\n"),
    ("unknown", "n1:7:9 [0] misc/socket.cc:50 NCCL WARN socketProgress: Connection closed by remote peer n2<4>\n"),
    ("none", "n1:7:9 [0] NCCL INFO socketPollConnect: connect returned No route to host, retrying (1/34) after sleep for 100 msec\n"),
    ("gpu_oom", f"{TRACEBACK}RuntimeError: Not enough memory. Please try to increase --mem-fraction-static.\n"),
    ("gpu_oom", "CUDA Error: out of memory at /workspace/csrc/cumem_allocator.cpp:62\n"),
    ("exception", f"[2026-03-04 11:20:41 TP0] Scheduler hit an exception: {logged('event_loop')}KeyError: 1\n[2026-03-04 11:20:42] Received sigquit from a child process.\nKilled\n"),
    ("killed", "slurm_script: line 9:  4410 Killed apptainer exec a.sif ./train\n"),
    ("killed", "[2026-03-04T11:20:41.377] _job_complete: JobId=7 WTERMSIG 9\n"),
    ("killed", '"srun: error: n2: task 0: Killed\nsrun: Force Terminated StepId=7.0"\n'),
    ("unknown", "(EngineCore pid=5) Exception: WorkerProc initialization failed due to an exception\n"),
    ("hang", "ERROR 03-04 11:20:41 async_llm_engine.py:8] Engine iteration timed out. This should never happen!\n"),
    ("hang", f"{TRACEBACK}TimeoutError\n{CHAINED}{TRACEBACK}{ENGINE_DEAD}"),
    ("hang", "[W304 11:20:41.5 socket.cpp:489] [c10d] waitForInput: socket SocketImpl(fd=9) timed out after 300000ms\n"),
    ("network", "n1:7:9 [0] NCCL WARN NET/OFI Creating an endpoint failed: Invalid argument\n"),
    # A line that counts zero kills is no kill.
    ("none", "(raylet) node_manager.cc:3: 0 Workers (tasks / actors) killed due to memory pressure (OOM), 0 Workers crashed due to other reasons\n"),
    ("unknown", "(raylet) node_manager.cc:3: 0 Workers (tasks / actors) killed due to memory pressure (OOM), 2 Workers crashed due to other reasons\n"),
    ("ray_oom", "(raylet) node_manager.cc:3: 10 Workers (tasks / actors) killed due to memory pressure (OOM), 0 Workers crashed due to other reasons\n"),
    ("none", "Killed: 0\nKilled      0\ntasks killed due to memory pressure (OOM): 0\nfailed: 0, errors: 0\n"),
    # An error that was caught is not the cause of a later death.
    ("unknown", f"{logged('compute_score')}TimeoutError: too slow\n{ACTOR_DIED}"),
    ("unknown", in_actor(f"{logged('parse')}KeyError: 1\n") * 3 + ACTOR_DIED),
    ("unknown", in_actor(f"{TRACEBACK}KeyError: 1\nstep 4\n") + ACTOR_DIED),
    ("killed", f"{logged('fetch')}KeyError: 1\nKilled\n"),
    ("killed", f"step 3\n{TRACEBACK}KeyError: 1\nstep 4\nKilled\n"),
    ("disk_full", f"{logged('probe')}torch.OutOfMemoryError: CUDA out of memory. Tried to allocate 2 GiB\n{TRACEBACK}OSError: [Errno 28] No space left on device\n"),
    ("gpu_oom", f"{logged('step')}torch.OutOfMemoryError: CUDA out of memory. Tried to allocate 2 GiB\n{CHAINED}{TRACEBACK}RuntimeError: the step failed\nKilled\n"),
    ("exception", f"step 3\n{TRACEBACK}KeyError: 1\nstep 4\n{TIMEOUT}"),
    ("unknown", in_actor(f"{logged('parse')}KeyError: 1\n") * 3),
    ("gpu_oom", in_actor(f"{logged('step')}torch.OutOfMemoryError: CUDA out of memory. Tried to allocate 2 GiB\n") * 2 + ACTOR_DIED),
    # Warnings that many a healthy start has.
    ("exception", f"[W304 11:20:41.5 socket.cpp:7] [c10d] The client socket has failed to connect to [n1]:29500 (errno: 101 - Network is unreachable).\n{TRACEBACK}KeyError: 1\n"),
    ("unknown", f"n1:7:9 [0] NCCL WARN NET/OFI aws-ofi-nccl initialization failed\nHealth check failed: not ready\n{ACTOR_DIED}"),
    # A wait is a hang only if the job gets no further.
    ("none", f"{WAITING}step 1\n"),
    ("none", WAITING + "".join(f"loaded the shard {chr(97 + n % 26) * n}\n" for n in range(50))),
    ("unknown", WAITING + ACTOR_DIED),
    ("hang", f"{WAITING * 20}{TRACEBACK}KeyboardInterrupt\n"),
    ("hang", WAITING + TIME_LIMIT),
    ("none", "[ 1.2] EXT4-fs (vda): mounted filesystem\n[ 9.1] NVRM: loading NVIDIA UNIX x86_64 Kernel Module\n"),
]  # fmt: skip


@pytest.mark.parametrize(("cause", "log"), CASES, ids=[f"{n}-{c[0]}" for n, c in enumerate(CASES)])
def test_the_first_cause_is_named_and_its_effects_are_not(cause, log):
    assert finding(log).cause == cause


@pytest.mark.parametrize(
    "log",
    [
        "E0304 11:20:43.2 900 api.py:869] failed (exitcode: -9) local_rank: 1 (pid: 9) of binary: python\n",
        "srun: error: n2: task 1: Killed\n",
        f"{TRACEBACK}RuntimeError: Caught KeyError in DataLoader worker 3.\n",
        f"{TRACEBACK}ValueError: LoRA rank 64 is greater than max_lora_rank 16\n",
        "[default3]:KeyError: 1\n",
    ],
)
def test_no_rank_is_given_that_the_log_does_not_prove(log):
    found = finding(log)
    assert (found.cause in ("killed", "exception"), found.rank) == (True, None)


def calling(source):
    return TRACEBACK.replace("go()", source)


OUTER = "ray.exceptions.RayTaskError(KeyError): ray::TaskRunner.run() (pid=5)\n"


@pytest.mark.parametrize(
    ("log", "actor", "doing"),
    [
        ((LOGS / "actor-and-save-not-named.log").read_text(), "PolicyRank", "while saving"),
        ((LOGS / "owners-node-crashed.log").read_text(), "Coach", "in run"),
        ((LOGS / "handled-reward-error-then-oom.log").read_text(), None, None),
        (f"{TRACEBACK}{OUTER}{OUTER.replace('TaskRunner.run', 'Critic.update')}KeyError: 1\n", "Critic", "in update"),
        (in_actor(calling("out = self.actor_wg.generate(batch)") + ACTOR_DIED), "WorkerDict", "in generate"),
        (calling("ray.get(policy.load_checkpoint.remote(saved))") + ACTOR_DIED, "WorkerDict", "in load_checkpoint"),
    ],
)  # fmt: skip
def test_the_actor_and_its_call_are_named_and_not_the_one_that_tells_of_it(log, actor, doing):
    found = finding(log)
    assert (found.actor, found.doing) == (actor, doing)


def test_an_actor_that_died_in_a_save_points_to_host_memory_and_the_staged_save():
    raylet = "(raylet) A worker died or was killed while executing a task by an unexpected system error.\n"
    found = finding(
        raylet + calling("await self.policy.async_save_model(tokenizer, 1)") + ACTOR_DIED
    )
    assert (found.cause, found.actor, found.doing) == ("unknown", "WorkerDict", "while saving")
    assert found.advice.startswith("host memory is the suspect")
    assert "raykeep.checkpoint.save" in found.advice


@pytest.mark.parametrize(
    ("name", "advice"),
    [
        ("advice-kv-cache", "raise gpu_memory_utilization, or spread the engine over more GPUs"),
        ("memory-saver-oom", "as it woke"),
        ("nan-then-assert", "turned NaN"),
        ("waits-for-resources", "ray status"),
        ("ray-core-gives-up", "raylet.out"),
        ("gpu-oom-then-timeout", "smaller micro-batches"),
    ],
)
def test_the_advice_fits_the_evidence(name, advice):
    assert advice in finding((LOGS / f"{name}.log").read_text()).advice


def test_with_no_known_message_the_most_suspect_last_lines_are_shown(tmp_path):
    early, late = "ERROR the cache is cold\n", "frobnicator: cannot map the widget table\n"
    found = finding(f"{early}{steps(1, 3)}WARNING could not find a font\n{late}cleaning up\n")
    assert (found.cause, found.evidence[1:], found.step) == ("unknown", [late.strip()], 3)
    (tmp_path / "cut.log").write_text(steps(1, 3))
    shown = cli("explain", tmp_path / "cut.log").stdout
    assert ("no death was found" in shown, "it ends with: step 3 loss" in shown) == (False, True)


@pytest.mark.parametrize(
    ("cause", "logs"),
    [
        ("host_oom", [KILLED.format(-9), KERNEL_OOM]),
        ("exception", [TIMEOUT, f"{TRACEBACK}KeyError: 1\n", RESET]),
        ("exception", [f"{TRACEBACK}KeyError: 1\n", KERNEL_OOM]),
    ],
)
def test_several_logs_give_one_cause_in_any_order(cause, logs):
    assert finding(*logs).cause == finding(*reversed(logs)).cause == cause


@pytest.mark.parametrize("filler", ["all is well\n", "a signal of timeout\n", "x"])
@pytest.mark.slow
def test_a_death_is_found_in_the_middle_of_a_long_log(filler):
    padding = filler * ((3 << 20) // len(filler))
    found = finding(
        f"{padding}\nstep 7\n{(LOGS / 'gpu-oom-then-timeout.log').read_text()}{padding}"
    )
    assert (found.cause, found.rank, found.step) == ("gpu_oom", 1, 7)


def test_the_command_takes_standard_input_and_shows_no_control_character():
    log = f"{TRACEBACK}KeyError: \x1b]0;title\x07 \x1b[2J \x9b31m \x08 \u202e it\n".encode()
    command = [sys.executable, "-X", "importtime", "-m", "raykeep", "explain", "-"]
    done = subprocess.run(command, input=log, capture_output=True, cwd=ROOT, check=True)
    assert "(exception)" in done.stdout.decode()
    assert done.stdout.decode().replace("\n", "").isprintable()
    assert not {b"ray", b"torch"} & {line.split()[-1] for line in done.stderr.splitlines()}


def test_a_file_that_is_no_log_is_refused_and_a_cut_one_is_read(tmp_path):
    files = {"weights": random.Random(0).randbytes(50_000), "empty": b"", "zeros": bytes(9000)}
    for name, data in files.items():
        (tmp_path / name).write_bytes(data)
    words = {
        "weights": "binary file",
        "zeros": "binary file",
        "empty": "no text",
        "gone": "No such",
    }
    for name, expected in words.items():
        refusal = cli("explain", tmp_path / name)
        assert (refusal.returncode, expected in refusal.stderr) == (1, True)
    (tmp_path / "cut.gz").write_bytes(gzip.compress((KERNEL_OOM + steps(0, 1)).encode())[:-8])
    report = json.loads(cli("explain", tmp_path / "cut.gz", "--json").stdout)
    assert (report["cause"], "only in part" in report["notes"][0]) == ("host_oom", True)
    assert report["evidence"]
    assert report["advice"]


@pytest.mark.parametrize("encoding", ["utf-16", "utf-16-le", "utf-16-be", "utf-32"])
def test_progress_bars_do_not_make_a_wide_log_binary(encoding):
    bars = "".join(
        f"{n}%|{'█' * (n // 10):10}| {n}/100 [00:09<00:10, 1.2it/s]\r" for n in range(99)
    )
    found = finding(f"{bars}\n{TRACEBACK}KeyError: 1\n".encode(encoding))
    assert (found.cause, found.step) == ("exception", 98)


def test_a_table_of_names_and_offsets_is_no_log():
    with pytest.raises(RaykeepError, match="binary file"):
        finding(b"a name\0\xc8\0\0\0" * 100)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_the_evidence_keeps_its_characters_far_from_the_end(encoding):
    error, padding = "KeyError: '答案 İ'", "İİİ 完了\n" * 200_000
    pieces = passages(
        io.BytesIO(f"{padding}{TRACEBACK}{error}\n{padding}".encode(encoding)), "", []
    )
    assert any(TRACEBACK + error in each for each in pieces)


def test_lines_that_are_only_suspect_are_not_called_a_death(tmp_path):
    (tmp_path / "job.log").write_text("step 3\nfatal: the tape robot is jammed\n")
    headline, _, suspect, *_ = cli("explain", tmp_path / "job.log").stdout.splitlines()
    assert headline == "the log does not say how the job ended (unknown)"
    assert suspect.strip() == "fatal: the tape robot is jammed"
