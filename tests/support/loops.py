"""Scripts whose loops carry state. Each takes a run, and gives each step's result to `see`."""

import collections
import concurrent.futures
import contextlib
import csv
import dataclasses
import functools
import io
import itertools
import logging
import queue
import random
import threading
import time
import weakref

import numpy
import torch
from torch.utils.data import DataLoader
from tqdm import tqdm

STEPS = 10
KEPT, REFUSED = {}, {}


def kept(script):
    KEPT[script.__name__] = script
    return script


def refused(pattern):
    return lambda script: REFUSED.setdefault(script.__name__, (script, pattern))


def loader(**options):
    return DataLoader(range(40), 2, shuffle=True, **options)


def numbers(data):
    while True:
        yield from random.sample(data, len(data))


@kept
def best_and_patience(run, see):
    best, patience, baseline = 9.0, 0, 0.0
    for step in run.steps(STEPS):
        loss = random.random()
        if loss < best:
            best, patience, best_step = loss, 0, step
        else:
            patience += 1
        baseline = 0.5 * baseline + 0.5 * loss
        see(best, patience, baseline)
    return best_step, loss


@kept
def the_last_entry_of_an_earlier_step(run, see):
    sums, evens, before = [0], [], [0]
    for step in run.steps(STEPS):
        sums.append(step and sums[-1] + step)
        if step % 2 == 0:
            evens.append(step)
        see(sums[-1], evens[-1], before[-1])
        before.append(step)


@kept
def left_by_an_error(run, see):
    caught = suppressed = None
    for step in run.steps(STEPS):
        with contextlib.suppress(ZeroDivisionError):
            suppressed = step / (step % 3 == 0)
        try:
            with contextlib.nullcontext():
                caught = {"at": [step / (step % 3 == 0)]}
        except ZeroDivisionError:
            see(caught, suppressed)
        see(step)


@kept
def first_set_late(run, see):
    for step in run.steps(STEPS):
        if step == 7:
            late = [random.random()]
        see(late[0] if step >= 7 else None)


@dataclasses.dataclass
class Stats:
    best: float = 9.0
    recent: collections.deque = dataclasses.field(
        default_factory=lambda: collections.deque(maxlen=3)
    )


class Trainer:
    __slots__ = ("__dict__", "count")

    def __init__(self, run):
        self.run, self.stats, self.count, self.lock = run, Stats(), 0, threading.Lock()
        self.prompts, self.ids = iter(list(range(50))), itertools.count(5, 2)

    def train(self):
        self.count += 1
        self.stats.best = min(self.stats.best, random.random())
        self.stats.recent.append(next(self.prompts))
        self.last = Stats(self.count) if self.count % 4 == 1 else self.last
        return self.count, repr(self.stats), next(self.ids), self.last.best

    def fit(self, see):
        for _ in self.run.steps(STEPS):
            see(self.train())


@kept
def in_a_method(run, see):
    Trainer(run).fit(see)


@kept
def closures_defaults_and_class_attributes(run, see):
    def counter():
        count = 0

        def tick(seen=[]):  # noqa: B006
            nonlocal count
            count += 1
            seen.append(count)
            return sum(seen)

        return tick

    class Schedule:
        calls = 0

        def __call__(self):
            Schedule.calls += 1
            return self.calls

    def add(amount):
        nonlocal total
        total += amount

    tick, schedule, total, newest = counter(), Schedule(), 0, None
    later = functools.partial(add, 3)
    for step in run.steps(STEPS):
        later()
        see(tick(), schedule(), total, isinstance(newest, Schedule))
        newest = Schedule() if step == 1 else newest


MODULE = """
import random
calls, history = 0, {"loss": []}
def helper():
    global calls
    calls += 1
    return calls
best, data = 9.0, (n * n for n in range(99))
for step in run.steps(10):
    batch = [random.random() for _ in range(3)]
    best = min(best, *batch)
    history["loss"].append(best)
    see(best, helper(), next(data), len(history["loss"]))
"""


