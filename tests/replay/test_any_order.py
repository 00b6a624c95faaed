"""Each call takes effect once and in its caller's order, however calls, saves and deaths mix.

The ordering, the journal and the replay are the real ones, in one process. The callers behave
as Ray does: calls arrive in any order, and one whose reply was not received is made again. Every
reply is compared with that of a plain object which never dies.
"""

import itertools
import pickle
import random
import shutil
import tempfile
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from pathlib import Path
from unittest.mock import patch

import torch  # noqa: F401  (so that its generator is journalled whichever tests ran before)
from hypothesis import HealthCheck, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, precondition, rule
from ray.exceptions import RayTaskError

import raykeep
from raykeep.actor.process.control import CommitResume, PrepareCommit, SaveNow
from raykeep.actor.running.executor import CallExecutor
from raykeep.calls.messages import Header
from raykeep.context import Launch
from raykeep.distributed.coordinator import Barrier
from raykeep.driver.launch.claim import claimed
from raykeep.store.folder import RunFolder
from raykeep.store.mark import Mark, write_mark
from tests.support.in_process import IDENTITY, ActorProcess, Killed, torn_append, write_spec

SEED, BARRIER = 5, Barrier("", 0.0)
METHODS = st.sampled_from(["add", "look", "sample", "choose", "fail"])


class Log(raykeep.KeptActor):
    transient = ("chosen",)

    def __init__(self):
        random.seed(SEED)
        self.entries, self.chosen = [], None

    def add(self, name):
        self.entries.append((name, self.chosen, random.random()))
        return self.look(name)

    def fail(self, name):
        raise ValueError(self.add(name))

    @raykeep.latest
    def choose(self, name):
        self.chosen = name

    @raykeep.readonly
    def sample(self, name):
        return self.look(name), random.random()

    @raykeep.readonly
    def look(self, name):
        return list(self.entries), self.chosen


def undisturbed_replies(calls):
    log = object.__new__(Log)
    log.entries, log.chosen, replies = [], None, {}
    with patch.object(random, "random", random.Random(SEED).random):
        for call in calls:
            try:
                replies[call] = getattr(log, call.header.method)(*call.args)
            except ValueError as error:
                replies[call] = error.args[0]
    return replies


@dataclass(eq=False)
class Call:
    header: Header
    args: tuple
    task: object = None  # in the present incarnation
    state: str = "pending"  # or "answered", or "cancelled"
    reply: object = None
    ran_at: int | None = None  # when its method last ran to its end, other than in a replay


def received(task):
    if isinstance(value := task.result(), RayTaskError):
        return value.cause.args[0]
    return pickle.loads(pickle.dumps(value))


