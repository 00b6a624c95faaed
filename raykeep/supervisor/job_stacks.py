"""Records the Python stacks of a hung job's processes, just before they are killed."""

import os
import re
import resource
import signal
from collections import defaultdict
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor

from raykeep.probe import stacks
from raykeep.probe.processes import send
from raykeep.supervisor.job_processes import JobProcess
from raykeep.supervisor.output import Output
from raykeep.util.log import ignoring

_MOST_PROCESSES, _MOST_PLACES = 32, 4
_LONGEST = 6000  # for one process
_DUMP_SECONDS = 0.3
_FRAME = re.compile(r'^\s+(\S+ \(.+:\d+\))$|^\s+File "(.+)", line (\d+) in (\S+)', re.MULTILINE)


def stacks_of(
    processes: Sequence[JobProcess], output: Output, wait: Callable[[float], None]
) -> dict[str, str]:
    """Return them by process name, ranks first. `wait` must let traced processes run on."""
    chosen = sorted(
        filter(_runs_the_jobs_python, processes), key=lambda p: (p.rank is None, p.rank)
    )
    chosen = chosen[:_MOST_PROCESSES]
    with ThreadPoolExecutor(4) as pool:
        dumps = list(pool.map(stacks.from_outside, [each.pid for each in chosen]))
    if not any(dumps):
        dumps = _by_abort(chosen, output, wait)
    return {each.name: dump[:_LONGEST] for each, dump in zip(chosen, dumps, strict=True) if dump}


def _runs_the_jobs_python(process: JobProcess) -> bool:
    if process.of_ray:
        return process.command.startswith("ray::") and not process.command.startswith("ray::IDLE")
    with ignoring(OSError):
        return "python" in os.path.basename(os.readlink(f"/proc/{process.pid}/exe"))
    return False


def _by_abort(
    processes: Sequence[JobProcess], output: Output, wait: Callable[[float], None]
) -> list[str]:
    """Have faulthandler print them, where py-spy may not read them. That ends each process.

    All are stopped first, so that none reacts to another's end.
    """
    send(signal.SIGSTOP, *(each.pid for each in processes))
    wait(_DUMP_SECONDS)
    dumps = []
    for each in processes:
        with ignoring(OSError):
            resource.prlimit(each.pid, resource.RLIMIT_CORE, (0, 0))
        count = output.count
        send(signal.SIGABRT, each.pid)
        send(signal.SIGCONT, each.pid)
        wait(_DUMP_SECONDS)
        dump = output.since(count, stacks.LONGEST)[0].partition("Fatal Python error: Aborted")[2]
        # It prints the main thread last.
        threads = dump.partition("Extension modules")[0].strip().split("\n\n")
        dumps.append("\n".join(reversed(threads)))
    return dumps


def summary(dumps: dict[str, str]) -> list[str]:
    """Say where each process's main thread is. The one that is elsewhere is often at fault."""
    places = defaultdict(list)
    for name, dump in dumps.items():
        if frame := _FRAME.search(dump):
            place = frame[1] or f"{frame[4]} ({os.path.basename(frame[2])}:{frame[3]})"
            places[place].append(name)
    return [
        f"{', '.join(names[:8])} {'was' if len(names) == 1 else 'were'} in {place}"
        for place, names in list(places.items())[:_MOST_PLACES]
    ]
