"""Real signals at chosen points. A test arms a point; the process that reaches it kills itself."""

import functools
import os
import signal
import subprocess
import time
from pathlib import Path


class Faults:
    def __init__(self, folder):
        self.folder = Path(folder)
        self.folder.mkdir(exist_ok=True)

    def of(self, rank):
        """Points that only this rank reaches."""
        return Faults(self.folder / f"rank-{rank}")

    def arm(self, point, times=1, sig=signal.SIGKILL):
        for n in range(times):
            (self.folder / f"{point}.{n}").write_text(str(int(sig)))

    def aim(self, point, run_dir, actor):
        """The process that reaches the point kills that actor, and goes on once it is dead."""
        (self.folder / f"{point}.0").write_text(f"{int(signal.SIGKILL)}\n{run_dir}\n{actor}")

    def note(self, name, *values):
        """Adds a line to that file, from any process."""
        with (self.folder / name).open("a") as file:
            file.write(" ".join(map(str, values)) + "\n")

    def armed(self):
        return sorted(path.name for path in self.folder.rglob("*.[0-9]*"))

    def trip(self, point):
        # Each call passes several points, and a glob would compile a new pattern at each.
        for path in [self.folder / n for n in os.listdir(self.folder) if n.startswith(f"{point}.")]:
            sig, *victim = path.read_text().splitlines()
            path.unlink()
            if victim:
                from tests.support.runs import kill_actor

                kill_actor(Path(victim[0]), victim[1])
                continue
            sig = int(sig)
            os.kill(os.getpid(), sig)
            time.sleep(0 if sig == signal.SIGSTOP else 60)

    def make_dear(self):
        """Has the state copied after the running call. In a hooked process no other is dear."""
        from raykeep.actor.saving.copier import Copier

        Copier.next_is_dear = True

    def hook(self):
        """Adds points inside raykeep, in the calling process."""
        from raykeep.actor.recovery import replayer
        from raykeep.actor.running import executor
        from raykeep.actor.saving import arena, checkpointer, copier, retention
        from raykeep.calls.messages import Outcome
        from raykeep.checkpoint import reader, shard_file
        from raykeep.replay import writer
        from raykeep.store import journal

        if getattr(journal, "hooked", False):
            return
        journal.hooked = True

        def call(_, header, *rest, **options):
            return f"{header.method}-{header.number}"

        def record(_, record, *rest):
            return f"{record.type}-{record.method}-{record.header and record.header.number}"

        def is_dear(*_):
            was, copier.Copier.next_is_dear = copier.Copier.next_is_dear, False
            return was

        copier.Copier.next_is_dear, copier.Copier._is_dear = False, is_dear
        copier.Copier._has_many_calls = lambda _: False
        self._around(arena.Draft, "_write", lambda *a: "copy-write")
        self._around(executor.CallExecutor, "run", call)
        self._around(writer.JournalWriter, "append", record)
        self._around(replayer.CallReplayer, "replay", lambda *a, **_: "replay-" + record(*a))
        self._around(shard_file.OutputFile, "write", lambda *a: "shard-write")
        self._around(checkpointer.Checkpointer, "_commit", lambda *a: "commit")
        self._around(retention, "_remove_checkpoint", lambda *a: "discard")
        self._around(reader.Checkpoint, "_read_piece", lambda _, r, *a: f"read-{r.key}")
        self._around(journal.Journal, "start_segment", lambda *a: "segment")
        self._around(Outcome, "for_ray", lambda *a: "reply")

    def _around(self, owner, name, point_of):
        real = getattr(owner, name)

        @functools.wraps(real)
        def wrapped(*args, **kwargs):
            point = point_of(*args, **kwargs)
            self.trip(f"before-{point}")
            result = real(*args, **kwargs)
            self.trip(f"after-{point}")
            return result

        setattr(owner, name, wrapped)


def wait_for(condition, what, timeout=120):
    deadline, pause = time.monotonic() + timeout, 0.01
    while not (value := condition()):
        assert time.monotonic() < deadline, f"timed out waiting for {what}"
        time.sleep(pause := min(1.1 * pause, 0.1))
    return value


def hold_saves(folder):
    """Has this process's saves touch `folder/saving`, and then wait for `folder/go`."""
    from raykeep.checkpoint.commit import Draft

    write = Draft.write

    def held(*args, **kwargs):
        (folder / "saving").touch()
        wait_for((folder / "go").exists, "the test")
        return write(*args, **kwargs)

    Draft.write = held


def on_small_disk(folder, size):
    """A command prefix under which `folder` is a private tmpfs."""
    import pytest

    mount = f'mount -t tmpfs -o size={size} tmpfs "$0" && exec "$@"'
    prefix = ["unshare", "--map-root-user", "--mount", "sh", "-c", mount, str(folder)]
    if subprocess.call([*prefix, "true"]):
        pytest.skip("needs a mount namespace")
    return prefix
