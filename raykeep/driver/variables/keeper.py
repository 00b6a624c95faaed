"""Stores what the steps have changed in the script's variables, and has a resume bring it back.

Both happen inside the loop's request for a step, where the script stands at the same place in every
launch. A change that cannot be brought back is refused before its step is committed.
"""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

from raykeep.calls.handle import GroupHandle, Handle
from raykeep.calls.serialization import Packed
from raykeep.driver.actors.names import are_of_one_name
from raykeep.driver.variables import frames, packing, paths
from raykeep.driver.variables.graph import Graph, Limits
from raykeep.driver.variables.iterators import Iterators
from raykeep.driver.variables.kept_objects import KeptObjects, Link
from raykeep.driver.variables.loop import Script, Variables
from raykeep.driver.variables.outside import ATOMS, is_outside
from raykeep.driver.variables.packing import Packing, PageFiles, Reference, Unpackable
from raykeep.driver.variables.replayed import Replayed
from raykeep.driver.variables.restoring import Restorer
from raykeep.driver.variables.stored import ANEW, ITERATOR, LINK, Header, Stored, hash_of_first
from raykeep.driver.variables.watch import Watch
from raykeep.errors import RaykeepError
from raykeep.state import rng

_Changes = Iterator[tuple[Header, Any]]
_MOST_CONNECTIONS = 1024  # in a list that a step makes


