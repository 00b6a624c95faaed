"""Merges three states: as it was first built, as the script builds it now, and as the run has it.

What the two builds agree on keeps the run's value. Where they differ, the new value is taken if the
run still has the first one, and a learning rate is scaled. The rest is left to `on_change`, or
refused. Values are compared whole, and only with those at the same path.
"""

import copy
import inspect
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple, Protocol

import numpy

from raykeep.change import places, schedules
from raykeep.change.chance import Chance
from raykeep.change.whole import ABSENT, Description, Part, differences, parts_of
from raykeep.errors import Refused
from raykeep.state import trees
from raykeep.state.surroundings import is_key
from raykeep.state.trees import Path, named
from raykeep.util.log import ignoring

_MOST_BYTES = 256 << 20  # of the new tensors that are set aside while the run's own are loaded
CHANGED = "is now built differently, and the run has changed it since it was first built"
_UNTAKEN = "is now built differently, and is too large or too entangled to be replaced"
UNRECORDED = "is not as it is now built, and the release that began this run did not record why"
AFTER_A_STEP = (
    "Nothing is lost. Resume for one step with the old settings, and make the change after that"
)


class Subject(Protocol):
    """An actor, or one of the driver's kept objects."""

    def describe(self) -> Description: ...

    def objects(self) -> tuple[Any, Mapping[int, tuple[Path, Any]]]:
        """Return the object at which paths start, and those in it by their ids."""

    def put(self, values: Mapping[Path, Any]) -> None: ...


class Merged(NamedTuple):
    notes: list[str]
    is_altered: bool


