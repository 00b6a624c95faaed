"""Starts a worker of the embedded Ray. The raylet runs this file by its path.

It unblocks the signals that the raylet has blocked, since what a worker starts, such as a process
pool, must be able to be terminated. Then it becomes Ray's own worker.

If RAYKEEP_PRELOAD names modules, the first of these processes imports them and stays as a
template. Each later one has the template fork its worker, which saves seconds at every restart.
Ray gives a worker its GPUs only later, so the template forks only if CUDA is still untouched.
"""

import ctypes
import gc
import importlib.util
import marshal
import os
import runpy
import signal
import socket
import struct
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from types import SimpleNamespace

PRELOAD_VARIABLE = "RAYKEEP_PRELOAD"
WORKER_VARIABLE = "RAYKEEP_RAYS_WORKER"  # the path of the program that this one stands before
# Ray imports these at a worker's first call, which is half of the time that a forked one needs.
_RAYS_LATE_IMPORTS = "pydantic.main", "pydantic.fields", "pydantic.v1"
_IDLE = "--raykeep-idle-template"
_CUDA_NOT_INITIALIZED, _NVML_SUCCESS, _MOST_NVML_STARTS = 3, 0, 1000
_RAYLET_WAITS = float(os.environ.get("RAY_worker_register_timeout_seconds") or 60)  # noqa: SIM112
# How long a worker waits for the template before it imports Ray itself, and how long in all.
_FIRST_WAIT, _WHOLE_WAIT = _RAYLET_WAITS / 3, _RAYLET_WAITS * 5 / 6


@contextmanager
def _ignoring(*errors: type[Exception]) -> Iterator[None]:
    try:
        yield
    except errors as error:
        if not isinstance(error, TimeoutError):  # as in each idle turn
            _log(error)


def _log(error: Exception) -> None:
    """Write a debug line. `raykeep.util.log` may not be importable before Ray has set the path."""
    if os.environ.get("RAYKEEP_LOG_LEVEL", "").lower() == "debug":
        print(f"raykeep's worker ignored {type(error).__name__}: {error}", file=sys.stderr)


def _rays_worker() -> str:
    return os.environ[WORKER_VARIABLE]


def _is_ours(connection: socket.socket) -> bool:
    """Say whether the other end is this user's, since any user may reach an abstract socket."""
    credentials = connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12)
    return bool(struct.unpack("iII", credentials)[1] == os.geteuid())


def _ask_for_a_fork(address: str, timeout: float) -> bool:
    with _ignoring(OSError), socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as connection:
        connection.settimeout(timeout)
        connection.connect(address)
        if _is_ours(connection) and connection.recv(1):
            connection.settimeout(None)
            connection.send(marshal.dumps((sys.argv, dict(os.environ))))
            return bool(connection.recv(1))
    return False


def _hand_over(address: str) -> bool:
    """Have the template fork this worker. False if it cannot, in the time that the raylet allows.

    The wait is long because slow imports get slower if each worker does them.
    """
    deadline = time.monotonic() + _WHOLE_WAIT
    if _ask_for_a_fork(address, _FIRST_WAIT):
        return True
    runpy.run_path(_rays_worker())  # imports Ray, to register at once if the wait is in vain
    return _ask_for_a_fork(address, max(deadline - time.monotonic(), 0.1))


def _exists(module: str) -> bool:
    """Say whether a module can be found. Its package may be absent, or of a release without it."""
    with _ignoring(ModuleNotFoundError):
        return importlib.util.find_spec(module) is not None
    return False


def _preload(modules: list[str]) -> bool:
    """Import the modules, and say whether this process can still be forked.

    It can if it has no other thread, holds no GPU, and its forks get ids of their own from Ray.
    """
    os.environ.setdefault("OMP_NUM_THREADS", "1")  # as Ray does before an actor's own imports
    os.environ.setdefault("JE_ARROW_MALLOC_CONF", "background_thread:false")  # pyarrow's
    os.environ.setdefault("PYTORCH_NVML_BASED_CUDA_CHECK", "1")  # or `is_available` starts CUDA
    gc.disable()
    try:
        runpy.run_path(_rays_worker())
        with _class_ids_from_the_system():
            for name in filter(_exists, [*modules, *_RAYS_LATE_IMPORTS]):
                importlib.import_module(name)
    except Exception as error:  # the actor that needs it will say why
        _log(error)
        return False
    finally:
        gc.freeze()  # or each worker's first full collection would copy every page that it shares
        gc.enable()
    _shut_nvml_down()
    is_alone = len(os.listdir("/proc/self/task")) == 1
    return is_alone and not _holds_a_gpu() and _id_in_a_fork() != _id_in_a_fork()


def _loaded(library: str) -> ctypes.CDLL | None:
    with _ignoring(OSError):
        return ctypes.CDLL(library, os.RTLD_NOLOAD)
    return None


def _shut_nvml_down() -> None:
    """Close the devices that torch leaves open when it counts GPUs. NVML counts each start."""
    nvml = _loaded("libnvidia-ml.so.1")
    for _ in range(_MOST_NVML_STARTS):  # some drivers report success for one too many
        if nvml is None or nvml.nvmlShutdown() != _NVML_SUCCESS:
            return


def _holds_a_gpu() -> bool:
    """Say whether CUDA has started, and so has fixed its visible devices, or a device is open."""
    driver, context = _loaded("libcuda.so.1"), ctypes.byref(ctypes.c_void_p())
    if driver is not None and driver.cuCtxGetCurrent(context) != _CUDA_NOT_INITIALIZED:
        return True
    files = [os.path.realpath(f"/proc/self/fd/{fd}") for fd in os.listdir("/proc/self/fd")]
    return any(path.startswith(("/dev/nvidia", "/dev/kfd", "/dev/dri")) for path in files)


