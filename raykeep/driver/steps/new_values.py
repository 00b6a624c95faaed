"""Loads the driver's kept objects, and merges changed settings into them or refuses those."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from types import SimpleNamespace
from typing import Any

import numpy
import xxhash

from raykeep.calls.serialization import pack, unpack
from raykeep.change import merge, places
from raykeep.change.chance import CLOCK, GLOBAL, IN_A_LIBRARY, PROCESS, Chance, ChanceWatch
from raykeep.change.merge import Merge
from raykeep.change.values import NewSettings, Values
from raykeep.change.whole import Description, Details, describe_value, differences, parts_of
from raykeep.checkpoint.scanner import Scanner
from raykeep.checkpoint.staging import DEFAULT_BUDGET, parse_budget
from raykeep.driver.variables.loop_state import Epochs, Held
from raykeep.errors import Refused
from raykeep.state import rng
from raykeep.state.live_objects import LiveObjects
from raykeep.state.trees import Path, named
from raykeep.util.imported import imported
from raykeep.util.ownership import is_user_code

# By each kept object's name: the three parts of its description, and where the generators stood.
AsBuilt = Mapping[str, tuple[Any, ...]]


def as_built(kept: Mapping[str, Any]) -> AsBuilt:
    """Describe the objects as the script has built them. Each mark of this launch holds that."""
    generators = _drawn_from() if kept else {}
    return {name: (*_describe(name, each), generators) for name, each in kept.items()}


def _describe(name: str, kept: Any) -> Description:
    return describe_value(name, kept.state_dict(), Scanner(parse_budget(DEFAULT_BUDGET)))


def _drawn_from() -> dict[str, int]:
    """Hash the state of NumPy's and torch's generators, unless it is still that of a new seed."""
    states, torch = rng.capture(), imported("torch")
    twister: Any = numpy.random.get_state(legacy=False)["state"]
    is_new = {"numpy": twister.get("pos") == 624 or twister.get("key", [0])[0] == 1 << 31}
    if torch is not None:
        seeded = torch.Generator().manual_seed(torch.initial_seed())
        is_new["torch"] = seeded.get_state().equal(torch.get_rng_state())
    return {name: xxhash.xxh3_64_intdigest(states[name]) for name in is_new if not is_new[name]}


class _Kept:
    """Shows a merge one kept object, through its state dict."""

    def __init__(self, name: str, kept: Any, load: Callable[[Any], None]) -> None:
        self._name = name
        self._kept = kept
        self._load = load

    def describe(self) -> Description:
        return _describe(self._name, self._kept)

    def objects(self) -> tuple[Any, Mapping[int, tuple[Path, Any]]]:
        return SimpleNamespace(**{self._name: self._kept.state_dict()}), {}

    def put(self, values: Mapping[Path, Any]) -> None:
        # A copy, as `load_state_dict` may empty a container before it reads the one it is given.
        root = SimpleNamespace(**{self._name: unpack(pack(self._kept.state_dict()))})
        for path, value in values.items():
            places.put(root, path, value)
        self._load(vars(root)[self._name])


class NewValues:
    """Make it when the script has built its objects, which ends the `watch` over that.

    `hooks` has the functions that stand in for an object's own `on_change`, by its name.
    """

    def __init__(self, watch: ChanceWatch, hooks: Mapping[str, Callable[..., object]]) -> None:
        watch.stop()
        self._watch = watch
        self._hooks = dict(hooks)
        self._generators = _drawn_from()
        self._merges: dict[str, tuple[Any, Merge]] = {}

    def begin(self, settings: NewSettings, first: AsBuilt) -> None:
        """Take what the mark has stored. Then `set_aside` each object, before any is loaded."""
        self._settings, self._first = settings, first
        self._changes = " and ".join(settings.in_words())

    def set_aside(self, name: str, kept: Any, load: Callable[[Any], None]) -> None:
        """Note how an object is built now. `load` gives it a state dict."""
        if not self._changes or isinstance(kept, Epochs):
            return
        subject, built = _Kept(name, kept, load), _describe(name, kept)
        *first, generators = self._first.get(name, (*built, {}))
        unseeded = {name for name, _ in self._generators.items() - generators.items()}
        weights = _weights_in(kept.state_dict(), (name,)) if "torch" in unseeded else set()
        found = Merge(
            subject, Description(*first), built, self._changes, self._chance(kept, bool(unseeded))
        )
        found.random_weights = weights
        self._merges[name] = kept, found
        if merge.has_on_change(kept):
            self._hooks.setdefault(name, kept.on_change)

    def _chance(self, kept: Any, is_unseeded: bool) -> Chance:
        """What was drawn outside any constructor may have been given to any object."""
        watch, loose = self._watch, self._watch.outside_constructors
        anywhere = loose - {GLOBAL, CLOCK, PROCESS} if is_user_code(type(kept)) else set(loose)
        if watch.constructed:
            inside = Details(SimpleNamespace(kept=kept), LiveObjects(hold=False)).objects
            anywhere |= {what for n, (_, what) in watch.constructed.items() if n in inside}
        is_drawn = is_unseeded or GLOBAL in loose or IN_A_LIBRARY in anywhere
        return Chance(max(anywhere - {IN_A_LIBRARY}, default=""), GLOBAL if is_drawn else "")

    @contextmanager
    def loading(self, name: str) -> Iterator[None]:
        """Name the change if the run's state does not even load into what is now built."""
        try:
            yield
        except (RuntimeError, ValueError) as error:
            if name not in self._merges or not (paths := self._merges[name][1].paths):
                raise
            raise Refused(
                f"a resume cannot take {self._changes}: {named(paths)} is now built differently, "
                f"and the run's state does not load ({error}). Nothing is lost. Put the change back"
            ) from error

    def apply(self) -> list[str]:
        """Merge, now that all are loaded. Returns what the user should know of that."""
        for name, (kept, found) in self._merges.items():
            found.judge()
            if found.stuck and name not in self._hooks:
                raise found.refusal(_line_to_write(name, kept))
            if name not in self._first and name not in self._hooks:
                self._require_as_built(name, kept, found)
        notes, settings = [], self._settings
        for name, (kept, found) in self._merges.items():
            hook = self._hooks.get(name)
            call = partial(hook, Values(settings.old), Values(settings.new)) if hook else None
            try:
                merged = found.apply(call, _line_to_write(name, kept))
            except Refused as error:
                raise Refused(f"{name}: {error}") from error
            notes += [f"{name}: {text}" for text in merged.notes]
        return notes

    def _require_as_built(self, name: str, kept: Any, found: Merge) -> None:
        """With no record of the first build, a difference may be the loop's or the change's."""
        built = found.built
        differing = differences(built, parts_of(_describe(name, kept)))
        if paths := [p for p in differing if built.at(p).tree is not None]:
            raise Refused(
                f"a resume might drop {self._changes}: {named(paths)} {merge.UNRECORDED}. "
                f"{merge.AFTER_A_STEP}"
            )


def _line_to_write(name: str, kept: Any) -> str:
    if is_user_code(type(kept)):
        return merge.a_method_for(type(kept))
    call = "hold" if isinstance(kept, Held) else "keep"
    return f"write `run.{call}({name!r}, ..., on_change=f)`, with an `f(old, new)`"


def _weights_in(state: Any, path: Path) -> set[Path]:
    """Find the state dicts of torch's modules, which it marks with their versions."""
    if hasattr(state, "_metadata"):
        return {path}
    members: Any = state.items() if isinstance(state, dict) else ()
    members = enumerate(state) if isinstance(state, list | tuple) else members
    nested = ((n, each) for n, each in members if isinstance(each, dict | list | tuple))
    return {found for n, each in nested for found in _weights_in(each, (*path, n))}
