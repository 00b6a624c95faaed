"""Follows the tensors of a replay that does not match, and says at its end whether it may stand."""

import marshal
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field

import numpy

from raykeep.checkpoint import sketch
from raykeep.checkpoint.manifest import checksum
from raykeep.errors import Diverged
from raykeep.state import trees
from raykeep.state.digest import NOTHING, Digest, Entry
from raykeep.state.digest_walker import STRICT
from raykeep.state.noise import Difference, NoiseJudge, is_incomparable
from raykeep.state.samples import Sample
from raykeep.state.trees import Fingerprint, Path

_MOST_REPLAYS = 4


class ReplayAgain(Exception):
    """Only another replay can tell noise from an impure method. It has what this one found."""

    def __init__(self, found: dict[str, Fingerprint]) -> None:
        super().__init__()
        self.found = found


@dataclass
class _Trail:
    """The comparisons of one kind: of digests, or of samples."""

    judge: NoiseJudge = field(default_factory=NoiseJudge)
    point: str = ""  # names the last comparison, if it has found a difference
    differing: Fingerprint = field(default_factory=dict)  # the replay's entries there

    def follow(self, now: Digest, then: Fingerprint, keys: list[Path]) -> list[Path]:
        if not keys:
            self.judge.start_from(then)
            self.point, self.differing = "", {}
            return []
        if wrong := [k[1:] for k in keys if is_incomparable(now.entries.get(k), then.get(k))]:
            return wrong
        self.point = checksum(b"".join(sorted(then.values())))
        self.differing = {key: now.entries[key] for key in keys}
        return self.judge.too_far(now, then, keys)


class NoiseCheck:
    """One pass of one recovery. Its methods return the paths that are certain to be wrong."""

    def __init__(self) -> None:
        self._whole, self._sampled = _Trail(), _Trail()
        self._matched: Fingerprint | None = {}  # the last samples, until some differ
        self._first: tuple[str, list[Path]] | None = None  # the call, and what differed after it

    def start_from(self, samples: Fingerprint, entries: Fingerprint) -> None:
        """Measure movement from here on, unless earlier noise has yet to be judged."""
        if self._first is None:
            self._whole.follow(NOTHING, entries, [])
            self._matched = dict(samples)

    def after_samples(
        self, now: Fingerprint, then: Fingerprint, keys: list[Path], method: str
    ) -> list[Path]:
        """A few elements say too little, so the samples of an attribute are judged together."""
        if not keys:
            self._matched, self._sampled.point = dict(then), ""
            return []
        self._first = self._first or (method, [key[1:] for key in keys])
        if wrong := [key[1:] for key in keys if not _are_alike(now.get(key), then.get(key))]:
            return wrong
        if self._matched is not None:
            self._sampled.judge.start_from(_joined(self._matched, then))
            self._matched = None
        groups = set(map(_group_of, keys))
        moments: dict[Path, Path | None] = {each: None for each in groups if len(each) > 1}
        ours = _joined(then | {key: now[key] for key in keys}, then)
        weights = groups - moments.keys()  # in whose samples a bias counts as much as a matrix
        found, differing = Digest(ours, weights, moments, weights), sorted(groups, key=str)
        far = self._sampled.follow(found, _joined(then, then), [(STRICT, *e) for e in differing])
        return [key[1:] for key in keys if _group_of(key) in far]

    def after_digest(
        self, now: Digest, then: Fingerprint, keys: list[Path], method: str
    ) -> list[Path]:
        """Its answer takes the place of that of `after_samples`, which comes first."""
        self._sampled.point = ""
        self._first = (self._first or (method, [key[1:] for key in keys])) if keys else None
        return self._whole.follow(now, then, keys)

    def worst(self, earlier: Callable[[str], list[Fingerprint]]) -> Difference | None:
        """Return the tensor with the most noise, if any has. Raises unless the replay may stand."""
        trails = [each for each in (self._whole, self._sampled) if each.point]
        again = ReplayAgain({each.point: each.differing for each in trails})
        for trail in trails:
            if not (others := earlier(trail.point)):
                raise again
            if all(each == trail.differing for each in others):
                raise self.failure(None, ", and a second replay differs in the same way")
            if beyond := trail.judge.beyond_the_noise([*others, trail.differing]):
                if len(others) + 1 < _MOST_REPLAYS:
                    raise again
                raise self.failure(beyond, ", by far more than its replays do from one another")
        found = (each for trail in trails for each in trail.judge.differences)
        return max(found, key=lambda each: each.share, default=None)

    def failure(self, paths: list[Path] | None, how: str = "") -> Diverged:
        assert self._first is not None
        return differs(self._first[0], paths or self._first[1], how)


def differs(method: str, paths: list[Path], how: str = "") -> Diverged:
    after = f"after {method} is replayed" if method else "after its replay"
    verb = "differs" if len(set(paths)) == 1 else "differ"
    return Diverged(f"{after}, {trees.named(paths)} {verb} from the state that died{how}")


def _are_alike(now: bytes | None, then: bytes | None) -> bool:
    """Say whether two samples are of floats, of one form, and finite as far as they show."""
    if now is None or then is None:
        return False
    both = Sample.decode(now), Sample.decode(then)
    if both[0][:2] != both[1][:2] or both[0].dtype not in sketch.FLOATS:
        return False
    values = [sketch.values_of(each.data, each.dtype) for each in both]
    return bool(numpy.isfinite(values).all()) and not any(e.whole and e.total is None for e in both)


def _group_of(key: Path) -> Path:
    """Return a sample's attribute, with the name of the moment or gradient that it may be."""
    is_moment = key[-1] == trees.GRAD or "state" in key[2:-2]
    return (key[1], key[-1]) if is_moment else (key[1],)


def _joined(samples: Fingerprint, like: Fingerprint) -> Fingerprint:
    """Return an entry for each group. What `samples` lacks of `like` counts as zeros."""
    parts, hashes, types = defaultdict(list), defaultdict(list), defaultdict(set)
    for key in like:
        if len(key) > 1 and (model := Sample.decode(like[key])).dtype in sketch.FLOATS:
            own = Sample.decode(samples.get(key, like[key]))
            data = own.data if key in samples and own[:2] == model[:2] else bytes(len(model.data))
            values = sketch.values_of(data, model.dtype).astype(numpy.float64)
            parts[group := _group_of(key)].append(numpy.nan_to_num(values, posinf=0.0, neginf=0.0))
            hashes[group].append(own.whole)
            types[group].add(model.dtype)
    found = {}
    for name, vectors in parts.items():
        vector, dtype = numpy.concatenate(vectors), max(types[name], key=_last_place)
        entry = Entry(
            str(len(vector)),
            hash(tuple(filter(None, hashes[name]))),
            vector.tobytes(),
            dtype,
            len(vector),
        )
        found[(STRICT, *name)] = marshal.dumps(tuple(entry), 2)
    return found


def _last_place(dtype: str) -> float:
    return sketch.FLOATS[dtype][1]
