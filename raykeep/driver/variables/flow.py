"""Finds the variables that are live where a frame asks for the next step.

It is the usual backward data flow over the frame's bytecode. A variable is live if some path from
there reads it before assigning it, so a batch that each step makes anew is not.
"""

import dis
import itertools
import re
from bisect import bisect_right
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from functools import cached_property, lru_cache
from types import CodeType
from typing import NamedTuple

_ACCESS = re.compile(r"(LOAD|STORE|DELETE)_.*(FAST|DEREF|CLOSURE|GLOBAL|NAME)")
_NO_NEXT = re.compile(
    r"JUMP_(FORWARD|BACKWARD|ABSOLUTE)|RETURN_(VALUE|CONST)|RAISE_VARARGS|RERAISE"
)
_JUMPS = {*dis.hasjrel, *dis.hasjabs}
_ADDING = {"append", "appendleft", "extend", "add", "put", "put_nowait"}
_READS_ANY = {"locals", "globals", "eval", "exec"}


class _Access(NamedTuple):
    verb: str  # "LOAD" or "STORE"; "ADD" for a load that only adds to it; "GROW" for `+=`'s store
    name: str
    is_global: bool


class Flow(NamedTuple):
    """What a frame does with its variables, from one request for a step to the next."""

    is_looping: bool  # the frame comes back to this request
    is_nested: bool  # the request is a `for` statement's, inside another loop
    live: frozenset[str]  # before the next step
    live_after: frozenset[str]  # if the loop ends here
    live_if_suppressed: frozenset[str]  # if a `with` swallows an error before it is assigned
    used: frozenset[str]  # loaded by the loop
    assigned: frozenset[str]  # by the loop
    collected: frozenset[str]  # the loop adds to it, and never reads it
    self_fed: frozenset[str]  # its new value is computed from its old one
    outer_loops: list[tuple[str, int]]  # a variable and the line of each `for` around the request


class Names(NamedTuple):
    """The names in a function, and in those that are defined inside it."""

    of_globals: frozenset[str]
    collected: frozenset[str]
    mentioned: frozenset[str]  # attributes too


