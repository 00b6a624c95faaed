"""Has the items of the loop's iterators counted, or refuses a loop with ones out of reach."""

from collections.abc import Callable, Iterator
from types import GeneratorType
from typing import Any

from raykeep.driver.variables import frames, stamps
from raykeep.driver.variables.frames import Request
from raykeep.driver.variables.graph import Graph, Limits, Place, is_opaque_iterator
from raykeep.driver.variables.kept_objects import KeptObjects
from raykeep.driver.variables.loop import Variables
from raykeep.driver.variables.outside import is_file, is_outside
from raykeep.driver.variables.parts import Lines
from raykeep.driver.variables.paths import EPOCHS, Transient, advice, text_of
from raykeep.driver.variables.replayed import Replayed
from raykeep.errors import RaykeepError


class Iterators:
    """`calls` counts this thread's calls to actors and tasks."""

    def __init__(
        self,
        variables: Variables,
        kept: KeptObjects,
        limits: Limits,
        transient: Transient,
        calls: Callable[[], int],
    ) -> None:
        self._variables, self._kept, self._limits = variables, kept, limits
        self._transient, self._calls = transient, calls
        self._sites: set[object] = set()  # where the script has asked for a step
        self._wrappers: set[int] = set()
        self._of_source: dict[int, Replayed] = {}
        self._inputs: dict[str, Graph] = {}  # what each leads to
        self._first_items: dict[int, tuple[Any, int]] = {}  # where a `zip` has put one already
        self.by_name: dict[str, Replayed] = {}

    def add(self, name: str, source: Any) -> Replayed:
        self.by_name[name] = Replayed(name, source, self._limits, self._calls)
        return self.by_name[name]

    def is_accounted_for(self, value: Any, request: Request) -> bool:
        """Say whether it is an iterator whose place something else brings back."""
        cls = type(value)
        if not issubclass(cls, Iterator) or self._limits.is_own(cls):
            return False
        return cls is Replayed or request.came_through(value) or self._kept.covers(value)

    def adopt(self, request: Request, *, is_plain_loop: bool) -> None:
        """At the first request, put counting iterators in the place of the script's."""
        self._note_site()
        for wrapper in () if is_plain_loop else request.wrappers():
            self._wrappers.add(id(wrapper))
            if (type(wrapper).__name__,) not in self._transient:
                self._adopt_wrapper(wrapper, request)
        for key, value in self._variables.unassigned().items():
            if (stand_in := self._stand_in(key, value, request)) is not value:
                self._variables.put(key, stand_in)
        for scope in self._variables.scopes if self._of_source else ():
            for name, value in scope.read(frozenset(scope.names)).items():  # as for `skip`
                if id(value) in self._of_source:
                    scope.write(name, self._of_source[id(value)])

    def require_no_new_ones(self, request: Request) -> None:
        for wrapper in request.wrappers() if self._note_site() else ():
            if id(wrapper) not in self._wrappers:
                self._refuse(wrapper)

    def require_no_input(self, changed: Place) -> None:
        for name, inputs in self._inputs.items():
            if changed.value in inputs and not stamps.is_random(changed.value):
                raise _reading_a_change(name, text_of(changed.path))

    def lead_to(self, value: Any) -> bool:
        return any(value in each for each in self._inputs.values())

    def restore(self, name: str, place: Any) -> None:
        last = (iterator := self.by_name[name]).go_to(place)
        if last and id(iterator) in self._first_items:
            frames.replace_item(*self._first_items[id(iterator)], *last)

    def end_request(self) -> None:
        self._first_items.clear()

    def _note_site(self) -> bool:
        """Say whether the script asks from a new place. Refuse one inside a `for` of its own."""
        scopes = self._variables.scopes
        if (site := tuple((e.frame.f_code, e.frame.f_lasti) for e in scopes)) in self._sites:
            return False
        self._sites.add(site)
        for scope in scopes:
            for name, line in scope.flow.outer_loops:
                if (name,) not in self._transient:
                    raise RaykeepError(
                        f"the loop over {name} at {scope.frame.f_code.co_filename}:{line} goes on "
                        "from step to step, and a resume would begin it again. Write one loop, "
                        f"{EPOCHS} or `for step in run.steps(n)`. {advice((name,))}"
                    )
        return True

    def _refuse(self, wrapper: Any) -> None:
        if (path := (type(wrapper).__name__,)) not in self._transient:
            raise RaykeepError(
                f"a resume could not bring this loop's {path[0]}(...) back to its place. Write one "
                f"loop, `for step, batch in zip(run.steps(n), batches)` or {EPOCHS}. {advice(path)}"
            )

    def _adopt_wrapper(self, wrapper: Any, request: Request) -> None:
        if any(each.flow.is_nested for each in self._variables.scopes):
            self._refuse(wrapper)
        if type(wrapper) is enumerate:
            self._variables.counters.append(wrapper)
        sources, is_ahead = frames.sources_of(wrapper), True  # of the steps, and so has been read
        for n, source in enumerate(sources):
            if request.came_through(source):
                is_ahead = False
                continue
            is_counted = type(source) is Replayed
            is_kept = not is_counted and self._kept.covers(source)
            is_own = not is_kept and self._limits.is_own(type(source))
            if is_ahead and (is_kept or is_own or type(wrapper) is not zip):
                self._refuse(wrapper)
            if is_own:  # its attributes show its place
                self._variables.on_the_stack[self._name_for(source, wrapper, n)] = source
            elif not (is_counted or is_kept):
                source = self._counted(self._name_for(source, wrapper, n), source)
                frames.replace_item(sources, n, source)
            if is_ahead:
                self._first_items[id(source)] = (items := frames.first_items_of(wrapper)), n
                if not is_counted:
                    source.count(items[n])

    def _name_for(self, source: Any, wrapper: Any, index: int) -> str:
        named = (key for key, each in self._variables.read().items() if each is source)
        name = next(named, f"{type(wrapper).__name__}[{index}]")
        while name in self.by_name or name in self._variables.on_the_stack:
            name += "'"
        return name

    def _stand_in(self, key: str, value: Any, request: Request) -> Any:
        is_taken = key in self.by_name or (key,) in self._transient or self._kept.has(value)
        if is_taken or self.is_accounted_for(value, request):
            return value
        if is_file(value) and not is_outside(value, self._limits.is_own) and not value.closed:
            if not Lines.can_tell(value):
                return self._counted(key, value)
            return Lines(value) if hasattr(value, "encoding") else value
        return self._counted(key, value) if is_opaque_iterator(value, self._limits) else value

    def _counted(self, name: str, source: Any) -> Replayed:
        if id(source) not in self._of_source:
            self._of_source[id(source)] = self.add(name, source)
            if type(source) is GeneratorType:
                for scope in self._variables.scopes:
                    if read := scope.shares_with(source.gi_code) & scope.flow.assigned:
                        raise _reading_a_change(name, min(read))
            # A loader's data set may fill a cache as it is read.
            if not type(source).__module__.startswith("torch"):
                self._inputs[name] = Graph({"": source}, self._limits)
        return self._of_source[id(source)]


def _reading_a_change(iterator: str, name: str) -> RaykeepError:
    return RaykeepError(
        f"the iterator {iterator} reads {name}, which the steps change, so a resume might not get "
        "the same items by reading it again. Use that in the loop's body instead. If only the "
        f"iterator changes it, use `run.keep({iterator!r}, iterator)` in the iterator's place"
    )
