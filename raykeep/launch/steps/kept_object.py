"""Captures and restores a trainer that someone else has built, as an actor's state would be.

A trainer holds much that belongs to its process, and names none of it. So only its models and
optimizers are always kept. Any other attribute is kept from the moment that it has changed, as the
variables of the user's modules are.
"""

import io
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator
from contextlib import ExitStack
from typing import Any
from unittest.mock import patch

from raykeep.actor.saving import stored_values
from raykeep.checkpoint.reader import Checkpoint
from raykeep.driver.variables.paths import Unkeepable
from raykeep.errors import RaykeepError
from raykeep.launch.steps import iterators
from raykeep.launch.steps.durable import Part
from raykeep.state import cuts, restore, rng
from raykeep.state.attributes import ObjectKind, attributes_of, kept_attributes, kind_of, walk
from raykeep.state.blocks import LoadedBlocks
from raykeep.state.capture import Capture, Unsaveable, capture
from raykeep.state.gc_pause import GcPaused
from raykeep.state.live_objects import LiveObjects
from raykeep.state.surroundings import Surroundings, watching
from raykeep.state.transient import Place, also_transient, places, transient_names
from raykeep.upgrades.actor_checkpoint import FORMAT
from raykeep.util.imported import imported
from raykeep.util.ownership import is_of_the_process

_BOOK = "@book"
_ALWAYS_KEPT = ObjectKind.MODULE, ObjectKind.ATTRIBUTES


class KeptObject:
    """Make it at the same point in each start, since what it then holds counts as built.

    `transient` has what each process makes for itself, and `always` the attributes that are kept
    though no step may change them. `warn` is told what cannot be kept.
    """

    def __init__(
        self,
        value: Any,
        transient: Collection[str],
        always: Collection[str],
        warn: Callable[[str], None],
    ) -> None:
        self._value, self._warn, self._transient = value, warn, set(transient)
        with also_transient(value, transient), _without_moments(value), GcPaused():
            attributes, names = kept_attributes(value), transient_names(value)
            self._kept = {n for n, each in attributes.items() if kind_of(each) in _ALWAYS_KEPT}
            self._models = frozenset(self._kept)
            held = [value, *(e for n, e in attributes_of(value).items() if n in names | self._kept)]
            self._surroundings = Surroundings(type(value), held)
            others = {name: each for name, each in attributes.items() if name not in self._kept}
            self._iterators = iterators.follow(value, others, self._surroundings)
            held += self._iterators.values()
        self._transient |= self._iterators.keys()
        with also_transient(value, self._transient), _without_moments(value), GcPaused():
            self._live = LiveObjects(hold=True, surroundings=self._surroundings)
            self._live.names_transients = True
            self._live.add_new(value, {}, {})
            self._has_changed = watching(others, value, held)
        self._kept |= others.keys() & always
        self._unkept: set[str] = set()
        rng.capture()  # which notes the process-wide settings as they are built

    def capture(self, more: Any) -> Part:
        """Describe the state, with `more` in its pickle.

        It raises `Unsaveable` if a model or an optimizer cannot be kept.
        """
        self._live.release()
        with GcPaused():
            captured, resting = self._capture()
            for key in self._surroundings.unkept():
                self._report(key, "it has changed, and cannot be saved")
            positions = {name: each.place() for name, each in self._iterators.items()}
            left_out = self._transient | resting
            book = captured.skeleton, self._kept, left_out, positions, rng.capture()
            sources = stored_values.pickled(_BOOK, (more, *book))
        layout = {
            "actor": FORMAT.version,
            "blocks": captured.blocks,
            "placed": dict(captured.placed),
            "frozen": sorted(captured.frozen),
            cuts.LAYOUT_KEY: captured.listed_cuts,
            "zero": captured.zero_notes,
        }
        return Part({**captured.sources, **sources}, layout)

    def read(self, checkpoint: Checkpoint, budget: int) -> tuple[Any, Callable[[], None]]:
        """Read the tensors into their places. Returns `more`, and what restores all the rest."""
        version = FORMAT.check(checkpoint.manifest.layout["actor"], checkpoint.folder)
        more, skeleton, kept, left_out, positions, generators = stored_values.unpickled(
            checkpoint, _BOOK, budget
        )
        _, skeleton = FORMAT.upgrade(({}, skeleton), version, checkpoint.folder)
        blocks = LoadedBlocks(self._live, checkpoint, budget, settle_files=lambda _: set())

        def finish() -> None:
            for name in sorted(positions.keys() & self._iterators.keys()):
                try:
                    self._iterators[name].go_to(positions[name])
                except Unkeepable as error:
                    raise RaykeepError(f"{name} cannot be put back in its place: {error}") from None
            with also_transient(self._value, self._transient | left_out):
                restore.restore(self._value, blocks, skeleton)
            self._kept |= kept
            rng.restore(generators)

        return more, finish

    def _capture(self) -> tuple[Capture, set[str]]:
        """Returns the attributes that are as they were built, too."""
        while True:
            with also_transient(self._value, self._transient):
                now = kept_attributes(self._value)
                self._kept |= {n for n in now.keys() - self._kept if self._has_changed(n, now[n])}
            resting = now.keys() - self._kept
            try:
                with also_transient(self._value, self._transient | resting):
                    return capture(self._value, self._live), resting
            except Unsaveable as error:
                if not self._leaves_out(error):
                    raise

    def _leaves_out(self, error: Unsaveable) -> bool:
        """Make the culprit transient, unless that would lose a part of a model.

        Only an object that is restored in place can keep what a new process has built in it. So it
        may take the nearest attribute of such an object, with all that this holds.
        """
        names, built = error.path.split("."), {id(each) for _, each in self._live.alive()}
        paths = [".".join(names[:count]) for count in range(len(names), 0, -1)]
        with also_transient(self._value, paths):
            found = {path: e for path, e in places(self._value) if id(e.owner) in built}
        path = next((each for each in paths if each in found), names[0])
        if not path or path in self._transient:
            return False
        culprit = found.get(path, Place(self._value, path)).get()
        is_no_state = is_of_the_process(type(culprit)) or (
            isinstance(culprit, io.IOBase) and (culprit.closed or culprit.writable())
        )
        if not is_no_state and names[0] in self._models:
            return False
        self._transient.add(path)
        if not is_no_state:
            self._report(f"{type(self._value).__name__}.{path}", str(error.__cause__))
        return True

    def _report(self, path: str, why: str) -> None:
        if path not in self._unkept:
            self._unkept.add(path)
            self._warn(f"{path} is not kept, so a restart has it as the script builds it: {why}")


def _without_moments(value: Any) -> ExitStack:
    """Hide the optimizers' states, which only a start from the trainer's own checkpoint has yet."""
    stack, torch = ExitStack(), imported("torch")
    for each in _optimizers(value, torch.optim.Optimizer):
        stack.enter_context(patch.dict(vars(each), state=defaultdict(dict)))
    return stack


def _optimizers(value: Any, base: type) -> Iterator[Any]:
    found = (each for _, each, _ in walk(value).values())
    return (each for each in found if isinstance(each, base) and "state" in vars(each))
