"""Seeded actors: random mixes of state, sharing, impure methods, deaths and damage.

    python -m tests.support.generated FIRST STOP

runs those seeds and counts how they ended. An impure method asks the `WORLD`, which gives a live
call what it gives the undisturbed run, and a replay something else. A noisy one gives other bits in
every run. In some cases a seeded share of the calls is dear, and has its state copied to a real
fast tier, which is then cut off in a copy, damaged or lost. At the end the walker compares the
actor with one that was not disturbed.
"""

import collections
import copy
import dataclasses
import importlib
import math
import random
import shutil
import sys
import tempfile
import threading
from contextlib import suppress
from pathlib import Path
from unittest.mock import patch

import numpy
import torch

import raykeep
from raykeep.actor.checking import fingerprinter
from raykeep.actor.saving.copier import Copier
from raykeep.errors import Diverged
from raykeep.fast_tier import client
from raykeep.fast_tier.client import TierSettings
from raykeep.state.capture import Unsaveable
from raykeep.store.folder import RunFolder
from raykeep.util import lock
from tests.support.copies import damage, killed_in_a_copy
from tests.support.fresh import FreshJob
from tests.support.in_process import Admitted, Killed, torn_append
from tests.support.oracle import differences
from tests.support.tiers import NO_HEADROOM

STEPS, CALLS, AWKWARD = 5, 2, "tests.support.awkward"
KINDS = "list", "dict", "box", "deque", "tensor", "array", "view", "old"


class World:
    def __init__(self):
        self.is_replay, self.folder = False, None
        self.kernels = torch.Generator().manual_seed(0)  # which no recovery sets back
        self.failed, self.pushes = set(), collections.Counter()

    def read(self, n):
        return random.SystemRandom().random() if self.is_replay else random.Random(n).random()

    def noise(self, shape, size):
        return 1 + size * torch.randn(shape, generator=self.kernels)

    def push(self, n):
        assert not self.is_replay, "once has called its function in a replay"
        self.pushes[n] += 1
        return random.Random(-n).random()


WORLD = World()


@dataclasses.dataclass(eq=False)
class Box:
    inside: object
    count: int = 0


class Cursor:
    def __init__(self):
        self.at, self.lock = 0, threading.Lock()

    def state_dict(self):
        return {"at": self.at}

    def load_state_dict(self, state):
        self.at = state["at"]


class CountingCursor(Cursor):
    def __init__(self):
        super().__init__()
        self.wraps = 0

    def advance(self):
        self.at, self.wraps = self.at + 1, self.wraps + 2


class Native:
    """As a type from C: it cannot be pickled."""

    def __init__(self, total=0):
        self.total = total

    def __reduce__(self):
        raise TypeError("native")


raykeep.register_type(Native, save=lambda native: native.total, load=Native)


