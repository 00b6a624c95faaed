"""Takes a digest of an actor's kept state: a hash of every byte that its fingerprint only samples.

Like a fingerprint, it calls no `state_dict` and runs no collective. Its keys are `(tag, *path)`, so
the two can share a dict.
"""

import marshal
import math
from collections.abc import Collection, Mapping
from contextlib import nullcontext
from typing import Any, NamedTuple

import numpy

from raykeep.checkpoint import sketch
from raykeep.checkpoint.scanner import Scan, Scanner, elements_of, place_of
from raykeep.checkpoint.staging import Source
from raykeep.checkpoint.writer import size_of
from raykeep.state.digest_walker import DigestWalker, hash_of
from raykeep.state.live_objects import LiveObjects
from raykeep.state.trees import Fingerprint, Path
from raykeep.util.imported import imported

UNREAD = "unread"  # in place of the form of something that could not be read
_OF_A_BIAS = 8  # at most this many times the side of the largest weight


class Entry(NamedTuple):
    form: str  # its type and shape
    hash: int
    # Of floats:
    sketch: bytes | None = None
    dtype: str = ""
    numel: int = 0

    @classmethod
    def decode(cls, data: bytes) -> "Entry":
        return cls(*marshal.loads(data))


class Digest(NamedTuple):
    entries: Fingerprint
    weights: set[Path]  # the tensors of models and optimizers, but for gradients and moments
    moments: dict[Path, Path | None]  # each gradient and optimizer state, with its parameter
    biases: set[Path]  # the weights with one dimension that are small beside the largest


NOTHING = Digest({}, set(), {}, set())


def take(
    actor: Any,
    live_objects: LiveObjects,
    scanner: Scanner,
    known: Mapping[object, Scan],
    cut_short: Collection[str] = (),
    fingerprint: Collection[Path] = (),
) -> Digest:
    """`known` has the scans that were made at this moment, by `place_of`.

    `cut_short` names the attributes of which the fingerprint has left plain values out. Of the
    variables it covers those in that `fingerprint`, though a capture may since have found more.
    """
    walker = DigestWalker(actor, live_objects)
    torch = imported("torch")
    with torch.no_grad() if torch else nullcontext():
        variables = {k: each for k, each in live_objects.variables().items() if (k,) in fingerprint}
        walker.walk(actor, variables, cut_short)
    places = {place_of(each): each for group in walker.arrays.values() for each in group}
    new = {place: each for place, each in places.items() if place not in known}
    scans = {**known, **dict(zip(new, scanner.scan(list(new.values())), strict=True))}
    scanner.forget_unused()
    entries = {k: Entry(UNREAD, 0) if e is None else Entry("", e) for k, e in walker.plain.items()}
    entries |= {
        key: _of_arrays(group, [scans[place_of(each)] for each in group])
        for key, group in walker.arrays.items()
    }
    moments = walker.moments()
    encoded = {key: marshal.dumps(tuple(each), 2) for key, each in entries.items()}
    weights = {path: shape for path, shape in walker.learned.items() if path not in moments}
    longest = _OF_A_BIAS * max(map(math.prod, weights.values()), default=0) ** 0.5
    biases = {path for path, shape in weights.items() if len(shape) == 1 and shape[0] <= longest}
    return Digest(encoded, set(weights), moments, biases)


def _of_arrays(sources: list[Source], scans: list[Scan]) -> Entry:
    pairs = list(zip(sources, scans, strict=True))
    form = repr([(elements_of(each), getattr(each, "form", each.shape)) for each in sources])
    whole = hash_of([each.sums for each in scans])
    if not (floats := [pair for pair in pairs if pair[1].sketch is not None]):
        return Entry(f"{hash_of(form):x}", whole)
    # Noise cannot change what is no float, so that counts as form.
    form = f"{hash_of((form, [scan.sums for _, scan in pairs if scan.sketch is None])):x}"
    widths = [numpy.dtype(sketch.FLOATS[elements_of(each)][0]).itemsize for each, _ in floats]
    count = sum(size_of(each) // width for (each, _), width in zip(floats, widths, strict=True))
    with numpy.errstate(all="ignore"):
        joined = sketch.joined([scan.sketch for _, scan in floats])[:count]
    return Entry(form, whole, joined.tobytes(), elements_of(floats[0][0]), count)