@contextmanager
def _class_ids_from_the_system() -> Iterator[None]:
    """Keep `@ray.remote` on a class from seeding Ray's generator of ids.

    Ray 2.43 does not seed that anew after a fork, so every worker would get the same id.
    """
    import ray.actor

    names = vars(ray.actor)
    if (rays := names.get("ActorClassID")) is not None:
        names["ActorClassID"] = SimpleNamespace(from_random=lambda: rays(os.urandom(rays.size())))
    try:
        yield
    finally:
        names["ActorClassID"] = rays


def _id_in_a_fork() -> bytes:
    """Return the first id that a forked worker would draw."""
    import ray

    reader, writer = os.pipe()
    if not (pid := os.fork()):
        try:
            os.write(writer, ray.UniqueID.from_random().binary())
        finally:
            os._exit(0)
    os.close(writer)
    os.waitpid(pid, 0)
    with os.fdopen(reader, "rb") as drawn:
        return drawn.read()


def _fork(workers: dict[int, float | None]) -> bool:
    """Fork a worker, and return True in it."""
    if pid := os.fork():
        workers[pid] = None
    else:
        os.setpgid(0, 0)  # Ray kills a dead worker's children only if it led a process group
    return not pid


def _reap(workers: dict[int, float | None], zombie_seconds: float) -> None:
    now = time.monotonic()
    for pid, died_at in list(workers.items()):
        if died_at is None and os.waitid(os.P_PID, pid, os.WEXITED | os.WNOHANG | os.WNOWAIT):
            died_at = workers[pid] = now
        if died_at is not None and now - died_at >= zombie_seconds:
            os.waitpid(pid, 0)
            del workers[pid]


def _serve(listener: socket.socket, modules: list[str], zombie_seconds: float) -> None:
    """Become the template, and fork a worker for each request. Returns only in a new worker."""
    raylet = os.getppid()
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    listener.listen(1024)
    workers: dict[int, float | None] = {}  # with the time at which each was first seen dead
    if _fork(workers):  # the worker that this process was started for
        return
    if not _preload(modules):  # a new program frees what the imports hold, on a GPU too
        listener.set_inheritable(True)
        kept = listener.fileno(), raylet, *workers, zombie_seconds
        os.execv(sys.executable, [sys.executable, __file__, _IDLE, *map(str, kept)])
    _answer(listener, raylet, workers, zombie_seconds, can_fork=True)


def _stay_idle(fd: str, raylet: str, worker: str, zombie_seconds: str) -> None:
    """Stay the first worker's parent, and turn later ones away so that they start by themselves."""
    listener = socket.socket(fileno=int(fd))
    _answer(listener, int(raylet), {int(worker): None}, float(zombie_seconds), can_fork=False)


def _answer(
    listener: socket.socket,
    raylet: int,
    workers: dict[int, float | None],
    zombie_seconds: float,
    *,
    can_fork: bool,
) -> None:
    listener.settimeout(0.2)
    while os.getppid() == raylet:
        _reap(workers, zombie_seconds)
        with _ignoring(OSError, EOFError), listener.accept()[0] as connection:
            connection.settimeout(5.0)
            if can_fork and _is_ours(connection) and connection.send(b"\0"):
                arguments, environment = marshal.loads(connection.recv(1 << 20))
                if _fork(workers):
                    _become(arguments, environment)
                    return
                connection.send(b"\0")
    os._exit(0)


def _become(arguments: list[str], environment: dict[str, str]) -> None:
    """Take on the command line and environment of the worker that was asked for."""
    sys.argv[:] = arguments
    if "OMP_NUM_THREADS" not in environment:
        del os.environ["OMP_NUM_THREADS"]
    os.environ.update(environment)
    # Python seeds its own generator anew after a fork, and these do not.
    if numpy_random := sys.modules.get("numpy.random"):
        numpy_random.seed()
    if torch := sys.modules.get("torch"):
        torch.default_generator.seed()


def main() -> None:
    if sys.argv[1:2] == [_IDLE]:
        _stay_idle(*sys.argv[2:])
    if sys.path[0] == os.path.dirname(os.path.realpath(__file__)):
        sys.path[0] = os.path.dirname(_rays_worker())
    modules = os.environ.get(PRELOAD_VARIABLE, "").split()
    node = next((each for each in sys.argv if each.startswith("--node-id=")), None)
    parent = runpy.run_path(os.path.join(os.path.dirname(__file__), "parent.py"))
    needs_a_parent = parent["is_needed"]()
    # A runtime environment may change what an import gives.
    if modules and node and "--runtime-env-hash=0" in sys.argv:
        address = f"\0raykeep{node}"
        with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as listener:
            try:
                listener.bind(address)
            except OSError as error:  # there is a template already
                _log(error)
                if _hand_over(address):
                    os._exit(0)
            else:
                _serve(listener, modules, parent["ZOMBIE_SECONDS"] if needs_a_parent else 0.0)
                needs_a_parent = False  # it has the template
    if needs_a_parent:
        parent["fork_the_worker"]()
    signal.pthread_sigmask(signal.SIG_SETMASK, [signal.SIGINT])  # as Ray has it
    runpy.run_path(_rays_worker(), run_name="__main__")


if __name__ == "__main__":
    main()