@kept
def at_module_level(run, see):
    exec(MODULE, {"__name__": "__main__", "run": run, "see": see})


@kept
def a_global_of_another_module(run, see):
    helpers = type(io)("helpers_of_the_script")
    exec("seen = 0\ndef tick():\n    global seen\n    seen += 1", vars(helpers))
    for _ in run.steps(STEPS):
        helpers.tick()
        see(helpers.seen)


@kept
def random_generators(run, see):
    python, new, old = random.Random(0), numpy.random.default_rng(0), numpy.random.RandomState(0)
    generator, draw = torch.Generator().manual_seed(0), random.Random(1).random
    for _ in run.steps(STEPS):
        see(python.random(), new.random(), old.rand(), torch.rand(1, generator=generator), draw())


@kept
def iterators(run, see):
    items, counts, cycle = iter([*range(30)]), iter(range(5, 99, 3)), itertools.cycle("abc")
    batches, shuffled, keys = iter(loader()), numbers([1, 2, 3]), iter(dict.fromkeys(range(30)))
    pairs = enumerate(iter(range(30)))
    for _ in run.steps(STEPS):
        see(next(items), next(counts), next(cycle), next(keys), next(pairs), random.random())
        see(next(batches), list(itertools.islice(shuffled, 2)), torch.rand(1))


@kept
def a_list_iterator_that_is_begun_again(run, see):
    data = [1, 2, 3]
    items = iter(data)
    for _ in run.steps(STEPS):
        try:
            item = next(items)
        except StopIteration:
            random.shuffle(data)
            items = iter(data)
            item = next(items)
        see(item)


@kept
def open_files(run, see):
    path = run.path.parent / "lines"
    path.write_text("".join(f"é{n},x\n" for n in range(3000)))
    with (
        path.open() as text,
        path.open("rb") as binary,
        path.open() as table,
        path.open() as headed,
    ):
        rows = csv.reader(table)
        next(headed)
        for _ in run.steps(STEPS):
            see(next(text), text.readline(), next(binary), next(rows), next(headed))


@kept
def zipped(run, see):
    for step, batch, n in zip(run.steps(STEPS), loader(), range(99), strict=False):
        see(step, batch, n, torch.rand(1))


@kept
def zipped_with_the_steps_last(run, see):
    for batch, step in zip(loader(), run.steps(STEPS), strict=False):
        see(step, batch, torch.rand(1))


@kept
def zipped_and_also_read(run, see):
    items = iter([*range(99)])
    for _, item in zip(run.steps(STEPS), items, strict=False):
        see(item, next(items))


class Cursor:
    at = 0

    def __iter__(self):
        return self

    def __next__(self):
        self.at += 1
        return self.at


@kept
def zipped_with_objects_of_the_script(run, see):
    cursor = Cursor()
    for step, one, other in zip(run.steps(STEPS), cursor, Cursor(), strict=False):
        cursor.at += step
        see(one, other)


@kept
def enumerated_in_a_progress_bar(run, see):
    for n, (step, letter) in enumerate(
        zip(tqdm(run.steps(STEPS), file=io.StringIO()), "abcdefghijk", strict=False), 1
    ):
        see(n, step, letter)


@kept
def enumerated_epochs(run, see):
    for n, (epoch, batch) in enumerate(run.epochs(DataLoader(range(10), 2, shuffle=True), 2)):
        see(n, epoch, batch)


@kept
def in_a_comprehension(run, see):
    total, draws = 0, random.Random(0)
    [see(total := total + draws.random()) for _ in run.steps(STEPS)]


@kept
def driven_by_next(run, see):
    steps, total = run.steps(STEPS), 0
    while (step := next(steps, None)) is not None:
        total += step
        see(total)


@kept
def driven_by_a_helper(run, see):
    def advance(steps):
        return next(steps, None)

    steps, total = run.steps(STEPS), 0
    step = advance(steps)
    while step is not None:
        total += step
        see(total)
        step = advance(steps)