def random_graph(draw, made, depth=0):
    """Containers, objects, tensors and views, of which some are reached in several ways."""
    kind = draw.choice(KINDS[4 * (depth > 2) :])
    arrays = [each for each in made if isinstance(each, torch.Tensor | numpy.ndarray)]
    if kind == "old" and made:
        return draw.choice(made)
    if kind == "view" and arrays:
        base = draw.choice(arrays)
        part = base[len(base) // 3 :]
        other = part.numpy() if torch.is_tensor(part) else torch.from_numpy(part)
        value = draw.choice([part, other])
    elif kind in ("list", "dict", "box", "deque"):
        members = [random_graph(draw, made, depth + 1) for _ in range(draw.randint(1, 3))]
        value = {
            "list": lambda: members,
            "dict": lambda: {f"k{n}": each for n, each in enumerate(members)},
            "box": lambda: Box(members),
            "deque": lambda: collections.deque(members, maxlen=6),
        }[kind]()
    else:
        size = draw.choice([3, 40, 20_000])
        value = torch.zeros(size) if kind == "tensor" else numpy.zeros(size)
    made.append(value)
    return value


def everything_in(value, found):
    if not any(value is each for each in found):
        if not isinstance(value, int):
            found.append(value)
        members = value.inside if isinstance(value, Box) else value
        if isinstance(members, list | dict | collections.deque):
            for each in members.values() if isinstance(members, dict) else members:
                everything_in(each, found)
    return found


def touch(value, n):
    if isinstance(value, Box):
        value.count += n
    elif isinstance(value, dict):
        value[n] = n
    elif isinstance(value, list | collections.deque):
        value.append(n)
    else:
        value += n


def described(value):
    if isinstance(value, torch.Tensor | numpy.ndarray):
        return float(value.sum())
    return value.count if isinstance(value, Box) else len(value)


class Features:
    """Each has up to three parts: `build_x` in `__init__`, `step_x` in a call, `look_x` last."""

    def build_graph(self, draw):
        self.graph = [random_graph(draw, made := []), random_graph(draw, made)]
        self.outside = draw.sample(made, 1)  # transient, and so a second holder

    def step_graph(self, n):
        draw, made = random.Random(n), everything_in(self.graph, [])[1:]
        self.graph.append(random_graph(draw, made, depth=2))
        for each in (draw.choice(made), *self.outside):
            touch(each, n)

    def look_graph(self):
        return [described(each) for each in everything_in([*self.graph, *self.outside], [])]

    def build_model(self, draw):
        self.model = torch.nn.Sequential(
            torch.nn.Linear(3, 4), torch.nn.Dropout(), torch.nn.Linear(4, 1)
        )
        self.optimizer = draw.choice([torch.optim.Adam, torch.optim.SGD])(
            self.model.parameters(), 0.01
        )
        self.late = draw.randrange(STEPS * CALLS)
        self.sizes = sizes = []
        self.model.register_forward_hook(lambda _, __, out: sizes.append(len(out)))

    def step_model(self, n):
        if n == self.late:
            self.handle = self.model[0].register_forward_hook(lambda _, __, out: 2 * out)
            self.model._scale, self.optimizer.extra = 3.0, [n]
            self.ema = copy.deepcopy(self.model[2])
            self.schedule = torch.optim.lr_scheduler.ExponentialLR(self.optimizer, 0.5)
        if n == self.late + 4:
            self.handle.remove()
        self.optimizer.zero_grad()
        (
            self.model(torch.rand(n + 2, 3)).square().mean() * getattr(self.model, "_scale", 1)
        ).backward()
        self.optimizer.step()
        if n >= self.late:
            self.schedule.step()
            self.optimizer.extra.append(n)

    def look_model(self):
        weights = [*self.model.parameters(), *self.ema.parameters()]
        return [each.tolist() for each in weights], self.sizes, self.optimizer.extra

    def build_loader(self, draw):
        self.generator = draw.choice(
            [torch.Generator().manual_seed(1), random.Random(1), numpy.random.default_rng(1)]
        )
        self.loader, self.drawn = {"rng": self.generator}, []

    def step_loader(self, n):
        rng = self.loader["rng"]
        is_torch = isinstance(rng, torch.Generator)
        self.drawn.append(torch.rand((), generator=rng).item() if is_torch else rng.random())

    def look_loader(self):
        return self.drawn

    def build_memmap(self, draw):
        self.mapped = numpy.memmap(WORLD.folder / "map", numpy.int64, "w+", shape=(8,))
        self.window = self.mapped[2:]

    def step_memmap(self, n):
        self.window[n % 3] += n
        self.mapped.flush()

    def look_memmap(self):
        return numpy.fromfile(WORLD.folder / "map", numpy.int64).tolist()

    def build_stateful(self, draw):
        self.parts = {"cursor": CountingCursor(), "native": Native(), "engine": threading.Lock()}

    def step_stateful(self, n):
        with self.parts["engine"], self.parts["cursor"].lock:
            self.parts["cursor"].advance()
            self.parts["native"].total += n

    def look_stateful(self):
        return self.parts["cursor"].at, self.parts["cursor"].wraps, self.parts["native"].total

    def build_ids(self, draw):
        self.sessions = {f"old {n}": [n] for n in range(draw.choice([0, 300]))}

    def step_ids(self, n):
        self.sessions[f"{WORLD.read(n)}"] = [n]
        if n:
            self.sessions[f"{random.Random(n // 2).random()}"].append(n)

    def look_ids(self):
        return self.sessions

    def build_timers(self, draw):
        self.times, self.clock = [0.0] * draw.choice([0, 2000]), Box(None)

    def step_timers(self, n):
        self.times += [WORLD.read(n)] * (1 + int(3 * WORLD.read(-n)) * (len(self.times) < 100))
        self.clock.inside = {"last": WORLD.read(n)}

    def look_timers(self):
        return self.times, self.clock.inside

    def build_impure(self, draw):
        self.noise = torch.ones(size := draw.choice([2, 1000, 400_000]))
        self.where = slice(None) if size > 1000 else draw.randrange(size)
        self.from_call = draw.randrange(STEPS * CALLS)

    def step_impure(self, n):
        if n >= self.from_call:
            self.noise[self.where] += WORLD.read(n) + 5 * WORLD.is_replay

    def look_impure(self):
        return self.noise.sum().item()

    def build_once(self, draw):
        self.pushed = torch.zeros(2)

    def step_once(self, n):
        self.pushed += raykeep.once(WORLD.push, n)

    def look_once(self):
        return self.pushed.tolist()

    def build_few(self, draw):
        self.rows = torch.zeros(20_000, 32, dtype=draw.choice([torch.float32, torch.bfloat16]))
        self.wrong = draw.randrange(STEPS * CALLS), draw.sample(range(20_000), draw.choice([1, 9]))
        self.is_random = draw.random() < 0.5

    def step_few(self, n):
        self.rows += 1
        if n == self.wrong[0] and WORLD.is_replay:
            self.rows[self.wrong[1], 5] += 4 + self.is_random * 8 * WORLD.read(n)

    def look_few(self):
        return self.rows.unique().tolist()

    def build_noisy(self, draw):
        self.noisy = torch.ones(draw.choice([40, 500, 300_000]))
        self.noise_size = draw.choice([1e-5, 1e-3, 5e-3])

    def step_noisy(self, n):
        self.noisy += 0.1 * (n + 1) * WORLD.noise(self.noisy.shape, self.noise_size)

    def look_noisy(self):
        return (self.noisy - 6.5).abs().max().item() < 0.09  # less than any call adds

    def build_gone(self, draw):
        self.needs_file = draw.randrange(STEPS * CALLS)

    def step_gone(self, n):
        if n == self.needs_file and WORLD.is_replay:
            raise FileNotFoundError("the batch has been cleared")

    def build_awkward(self, draw):
        kinds = importlib.import_module(AWKWARD).KEPT
        names = draw.sample(sorted(kinds.keys() - {"ProcessThings"}), 3)
        self.awkward, self.shown = [kinds[name]() for name in names], []

    def step_awkward(self, n):
        self.shown.append(repr([(type(each).__name__, each.step()) for each in self.awkward]))

    def look_awkward(self):
        return self.shown

    def build_unsaveable(self, draw):
        self.holder, self.opens_at = {"stream": None}, draw.randrange(STEPS * CALLS)

    def step_unsaveable(self, n):
        if n == self.opens_at:
            self.holder["stream"] = (each for each in range(3))


FEATURES = [name[6:] for name in vars(Features) if name.startswith("build_")]
RARE = {"impure": 0.2, "few": 0.2, "gone": 0.1, "unsaveable": 0.05}


class Generated(Features, raykeep.KeptActor):
    transient = ("outside", "loader", "parts.engine", "adapters")

    def __init__(self, seed):
        super().__init__()
        draw = random.Random(seed)
        random.seed(seed)
        torch.manual_seed(seed)
        self.features = [name for name in FEATURES if draw.random() < RARE.get(name, 0.4)]
        self.fails_at, self.adapters, self.used = draw.randrange(2 * STEPS * CALLS), {}, []
        for name in self.features:
            getattr(self, f"build_{name}")(draw)

    def step(self, n):
        if n == self.fails_at and n not in WORLD.failed and not WORLD.is_replay:
            WORLD.failed.add(n)
            raise MemoryError
        self.used.append(sorted(self.adapters.items()))
        for name in self.features:
            getattr(self, f"step_{name}")(n)

    @raykeep.latest(key="name")
    def choose(self, name, value):
        self.adapters[name] = value

    @raykeep.readonly
    def look(self):
        looks = (getattr(self, f"look_{name}", list) for name in self.features)
        return self.used, dict(zip(self.features, (look() for look in looks), strict=True))


class GeneratedModule(Generated, torch.nn.Module):
    pass


def edited(cls):
    """The same behaviour from other code, which also makes the stream transient."""

    class Edited(cls):
        transient = ("holder.stream",)

        def step(self, n):
            super().step(n)

    return Edited


def flip_a_bit(draw, paths):
    if paths := sorted(path for path in paths if path.stat().st_size):
        data = bytearray((path := draw.choice(paths)).read_bytes())
        data[draw.randrange(len(data))] ^= 1 << draw.randrange(8)
        path.unlink()  # it may be linked
        path.write_bytes(data)


class _JobKilled(Exception):
    pass


def calls_of(step):
    for n in range(CALLS * step, CALLS * (step + 1)):
        yield "choose", "ab"[n % 3 > 0], n
        yield "step", n


def undisturbed(cls, seed):
    sys.modules.pop(AWKWARD, None)
    actor = cls(seed)
    for method, *args in (call for step in range(STEPS) for call in calls_of(step)):
        try:
            getattr(actor, method)(*args)
        except MemoryError:
            getattr(actor, method)(*args)
    return actor, copy.deepcopy(actor.look())


class Case:
    def __init__(self, seed, folder):
        self.seed, self.run, self.draw = seed, folder / "run", random.Random(-seed)
        self.cls = self.draw.choice([Generated, Generated, GeneratedModule])
        self.ends, self.faults_left, self.may_damage = collections.Counter(), 5, True
        self.dear = self.draw.choice([0.0, 0.5, 1.0])  # the share of its calls
        self.supervisor = folder / "supervisor"
        WORLD.__init__()
        WORLD.folder = folder

    def play(self):
        """Returns how often each kind of recovery happened. Raises if the end is wrong."""
        supervisor = lock.acquire(self.supervisor, 1)
        try:
            with (
                patch.object(Copier, "_is_dear", lambda *_: self.draw.random() < self.dear),
                patch.object(fingerprinter, "_MOST_CREDIT", math.inf),  # however slow the machine
                patch.object(Admitted, "monitor", self.draw.choice([None, None, NO_HEADROOM])),
            ):
                return self._launches(TierSettings(supervisor_lock=self.supervisor))
        finally:
            client.end(RunFolder(self.run))
            supervisor.release()

    def _launches(self, tier):
        plain, expected = undisturbed(self.cls, self.seed)
        WORLD.failed.clear()
        for _ in range(12):
            try:
                with FreshJob(
                    self.run, [AWKWARD], self.cls, self.seed, on_work=self._set_mode, tier=tier
                ) as job:
                    found, actor = self._launch(job), job.actor
            except Diverged as error:
                if not self._names_its_cause(str(error)):
                    raise
                self.ends["went back"] += 1
            except Unsaveable as error:
                if "holder.stream" not in str(error):
                    raise
                self.ends["refused"] += 1
                self.cls = edited(self.cls)
            except _JobKilled:
                self.ends["job killed"] += 1
            else:
                wrong = [name for name, each in expected[1].items() if found[1][name] != each]
                assert found == expected, f"it ends with another {wrong or 'used'}"
                plain.__class__ = type(actor)  # which may have been edited
                differing = differences(actor, plain)
                assert set(differing) <= {"noisy"}, f"the walker finds another {differing}"
                return self.ends
        raise AssertionError("the run cannot be finished")

    def _names_its_cause(self, message):
        causes = "noise differs", "rows differs", "noise, rows", "the batch has been cleared"
        return any(each in message for each in causes) or not self.may_damage

    @staticmethod
    def _set_mode(is_recovery):
        WORLD.is_replay = is_recovery

    def _launch(self, job):
        first = job.begin()
        if job.resumed:
            self.ends[f"resume: {job.resumed.check}"] += 1
        for step in range(first, STEPS):
            for call in calls_of(step):
                self._maybe_a_fault(job)
                with suppress(MemoryError):
                    self._call(job, *call)
                    continue
                self._call(job, *call)
            with patch.object(
                job.committer, "_snapshot_is_due", lambda _: self.draw.random() < 0.15
            ):
                job.commit(step)
            if self.draw.random() < 0.25:
                job.committer.end_on_a_snapshot()
        self._maybe_a_fault(job)
        self.ends.update(f"recovery: {check}" for check, _ in job.recoveries)
        for words in ("from the fast tier", "passed over the fast tier"):
            self.ends[words] += sum(words in text for _, text in job.recoveries)
        assert not [text for _, text in job.recoveries if "no step lost" not in text], (
            job.recoveries
        )
        return job.call("look")

    def _call(self, job, method, *args):
        header = job.header(method)
        if self._is_time(0.08):
            with suppress(Killed), torn_append(after=self.draw.randrange(2)):
                job.call(method, *args, header=header)
            job.kill()
        elif self.dear and method == "step" and self._is_time(0.1):
            try:
                with killed_in_a_copy(after=self.draw.randrange(4)):
                    job.call(method, *args, header=header)
                return
            except Killed:
                self.ends["killed in a copy"] += 1
                job.kill()
        job.call(method, *args, header=header)

    def _is_time(self, chance):
        is_time = self.faults_left > 0 and self.draw.random() < chance
        self.faults_left -= is_time
        return is_time

    def _maybe_a_fault(self, job):
        if self.draw.random() < 0.15:
            job.actors.save(job.actors.names)
        if not self._is_time(0.15):
            return
        if self.may_damage and self.draw.random() < 0.25:
            self.may_damage = False
            pattern = self.draw.choice(["mark", "actors/*/journal/*", "actors/*/checkpoints/*/*"])
            newest = max((path.parent for path in self.run.glob(pattern)), default=None)
            if len(list(self.run.glob("snapshots/*"))) > 1 or "checkpoints" not in pattern:
                flip_a_bit(self.draw, (p for p in self.run.glob(pattern) if p.parent == newest))
        if self.dear and (chance := self.draw.random()) < 0.4:
            self.ends["tier lost" if chance < 0.2 else "tier damaged"] += 1
            client.end(job.folder) if chance < 0.2 else damage(job.folder, self.draw.choice)
        if self.draw.random() < 0.7:
            job.kill()
            return
        if self.draw.random() < 0.3:
            self.cls = edited(self.cls)
        raise _JobKilled


def play(seed):
    folder = Path(tempfile.mkdtemp())
    try:
        return Case(seed, folder).play()
    finally:
        shutil.rmtree(folder)


if __name__ == "__main__":
    from tests.support import generated  # so that the classes are pickled by name

    torch.set_num_threads(1)
    ends, wrong = collections.Counter(), []
    for seed in range(*map(int, sys.argv[1:3])):
        try:
            ends += generated.play(seed) + collections.Counter(equal=1)
        except Exception as error:
            wrong.append(seed)
            print(f"seed {seed}: {error!r:.300}")
    print(dict(ends), "wrong:", wrong)
    sys.exit(bool(wrong))