class _Code:
    def __init__(self, code: CodeType) -> None:
        bytecode = dis.Bytecode(code)
        ops = self.ops = [op for op in bytecode if op.opname not in ("EXTENDED_ARG", "PRECALL")]
        self._offsets = [op.offset for op in ops]
        self._raw = [op.offset for op in bytecode]
        self._lines = [(at, line) for at, line in dis.findlinestarts(code) if line]
        self.accesses = [list(self._accesses_at(n)) for n in range(len(ops))]
        self.next: list[set[int]] = [set() for _ in ops]
        self.handlers: list[set[int]] = [set() for _ in ops]
        guarded = [(e.start, e.end, e.target) for e in getattr(bytecode, "exception_entries", ())]
        for n, op in enumerate(ops):
            if not _NO_NEXT.match(op.opname) and n + 1 < len(ops):
                self.next[n].add(n + 1)
            if op.opcode in _JUMPS and op.opname.startswith("SETUP_"):  # Python 3.10
                guarded.append((op.offset, op.argval, op.argval))
            elif op.opcode in _JUMPS:
                self.next[n].add(self.index(op.argval))
        for start, end, target in guarded:
            for n in range(self.index(start), self.index(end)):
                self.handlers[n].add(self.index(target))

    def index(self, offset: int) -> int:
        """Return the instruction at an offset, which may be that of its prefix or of its cache."""
        if offset > self._raw[-1]:
            return len(self.ops)
        return bisect_right(self._offsets, self._raw[bisect_right(self._raw, offset) - 1] - 1)

    def line(self, n: int) -> int:
        return next((line for at, line in reversed(self._lines) if at <= self._offsets[n]), 0)

    def _accesses_at(self, n: int) -> Iterator[_Access]:
        op = self.ops[n]
        if isinstance(op.argval, CodeType):
            inner = names_in(op.argval)
            for name in inner.of_globals:
                yield _Access("ADD" if name in inner.collected else "LOAD", name, True)
        elif found := _ACCESS.match(op.opname):
            names = op.argval if isinstance(op.argval, tuple) else (op.argval,)
            verbs = re.findall("LOAD|STORE", op.opname.replace("DELETE", "STORE"))
            before, after = self.ops[n - 1], self.ops[n + 1]
            is_method = after.opname in ("LOAD_METHOD", "LOAD_ATTR") and after.argval in _ADDING
            if verbs[-1] == "LOAD" and is_method:
                verbs[-1] = "ADD"
            if verbs[0] == "STORE" and (before.opname == "INPLACE_ADD" or before.argrepr == "+="):
                verbs[0] = "GROW"
            for verb, name in zip(verbs, names, strict=True):
                yield _Access(verb, name, found[2] in ("GLOBAL", "NAME"))

    def within(self, region: Iterable[int]) -> list[_Access]:
        return [each for n in sorted(region) for each in self.accesses[n]]

    @cached_property
    def _later(self) -> list[set[int]]:
        return [usual | caught for usual, caught in zip(self.next, self.handlers, strict=True)]

    def reached_from(self, start: int, barrier: set[int]) -> set[int]:
        return _closure(start, self._later, barrier)

    def cycle_through(self, start: int, barrier: set[int]) -> set[int]:
        earlier: list[set[int]] = [set() for _ in self.ops]
        for n, following in enumerate(self._later):
            for later in following:
                earlier[later].add(n)
        return self.reached_from(start, barrier) & _closure(start, earlier, barrier)

    def reads_of_the_newest(self, here: int) -> set[int]:
        """Return each load for an `x[-1]` that no path from `here` reaches before an `x.append`."""
        ops, ends = self.ops, defaultdict[str, set[int]](set)
        calls = [n for n in range(1, len(ops)) if ops[n].opname == "POP_TOP"]
        calls = [n for n in calls if ops[n - 1].opname.startswith("CALL")]
        found = set()
        for n, (*_, last) in ((n, some) for n, some in enumerate(self.accesses) if some):
            if last.verb == "ADD" and ops[n + 1].argval == "append":
                ends[last.name].update([end for end in calls if end > n][:1])
            elif last.verb == "LOAD" and last.name in ends and ops[n + 1].argval == -1:
                is_item = ops[n + 2].opname == "BINARY_SUBSCR" or ops[n + 2].argrepr == "[]"
                if is_item and n not in _closure(here, self._later, ends[last.name]):
                    found.add(n)
        return found

    def live_before(
        self, catching: set[int], at_the_end: frozenset[str], *, suppressing: bool = False
    ) -> list[frozenset[str]]:
        """Return what is live before each instruction.

        Only the handlers in `catching` count, and a `with` swallows an error only if `suppressing`.
        """
        live, is_settled = [frozenset[str]()] * len(self.ops), False
        while not is_settled:
            is_settled = True
            for n in reversed(range(len(self.ops))):
                goes_on = suppressing or self.ops[n].opname != "WITH_EXCEPT_START"
                names = set().union(*(live[m] for m in self.next[n] if goes_on))
                if self.ops[n].opname in ("RETURN_VALUE", "RETURN_CONST"):
                    names |= at_the_end
                for verb, name, _ in reversed(self.accesses[n]):
                    (names.add if verb in ("LOAD", "ADD") else names.discard)(name)
                names.update(*(live[m] for m in self.handlers[n] & catching))
                if names != live[n]:
                    live[n], is_settled = frozenset(names), False
        return live


def _closure(start: int, edges: list[set[int]], barrier: set[int]) -> set[int]:
    found, pending = set[int](), list(edges[start])
    while pending:
        if (n := pending.pop()) not in found and n not in barrier:
            found.add(n)
            pending += edges[n]
    return found


def _collected(accesses: Iterable[_Access]) -> frozenset[str]:
    """Return the names that are only added to. Each `+=` has one load of its own."""
    counts = Counter((verb, name) for verb, name, _ in accesses)
    return frozenset(
        name
        for _, name in counts
        if not counts["STORE", name] and counts["LOAD", name] == counts["GROW", name]
    )


