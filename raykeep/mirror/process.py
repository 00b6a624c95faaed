"""Runs the uploads in a process of their own, so that no store can hold up or crash the driver."""

import os
import pickle
import signal
import subprocess
import sys
import time

from raykeep import timeouts
from raykeep.errors import RaykeepError
from raykeep.events.sidecar import start_helper
from raykeep.mirror.screen import HoldsSecret
from raykeep.mirror.upload import Foreign, Job, Pruned, Uploader
from raykeep.redaction import known
from raykeep.util.log import ignored, ignoring
from raykeep.util.periodic import Periodic

_CPU_SHARE = 0.005  # of the machine's cores, over an upload and the pause after it
_CPU_CREDIT = 1.0  # seconds, so that a small run's first uploads need no pause
_POLL_SECONDS, _LONGEST_BACK_OFF = 0.5, 30.0
_LAST_TRIES = 3
_SLOW_SECONDS = 1800.0  # for one upload
_BYTES_A_TIMEOUT = 64 << 20
_FINISH = signal.SIGRTMIN  # which the process has blocked, and so sees as pending


class MirrorProcess:
    """The driver's end. Start it once the run is restored, when its history is settled."""

    def __init__(self, job: Job) -> None:
        self._job = job
        self._process = self._start()
        self._has_died = False
        self._watch = Periodic("watching the mirror", 2.0, self._restart_if_dead)
        self._watch.start()

    def _start(self) -> subprocess.Popen[bytes]:
        return start_helper(__name__, pickle.dumps(self._job), _FINISH)

    def _restart_if_dead(self) -> None:
        if (code := self._process.poll()) is not None:
            if not self._has_died:
                self._job.warn(
                    f"has lost its process, with exit status {code}; it is started again"
                )
            self._has_died, self._process = True, self._start()

    def finish(self) -> None:
        """Have it upload the last snapshot and end. It gives up if the store fails or is silent."""
        self._watch.stop(timeout=None)
        self._restart_if_dead()
        self._process.send_signal(_FINISH)

    def is_running(self) -> bool:
        return self._process.poll() is None

    def close(self) -> None:
        self._watch.stop(timeout=None)
        self._process.kill()
        with ignoring(subprocess.TimeoutExpired):  # it is on a mount that has gone
            self._process.wait(2.0)


class _Loop:
    def __init__(self, job: Job) -> None:
        self._job = job
        self._uploader = Uploader(job)
        # Only a whole piece shows progress, and those in flight share one link.
        times = max(self._uploader.bytes_at_once // _BYTES_A_TIMEOUT, 1)
        self._timeout = timeouts.current.mirror * times
        self._began: float | None = None  # the upload that is under way
        self._trouble = ""  # of the kind that was last reported
        self._has_been_slow = False

    def run(self) -> None:
        Periodic("watching the upload", _POLL_SECONDS, self._watch).start()
        share = _CPU_SHARE * len(os.sched_getaffinity(0))
        due, paid_at, failures = 0.0, 0.0, 0
        while _FINISH not in signal.sigpending():
            if time.monotonic() >= due:
                began, cpu_began = time.monotonic(), time.process_time()
                failures = 0 if self._try() else failures + 1
                paid_at = max(paid_at, began) + (time.process_time() - cpu_began) / share
                pause = min(_POLL_SECONDS * 2.0 ** min(failures, 9), _LONGEST_BACK_OFF)
                due = max(paid_at - _CPU_CREDIT / share, time.monotonic() + pause)
            time.sleep(0.1)
        any(self._try() or self._trouble in ("foreign", "secret") for _ in range(_LAST_TRIES))

    def _try(self) -> bool:
        try:
            if self._uploader.is_behind():
                self._uploader.progress_at = self._began = time.monotonic()
                before = set(self._uploader.left_out)
                self._uploader.sync()
                for step in self._uploader.left_out.keys() - before:
                    why = self._uploader.left_out[step]
                    self._job.warn(f"lacks the kept snapshot of step {step}: {why}")
        except Pruned as error:  # so a newer one is whole
            ignored(error)
            return self._try()
        except Foreign as error:
            self._report("foreign", f"is not written: {error}")
            return False
        except HoldsSecret as error:
            self._report("secret", f"lacks the newest snapshot: {error}")
            return False
        except Exception as error:  # pyarrow's have no one base
            reason = self._job.address.explain(error)
            self._report("failing", f"cannot be written, and the run goes on without: {reason}")
            return False
        finally:
            self._began = None
        if self._trouble:
            self._trouble = ""
            self._job.warn("is written again")
        return True

    def _report(self, kind: str, text: str) -> None:
        with ignoring(OSError, RaykeepError):
            if self._uploader.state.error != text:
                self._uploader.record(error=text)
        if kind != self._trouble:
            self._trouble = kind
            self._job.warn(text)

    def _watch(self) -> None:
        if os.getppid() != self._job.driver:
            os._exit(0)
        began, now = self._began, time.monotonic()
        if began is not None and now - self._uploader.progress_at > self._timeout:
            self._report("failing", f"has not answered for {self._timeout:g} s; the run goes on")
            if _FINISH in signal.sigpending():
                os._exit(1)
        elif began is not None and now - began > _SLOW_SECONDS and not self._has_been_slow:
            self._has_been_slow = True
            self._job.warn(f"is slow: an upload has taken over {_SLOW_SECONDS / 60:g} minutes")


def main() -> None:
    job: Job = pickle.load(sys.stdin.buffer)
    known.adopt(job.secrets)
    with ignoring(OSError):  # so that it does not interrupt a computation to wake
        os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
    # Arrow's default pool holds on to freed buffers, beyond the budget.
    os.environ.setdefault("ARROW_DEFAULT_MEMORY_POOL", "system")
    _Loop(job).run()
    os._exit(0)


if __name__ == "__main__":
    main()