class OneActor(RuleBasedStateMachine):
    def __init__(self):
        super().__init__()
        self.folder = RunFolder(Path(tempfile.mkdtemp()))
        self.launch, self.clock, self.steps = ExitStack(), itertools.count(), 0
        self.finished = []  # the calls of the finished steps, in the order of their effects
        self.start_a_launch()

    def teardown(self):
        try:
            self.check()
        finally:
            self.process.close()
            self.launch.close()
            shutil.rmtree(self.folder.path)

    def check(self):
        """Returns the calls that have taken effect, in their order."""
        self.ask("sample", "the state and the generator, as they are now")
        ran = [call for call in self.calls if call.ran_at is not None]
        ran = [*self.earlier, *sorted(ran, key=lambda call: call.ran_at)]
        expected = undisturbed_replies(ran)
        for call in self.calls:
            if call.state == "answered" and hasattr(Log, call.header.method):
                assert call.reply == expected[call], call
        for one, later in itertools.combinations(ran, 2):
            methods = {one.header.method, later.header.method}
            # A look that is made again may follow later reads, which cannot change its answer.
            is_free = "look" in methods and methods <= {"look", "sample"}
            if one.header.caller == later.header.caller and not is_free:
                assert one.header.number < later.header.number
        return ran

    # The job

    def start_a_launch(self):
        self.claim = self.launch.enter_context(claimed(self.folder, None))
        self.here = Launch(self.folder, self.claim.info.launch, "", 1 << 22, 2, 40_000, False, "")
        self.earlier, self.calls, self.incarnations = self.finished, [], 0
        write_spec(self.here, Log, resuming=self.claim.mark is not None)
        self.start_a_process()
        if self.claim.mark is not None:
            rehearsed = self.send("driver", "add", "before run.steps, so it leaves no trace")
            assert self.control(CommitResume(self.claim.mark))[:2] == ([], "identical")
            rehearsed.ran_at, rehearsed.state = None, "cancelled"

    @rule()
    def finish_a_step(self):
        self.finished, self.steps = self.check(), self.steps + 1
        result = self.control(PrepareCommit(self.steps, BARRIER))
        mark = Mark(self.steps, {IDENTITY.name: result.position}, [IDENTITY.name], {}, [], 0)
        write_mark(self.folder, self.claim.lease, mark, b"")

    @precondition(lambda self: self.steps)
    @rule()
    def lose_the_job(self):
        self.process.close()
        self.launch.close()
        self.start_a_launch()

    # The callers

    def pending(self, caller=None):
        calls = (call for call in self.calls if caller in (None, call.header.caller))
        return [call for call in calls if call.state == "pending"]

    def send(self, caller, method, *args):
        caller = f"{caller} of launch {self.here.number}"
        number = sum(call.header.caller == caller for call in self.calls)
        floor = min([number, *(call.header.number for call in self.pending(caller))])
        self.calls.append(call := Call(Header(caller, number, method, 1, floor, floor), args))
        return call

    def ask(self, method, *args):
        self.drain()
        call = self.send("driver", method, *args)
        self.drain()
        return call.reply

    def control(self, message):
        return self.ask(message.method(), message)

    def drain(self):
        while before := len(self.pending()):
            self.deliver(self.pending())
            self.say_which_calls_are_awaited()
            while self.process.has_work:
                self.work()
            self.receive(self.pending())
            assert len(self.pending()) < before, f"these calls are stuck: {self.pending()}"

    def deliver(self, calls):
        for call in calls:
            call.task = call.task or self.process.call(call.header, *call.args)

    def receive(self, calls):
        for call in calls:
            if call.task and call.task.done():
                call.state, call.reply = "answered", received(call.task)

    def some_pending(self, data):
        """In any order, and often all."""
        return data.draw(st.permutations(self.pending()))[data.draw(st.integers(0, 2)) :]

    @rule(
        burst=st.lists(st.tuples(st.sampled_from("ab"), METHODS), min_size=1, max_size=6),
        save=st.booleans(),
        jobs=st.integers(0, 8),
        data=st.data(),
    )
    def make_calls(self, burst, save, jobs, data):
        for caller, method in burst:
            self.send(caller, method, f"{self.here.number}.{len(self.calls)}")
        if save:
            self.send(burst[0][0], SaveNow.method(), SaveNow(BARRIER))
        self.go_on(jobs, data)

    @precondition(lambda self: self.pending())
    @rule(jobs=st.integers(0, 8), data=st.data())
    def go_on(self, jobs, data):
        self.deliver(self.some_pending(data))
        for _ in range(jobs):
            if self.process.has_work:
                self.work()
        self.receive(self.some_pending(data))

    @precondition(lambda self: self.pending())
    @rule(data=st.data())
    def cancel(self, data):
        call = data.draw(st.sampled_from(self.pending()))
        call.state = "cancelled"
        if call.task:
            self.process.cancel(call.task)

    @precondition(lambda self: self.pending())
    @rule()
    def say_which_calls_are_awaited(self):
        for caller in sorted({call.header.caller for call in self.pending()}):
            self.process.advance(caller, self.pending(caller)[0].header.number)

    # The actor

    def start_a_process(self):
        self.incarnations += 1
        random.seed(next(self.clock))  # as in a new process
        self.process = ActorProcess(self.here, self.incarnations)
        for call in self.calls:
            call.task = None

    def work(self):
        run = CallExecutor.run

        def run_and_note(executor, header, *args, **options):
            outcome = run(executor, header, *args, **options)
            next(call for call in self.calls if call.header == header).ran_at = next(self.clock)
            return outcome

        with patch.object(CallExecutor, "run", run_and_note):
            self.process.work()
        assert self.process.watchdog.check == "identical"

    @rule(whole_records=st.none() | st.integers(0, 2))
    def die(self, whole_records):
        """Between two jobs, or in the middle of writing a record."""
        if whole_records is not None and self.process.has_work:
            with suppress(Killed), torn_append(after=whole_records):
                self.work()
        self.process.close()
        self.start_a_process()


TestOneActor = OneActor.TestCase
TestOneActor.settings = settings(
    derandomize=True,
    deadline=None,
    database=None,
    max_examples=25,
    stateful_step_count=25,
    suppress_health_check=list(HealthCheck),
)