def _self_fed(code: _Code, region: set[int]) -> frozenset[str]:
    """Return the names that depend on themselves, where each depends on its statement's loads."""
    sources: dict[str, set[str]] = {}
    loaded, has_stored = set[str](), False
    for n in sorted(region):
        if code.ops[n].opname == "POP_TOP":
            loaded = set()
        for verb, name, _ in code.accesses[n]:
            if verb in ("STORE", "GROW"):
                sources.setdefault(name, set()).update(loaded)
            else:
                loaded = {name} if has_stored else loaded | {name}
            has_stored = verb in ("STORE", "GROW")
    for through, name in itertools.product(sources, repeat=2):
        if through in sources[name]:
            sources[name] |= sources[through]
    return frozenset(name for name in sources if name in sources[name])


_read = lru_cache(maxsize=64)(_Code)


@lru_cache(maxsize=4096)
def names_in(code: CodeType) -> Names:
    accesses = [each for some in _read(code).accesses for each in some]
    inner = (names_in(each).mentioned for each in code.co_consts if isinstance(each, CodeType))
    return Names(
        frozenset(each.name for each in accesses if each.is_global),
        _collected(accesses),
        frozenset(code.co_names).union(*inner),
    )


def iterates_over_call(source: CodeType, offset: int, call_offset: int) -> bool:
    """Say whether a `for` statement at `offset` is over the very result of that call."""
    code = _read(source)
    between = code.ops[code.index(call_offset) + 1 : code.index(offset) + 1]
    return [each.opname for each in between] == ["GET_ITER", "FOR_ITER"]


def _escaping(source: CodeType, region: set[int]) -> frozenset[str]:
    """Return the variables that other code can read once the frame has left the loop."""
    constants = (op.argval for n, op in enumerate(_read(source).ops) if n not in region)
    inner = [each for each in constants if isinstance(each, CodeType)]
    if source.co_name == "<module>":
        return frozenset().union(*(names_in(each).of_globals for each in inner))
    return names_in(source).of_globals.union(*(each.co_freevars for each in (source, *inner)))


@lru_cache(maxsize=256)
def flow_at(source: CodeType, offset: int, start_offset: int | None) -> Flow:
    """Analyse a frame that stands at `offset`.

    If it stood at `start_offset` in `raykeep.start`, a loop through there begins another run.
    """
    code = _read(source)
    here = code.index(offset)
    barrier = set() if start_offset is None else {code.index(start_offset)} - {here}
    # The compiler repeats a `while` statement's condition at the end of its body.
    same = code.ops[here].opname, code.line(here)
    twins = (n for n in range(here, len(code.ops)) if code.ops[n].opname == same[0])
    cycles = (code.cycle_through(n, barrier) for n in twins if code.line(n) == same[1])
    cycle = next(filter(None, cycles), set())
    region = cycle or code.reached_from(here, barrier)
    accesses = code.within(region)
    used = frozenset(each.name for each in accesses if each.verb in ("LOAD", "ADD"))
    assigned = frozenset(each.name for each in accesses if each.verb in ("STORE", "GROW"))
    is_for = code.ops[here].opname == "FOR_ITER"

    escaping = _escaping(source, region) & assigned
    live = code.live_before(region, escaping)[here + 1]
    after = code.live_before(set(), frozenset())[here]
    if used & _READS_ANY:
        live = live.union(everything := {*source.co_varnames, *source.co_cellvars, *assigned})
        used = used.union(everything)

    for n in code.reads_of_the_newest(here) & region:
        accesses.remove(code.accesses[n][-1])
    loops = []
    for n in sorted(cycle):
        if code.ops[n].opname == "FOR_ITER" and n < here < code.index(code.ops[n].argval):
            body = code.within(range(n + 1, here))
            targets = [e.name for e in itertools.takewhile(lambda e: e.verb == "STORE", body)]
            # One that only counts the requests for a step holds nothing.
            if is_for or not targets or used.intersection(targets):
                loops.append((next(iter(targets), "for"), code.line(n)))
    return Flow(
        is_looping=bool(cycle),
        is_nested=is_for and here - 1 in cycle,
        live=live,
        live_after=after,
        live_if_suppressed=code.live_before(region, escaping, suppressing=True)[here + 1],
        used=used,
        assigned=assigned,
        collected=frozenset() if used & _READS_ANY else _collected(accesses),
        self_fed=_self_fed(code, region),
        outer_loops=loops,
    )