class Counting:
    def __init__(self, run):
        self.steps, self.asked = run.steps(STEPS), 0

    def __iter__(self):
        return self

    def __next__(self):
        self.asked += 1
        asked = self.asked
        return next(self.steps), asked


@kept
def in_a_wrapping_iterator(run, see):
    for n, (step, asked) in enumerate(Counting(run)):
        see(n, step, asked)


@kept
def in_a_wrapping_generator(run, see):
    def batches():
        total = 0
        for step in run.steps(STEPS):
            total += step
            yield total
            yield -total

    total = 1
    for n, batch in enumerate(batches()):
        total += abs(batch)
        see(n, batch, total)


def train(model, optimizer):
    loss = (model(torch.rand(4, 3)) - 1).square().mean()
    loss.backward()
    if random.random() < 0.6:
        optimizer.step()
        optimizer.zero_grad()
    return loss


@kept
def a_model_in_the_driver(run, see):
    model = torch.nn.Sequential(torch.nn.Linear(3, 4), torch.nn.BatchNorm1d(4))
    optimizer = torch.optim.Adam(model.parameters(), 0.1)
    schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: 0.9**step)
    average, table = torch.zeros(4), numpy.zeros(3)
    optimizer.step()
    for step in run.steps(STEPS):
        see(train(model, optimizer).item(), model[1].running_mean, average, table)
        schedule.step()
        average.data.lerp_(model[0].bias.data, 0.5)
        table[step % 3] += step


@kept
def a_kept_model_with_a_plain_optimizer(run, see):
    model = run.keep("model", torch.nn.Linear(3, 4))
    optimizer = torch.optim.Adam(model.parameters(), 0.1)
    for _ in run.steps(STEPS):
        see(train(model, optimizer).item())


@kept
def aliases(run, see):
    one, other, cache = [0], [0], collections.OrderedDict(a=1, b=2)
    current, both, made, same, weak = one, {"one": one}, None, None, None
    for step in run.steps(STEPS):
        current.append(step)
        current = other if current is one else one
        if made is None:
            made = same = []
        made.append(step)
        weak = weak if step else weakref.ref(cache)
        cache.move_to_end(next(iter(cache)))
        see(both, other, len(same), list(weak()))


class Buffer:
    def __init__(self):
        self.items = []

    def state_dict(self):
        return {"items": self.items}

    def load_state_dict(self, state):
        self.items = state["items"]


@kept
def aliases_of_kept_objects(run, see):
    buffer, held = run.keep("buffer", Buffer()), run.hold("held", {"rows": []})
    items, value, rows = buffer.items, held.value, held.value["rows"]
    stats, swapped = run.hold("stats", Stats()).value, run.hold("swapped", [])
    for step in run.steps(STEPS):
        items.append({"step": step})
        rows.append(step)
        value[step] = step
        stats.best -= 1
        if step % 3 == 0:
            del items[0]
            current = swapped.value = [step]
        current.append(step)
        see(buffer.items, held.value, len(items) + len(rows), stats.best, swapped.value)


@kept
def given_to_run_keep(run, see):
    python, new = run.keep("python", random.Random(0)), numpy.random.default_rng(0)
    seen, table = run.keep("seen", collections.Counter()), run.keep("table", numpy.zeros(2))
    run.keep("numpy", new)
    trainer = Trainer(run)
    trainer.batches = run.keep("batches", numbers([1, 2, 3]))
    for _ in run.steps(STEPS):
        seen[python.randrange(3)] += 1
        table += new.random(2)
        see(sorted(seen.items()), table, next(trainer.batches), random.random())