class VariableKeeper:
    """It is made inside `raykeep.start`. `calls` counts the thread's calls to actors and tasks."""

    def __init__(self, versions: Path, kept: Mapping[str, Any], calls: Callable[[], int]) -> None:
        self._script, self._files = Script(), PageFiles(versions)
        self._limits = Limits(self._script.packages)
        self._kept, self._variables = KeptObjects(kept, self._limits), Variables()
        self._inner: dict[int, tuple[Any, Link]] = {}  # of the kept objects, during a request
        self._resumed: tuple[Stored, rng.RngStates, bool] | None = None
        self._tried = 0  # how many changes have been unpickled on trial
        self._fixed: dict[str, str] = {}  # for a watched object, why no step may change it
        self._advice = ""
        self._assigned: set[str] = set()  # the variables that the loop assigns
        self.transient = paths.Transient()
        self.iterators = Iterators(self._variables, self._kept, self._limits, self.transient, calls)
        self._variables.is_read_elsewhere = self.iterators.lead_to

    def watch(self, name: str, value: Any, refuse: str | None) -> None:
        self._variables.watched[name] = value
        self._fixed |= {} if refuse is None else {name: refuse}

    def loop_is_in(self, package: str, advice: str) -> None:
        self._limits.trainers.add(package)
        self._advice = advice

    def before_resume(self) -> None:
        self._script.note_call_of_steps()
        self._kept.note()

    def after_resume(self, stored: Stored | None, *, has_new_settings: bool) -> None:
        """Between here and the first step `zip` may start a loader, as in the first launch."""
        self._opening = rng.capture()
        if stored is not None:
            self._resumed = stored, self._opening, has_new_settings
            self._opening = stored.opening or self._opening
            rng.restore(self._opening)

    def begin(self, finish: Callable[[Packed], Packed], early_actors: frozenset[str]) -> None:
        """The loop asks for its first step. Note how everything begins, and on a resume restore."""
        self._packing = Packing(self._files, self._refer, finish, early_actors)
        variables, iterators = self._variables, self.iterators
        with self._in_request() as request:
            is_plain_loop = not variables.scopes or self._script.is_plain_loop(request.frames)
            iterators.adopt(request, is_plain_loop=is_plain_loop)
            variables.note()
            self._assigned = variables.first.keys() - variables.unassigned().keys()
            limits = replace(
                self._limits,
                is_closed=lambda it: self._kept.has(it) or iterators.is_accounted_for(it, request),
                is_transient=self.transient.__contains__,
                by_value=self._kept.containers,
                watched={id(each) for each in variables.watched.values()},
            )
            self._graph = Graph(variables.members(), limits, variables.mentioned())
            self._watch = Watch(self._graph, self._is_left)
            self._restorer = Restorer(variables, self._graph, self._kept, iterators, self.transient)
            if self._resumed is not None:
                (stored, generators, is_changed), self._resumed = self._resumed, None
                self._restorer.restore(stored, self._files, has_new_settings=is_changed)
                rng.restore(generators)

    def end_step(self, *, is_last: bool) -> Stored:
        """Return the changes so far, or refuse one that cannot be brought back."""
        with self._in_request() as request:
            self.iterators.require_no_new_ones(request)
            self._inner = self._kept.inner()
            found = [*self._of_the_loop(is_last=is_last), *self._of_objects(is_last=is_last)]
            found = [*self._of_a_loop_that_has_returned(found), *found]
            changes = [each for each in found if each[0].whole_path not in self.transient]
            contents = self._pack(changes)
        opening = self._opening if self.iterators.by_name else {}
        return Stored([tuple(header) for header, _ in changes], contents, opening)

    def release_if_left(self) -> None:
        """Let go of an `enumerate` whose loop the script has left, which ends the run's too."""
        if self._variables.is_abandoned():
            self._variables.counters.clear()

    def close(self) -> None:
        """Let go of the script's frames and objects, which would outlive it in a cycle."""
        vars(self._variables).clear()
        vars(self).clear()
        self._variables = Variables()

    @contextmanager
    def _in_request(self) -> Iterator[frames.Request]:
        stack, is_off = frames.stack(), "*" in self.transient.patterns
        self._variables.scopes = [] if is_off else self._script.scopes(stack, self._limits)
        try:
            yield frames.Request(stack)
        except RaykeepError as error:
            if self._advice and len(error.args) == 1:
                error.args = (f"{error}. {self._advice}",)
            raise
        finally:
            self._variables.scopes, self._inner = [], {}
            self.iterators.end_request()
            stack.clear()  # it has the frames that hold it

    def _is_left(self, first: Any, value: Any) -> bool:
        """Say whether a step has only opened or connected something, as each launch does."""
        if type(value) in ATOMS or id(value) in self._graph.places:
            return False
        if type(value) in (list, tuple, dict):
            members = value.values() if type(value) is dict else value
            return 0 < len(value) <= _MOST_CONNECTIONS and all(
                type(each) not in (list, tuple, dict) and self._is_left(first, each)
                for each in members
            )
        if type(value) in (Handle, GroupHandle):
            is_early = value._raykeep_label in self._packing.early_actors
            if type(first) not in (Handle, GroupHandle):
                return not is_early
            # A resume gives the script's own handle the successor of a killed actor.
            return are_of_one_name(first._raykeep_label, value._raykeep_label)
        return is_outside(value, self._limits.is_own)

    def _of_the_loop(self, *, is_last: bool) -> _Changes:
        for name, each in self.iterators.by_name.items():
            yield Header((name,), ITERATOR), each.place()
        own = self._variables
        for key, content, first in own.changes(self._is_left):
            if own.is_wanted(key, content[1], is_last=is_last):
                details = own.is_optional(key), hash_of_first(first), own.is_self_fed(key)
                yield Header((), own.kind, key, *details), content

    def _of_a_loop_that_has_returned(self, found: list[tuple[Header, Any]]) -> _Changes:
        """Its variables are gone. They begin anew, without the changes to their first objects."""
        if self._limits.trainers and not self._variables.scopes:
            for name in sorted(self._assigned & {each.path[0] for each, _ in found if each.path}):
                yield Header((name,), ANEW, is_optional=True), None

    def _of_objects(self, *, is_last: bool) -> _Changes:
        changed = self._watch.changed(is_last=is_last)
        # A library's object may connect only when it is first used.
        libraries = {id(e.library): e.library for e, _ in changed if e.library is not None}
        connected = {n for n, each in libraries.items() if is_outside(each, self._limits.is_own)}
        for place, part in (each for each in changed if id(each[0].library) not in connected):
            try:
                changes = list(part.changes(self._is_left))
            except Exception as error:
                raise paths.refusal(place.path, error) from error
            for label, content, first in changes:
                header = Header(place.path, part.kind, label, first=hash_of_first(first))
                if header.whole_path not in self.transient:
                    self.iterators.require_no_input(place)
                    if why := self._fixed.get(place.path[0]):
                        raise paths.refusal(header.whole_path, paths.Unkeepable(why))
                yield header, content
        for key, (_, link) in self._inner.items():
            if (shared := self._graph.places.get(key)) is not None and shared.parts:
                yield Header(shared.path, LINK, is_optional=True), link

    def _pack(self, changes: list[tuple[Header, Any]]) -> Packed:
        """A value that only the code after the loop reads is removed if it cannot be stored."""
        try:
            packed = self._packing.pack([content for _, content in changes])
            if len(changes) > self._tried:
                packing.try_unpacking(packed, len(changes), self._restorer.resolve)
                self._tried = len(changes)
        except Unpackable as failure:
            header = changes.pop(failure.index)[0]
            if header.path or self._variables.is_needed(header.label):
                raise paths.refusal(header.whole_path, failure.error) from failure.error
            return self._pack(changes)
        return packed

    def _refer(self, value: Any, is_page: bool) -> Reference | None:
        if (place := self._graph.places.get(id(value))) is not None and place.is_named:
            return "path", place.path
        if (name := self._kept.name_of(value)) is not None:
            return "kept", name
        if type(value) is Replayed:
            return ITERATOR, value.kept_as
        if id(value) in self._inner and not is_page:
            return "kept", *self._inner[id(value)][1]
        return None