class Merge:
    """Make it while the subject is as `built`. Load the run's state, then `judge`, then `apply`.

    `changes` says in words what has changed. `may_differ` leaves out the paths that it rejects.
    """

    def __init__(
        self,
        subject: Subject,
        first: Description,
        built: Description,
        changes: str,
        chance: Chance,
        may_differ: Callable[[Path], bool] = lambda path: True,
    ) -> None:
        self._subject = subject
        self._changes = changes
        self._chance = chance
        self._is_sampled = first.digest is None
        self._first, self.built = parts_of(first), self._parts(built)
        self._whole = parts_of(built) if self._is_sampled else self.built
        self.paths = list(filter(may_differ, differences(self._first, self.built)))
        self._copies = dict(self._set_aside())
        # Models that each launch starts from other random weights, which training has replaced.
        self.random_weights: set[Path] = set()
        self._trained: list[Path] = []  # the weights among those
        self._run = ABSENT
        self._taken: dict[Path, Any] = {}
        self._rates: dict[Path, float] = {}
        self.stuck: dict[Path, str] = {}  # what cannot be merged, each with the reason

    def _parts(self, description: Description) -> Part:
        return parts_of(description.sampled() if self._is_sampled else description)

    def _set_aside(self) -> Iterator[tuple[Path, Any]]:
        """Copy the new values, as loading the run's state fills the built objects in place."""
        room, found = _MOST_BYTES, None
        for path in self.paths:
            part = self.built.at(path)
            size = sum(each.size for each in part.all())
            if part.tag is None or part == ABSENT:
                yield path, places.NOTHING if part == ABSENT else part.tree
            elif size <= room and not self._by_chance(path):
                root, objects = found = found or self._subject.objects()
                shared = {
                    number: value
                    for number, (at, value) in objects.items()
                    if at[: len(path)] != path or isinstance(value, numpy.memmap)
                }
                with ignoring(Exception):  # it is then refused, if it is needed
                    if (value := places.get(root, path)) is not places.NOTHING:
                        yield path, copy.deepcopy(value, shared)
                        room -= size

    def _by_chance(self, path: Path) -> str:
        """Say what else than the change may have built this differently."""
        part = self.built.at(path)
        is_a_switch = part == ABSENT or (part.tag is None and type(part.tree) in (bool, type(None)))
        if is_a_switch or schedules.is_a_setting(self.built, path):
            return ""
        is_listed = self.built.at(path[:-1]).tag == trees.SEQUENCE
        is_an_array = is_listed or part.tag not in (None, trees.VALUE)
        return self._chance.anywhere or self._chance.in_arrays * is_an_array

    def judge(self, *, is_in_doubt: bool = False) -> None:
        """Decide on each path. With `is_in_doubt`, samples may have missed a difference."""
        if not self.paths and not (is_in_doubt and self._is_sampled):
            return
        description = self._subject.describe()
        first, built, run = self._first, self.built, self._parts(description)
        self._run, self._rates = run, schedules.new_rates(self.paths, first, built, run)
        for path in self.paths:
            if path in self._rates or run.at(path) == built.at(path):
                continue
            has_its_place = all(
                run.at(path[:n]).form == first.at(path[:n]).form for n in range(len(path))
            )
            is_a_rate = path[-1] == "lr" and run.at((*path[:-1], "initial_lr")) != ABSENT
            if self._is_trained_from_random_weights(path):
                self._trained.append(path)
            elif not has_its_place or run.at(path) != first.at(path):
                self.stuck[path] = CHANGED
            elif is_a_rate and built.at((*path[:-1], "initial_lr")) == ABSENT:
                self.stuck[path] = "is now built differently, and its scheduler was made by a call"
            elif chance := self._by_chance(path):
                self.stuck[path] = (
                    f"is now built differently, which may be by chance, as the code that builds it "
                    f"{chance}"
                )
            elif self._is_sampled and _is_partial(first.at(path)):
                self.stuck[path] = UNRECORDED
            elif path in self._copies:
                self._taken[path] = self._copies[path]
            else:
                self.stuck[path] = _UNTAKEN
        if is_in_doubt and self._is_sampled:
            for path in differences(self._whole, parts_of(description)):
                part = first.at(path)
                is_large = part.members is None and part.tag in (trees.SEQUENCE, trees.MAPPING)
                if is_large and part == built.at(path) == run.at(path):
                    self.stuck[path] = UNRECORDED

    def _is_trained_from_random_weights(self, path: Path) -> bool:
        first, built = self._first.at(path), self.built.at(path)
        if not trees.is_under(path, self.random_weights) or self._run.at(path) == first:
            return False
        return first.layout is not None and first.layout == built.layout

    def refusal(self, line: str) -> Refused:
        return refusal(self._changes, self.stuck, line)

    def apply(self, on_change: Callable[[], object] | None, line: str) -> Merged:
        """`on_change` comes first, so it sees the run's own values, and what it sets stays."""
        before, values = self._run, self._taken | self._rates
        if on_change is not None:
            try:
                on_change()
            except Exception as error:
                raise Refused(
                    f"on_change raised {error!r} for {self._changes}. Nothing is lost: "
                    "mend it and resume, or put the change back"
                ) from error
            before = self._parts(self._subject.describe()) if values or self.stuck else before
        values = {path: v for path, v in values.items() if before.at(path) == self._run.at(path)}
        kept = [path for path in self.stuck if before.at(path) == self._run.at(path)]
        if values:
            self._put(values, before, line)
        taken = [path for path, value in values.items() if before.at(path).form != _form(value)]
        notes = [f"new values from {self._changes}: {named(taken)}"] if taken else []
        if self._trained:
            notes.append(
                f"{named(self._trained)} is built from other random numbers, and stays as trained"
            )
        if on_change is not None:
            left = f"on_change has left {named(kept)} as the run had it, under {self._changes}"
            notes += [left] if kept else []
        return Merged(notes, is_altered=bool(taken) or on_change is not None)

    def _put(self, values: Mapping[Path, Any], before: Part, line: str) -> None:
        """Set the values, and make sure that exactly those have changed."""
        with ignoring(Exception):  # which the comparison then shows
            self._subject.put(values)
        after = self._parts(self._subject.describe())
        wanted = {
            p: Part(_form(v)) if p in self._rates else self.built.at(p) for p, v in values.items()
        }
        wrong = [path for path, part in wanted.items() if after.at(path) != part]
        others = (each for each in differences(before, after) if not is_key(each[0]))
        wrong += [path for path in others if not trees.is_under(path, {*values})]
        if wrong:
            raise refusal(self._changes, dict.fromkeys(wrong, _UNTAKEN), line)


def has_on_change(owner: object) -> bool:
    """A proxy that answers to any name has none."""
    return inspect.getattr_static(owner, "on_change", None) is not None


def _form(value: Any) -> bytes:
    return trees.encode(value) if type(value) in (int, float) else b""


def _is_partial(part: Part) -> bool:
    """Say whether a fingerprint has left something of this value out."""
    for each in part.all():
        summary = each.members is None and each.tag in (trees.SEQUENCE, trees.MAPPING)
        if summary or each.size or (each.tag == trees.OPAQUE and each != ABSENT):
            return True
    return False


def refusal(changes: str, stuck: Mapping[Path, str], line: str) -> Refused:
    reasons = dict.fromkeys(stuck.values())
    causes = (f"{named(p for p in stuck if stuck[p] == each)} {each}" for each in reasons)
    return Refused(
        f"a resume would drop {changes}: {'; '.join(causes)}. Nothing is lost. Put the change "
        f"back, or {line} that sets what should follow it. What that leaves alone there keeps the "
        "run's own value"
    )


def a_method_for(cls: type) -> str:
    """Return the `line` of a refusal, which says what to write."""
    return f"give {cls.__name__} a method `def on_change(self, old, new):`"