@kept
def long_containers(run, see):
    data, losses, by_step, rows = [{"n": n} for n in range(3000)], [], {}, []
    for step in run.steps(STEPS):
        if step == 3:
            random.shuffle(data)
        if step == 6:
            data[5]["n"] = -1
            chosen = rows[3]
        if step > 6:
            chosen["chosen"] = step
        losses += [random.random() for _ in range(1000)]
        losses[step] = 0.0
        by_step |= {(step, n): n for n in range(40)}
        rows += [{"step": step} for _ in range(50)]
        see(data[:9], sum(losses), len(by_step), rows[3])


@kept
def what_is_not_state(run, see):
    logger, bar = logging.getLogger("script"), tqdm(total=STEPS, file=io.StringIO())
    started = last = time.perf_counter()
    losses, times, later = [], [], None
    with (
        open(run.path.parent / "log", "a") as log,
        concurrent.futures.ThreadPoolExecutor(1) as pool,
    ):
        table = csv.writer(log)
        for step in run.steps(STEPS):
            batch = (n for n in range(3))
            losses.append(lambda: threading.Lock())
            later = later or open(run.path.parent / "later", "a")  # noqa: SIM115
            later.write("x")
            logger.debug("%s", time.perf_counter() - started)
            table.writerow([pool.submit(sum, batch).result()])
            bar.update()
            now = time.perf_counter()
            times += [now - last]
            last = now
            see(step)
    later and later.close()


@refused(r"batches goes .*run\.epochs.*batches = run\.keep\('batches', batches\)")
def a_loader_that_is_begun_again(run, see):
    batches = iter(data := loader())
    for _ in run.steps(STEPS):
        if (batch := next(batches, None)) is None:
            batches = iter(data)
        see(batch)


@refused(
    r"trainer\.batches goes from one step to the next, .*`run\.transient\('trainer\.batches'\)"
)
def a_generator_in_an_attribute(run, see):
    trainer = Trainer(run)
    trainer.batches = numbers([1, 2])
    for _ in run.steps(STEPS):
        see(next(trainer.batches))


@refused(r"the iterator items reads level, which the steps change")
def a_generator_that_reads_a_variable(run, see):
    level = 0
    items = (level for _ in range(99))
    for step in run.steps(STEPS):
        level = step
        see(next(items))


@refused(r"the iterator items reads pool, which the steps change")
def a_generator_that_reads_a_changing_list(run, see):
    pool = [0]
    items = numbers(pool)
    for step in run.steps(STEPS):
        pool[0] = step + 1
        see(next(items))


@refused(r"the iterator zip\[1\] reads pool, which the steps change")
def a_zipped_list_that_grows(run, see):
    pool = [0]
    for step, item in zip(run.steps(STEPS), itertools.chain(pool), strict=False):
        pool.append(step)
        see(item)


@refused(r"the loop over epoch at .*loops\.py:\d+ goes on from step to step")
def nested_loops(run, see):
    steps = run.steps(STEPS)
    for epoch in range(2):
        for batch in range(5):
            see(epoch, batch, next(steps))


@refused(r"this loop's zip\(\.\.\.\)")
def a_zip_for_each_epoch(run, see):
    steps = run.steps(STEPS)
    while run.step < STEPS:
        for batch, step in zip(range(3), steps, strict=False):
            see(batch, step)


@refused(r"ahead goes from one step to the next, and it cannot be saved")
def a_future(run, see):
    with concurrent.futures.ThreadPoolExecutor(1) as pool:
        ahead = pool.submit(int, 0)
        for step in run.steps(STEPS):
            see(ahead.result())
            ahead = pool.submit(int, step + 1)


@refused(r"batches goes from one step to the next, and it is a queue")
def a_queue(run, see):
    batches = queue.Queue()
    list(map(batches.put, range(STEPS)))
    for _ in run.steps(STEPS):
        see(batches.get())


@refused(r"weights goes from one step to the next, .* more than 256 MiB")
def too_much(run, see):
    weights = None
    for _ in run.steps(STEPS):
        see(weights is None)
        weights = numpy.broadcast_to(0.0, 1 << 26)
