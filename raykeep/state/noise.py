"""Decides whether a replay's tensors differ from the recorded ones by the kernels' noise alone.

It rests on two facts. Noise is small beside how far the replayed calls have moved a tensor, where
another batch or another random draw is about as large as that movement. And noise differs from one
replay to the next, by about as much as a replay differs from the record.
"""

import itertools
import math
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy

from raykeep.checkpoint import sketch
from raykeep.state.digest import Digest, Entry
from raykeep.state.trees import Fingerprint, Path

_SMALL = 0.1  # of a tensor's movement
_ABOUT = 8  # the factor within which two draws of the same noise lie
_EPSILON = {dtype: last_place for dtype, (_, last_place) in sketch.FLOATS.items()}
_WEIGHT, _PLAIN = "weight", "plain"


def _vector(entry: Entry) -> Any:
    return numpy.frombuffer(entry.sketch or b"")


def _norm(vector: Any) -> float:
    return math.hypot(*vector)


def _step(old: bytes | None, new: Entry) -> Any:
    """Return how a tensor has moved. One that is new, or was not finite, has moved by its size."""
    before = old and Entry.decode(old)
    if before and before.form == new.form and numpy.isfinite(_vector(before)).all():
        return _vector(new) - _vector(before)
    return _vector(new)


def _has_outliers(gap: Any, moved: Any, tensor: Entry) -> bool:
    """Say whether a few elements are off by more than one rounding. Noise that grows also spreads.

    Each element counts in one number of a sketch, so a few show as a few numbers that stand out.
    """
    outliers = gap[abs(gap) > _ABOUT**2 * numpy.median(abs(gap))]
    few = int(numpy.count_nonzero(moved))
    have_moved = few if 0 < 2 * few < len(moved) else tensor.numel
    of_a_kernel = _EPSILON["bfloat16"] * _norm(moved) / have_moved**0.5
    of_its_type = _ABOUT * _EPSILON[tensor.dtype] * _norm(_vector(tensor)) / tensor.numel**0.5
    return bool(_norm(outliers) > (of_a_kernel + of_its_type) * len(outliers) ** 0.5)


def is_incomparable(now: bytes | None, then: bytes | None) -> bool:
    """Say whether two entries that differ do so in a way that no noise explains."""
    if now is None or then is None:
        return True
    ours, theirs = Entry.decode(now), Entry.decode(then)
    if ours.form != theirs.form or ours.sketch is None:
        return True
    return not numpy.isfinite([_vector(ours), _vector(theirs)]).all()


@dataclass(frozen=True)
class Difference:
    """One tensor of a replay, beside the record."""

    key: Path
    role: str  # a weight, a plain tensor, or the name of a moment such as `exp_avg`
    distance: float
    movement: float
    count: int  # of its elements
    last_places: float  # the distance that the rounding of its own type explains
    allowed: float  # the distance that is small beside its own movement

    @property
    def share(self) -> float:
        return self.distance / (self.movement or self.last_places or math.inf)


class NoiseJudge:
    """It follows the recorded digests, from the last one that a replay has matched."""

    def __init__(self) -> None:
        self._matched: Fingerprint = {}
        self._last: Fingerprint = {}
        self._squares: defaultdict[Path, float] = defaultdict(float)  # of each tensor's steps
        self._has_noisy_moments = False
        self._forms_of_weights: set[str] = set()  # which an average of them has too
        self.differences: list[Difference] = []

    def start_from(self, recorded: Fingerprint) -> None:
        self._matched = self._last = dict(recorded)
        self._squares.clear()
        self.differences = []

    def too_far(self, now: Digest, then: Fingerprint, keys: list[Path]) -> list[Path]:
        """Take the next digest, in which these keys differ. Returns those that are no noise."""
        self._has_noisy_moments = any(key[1:] in now.moments for key in keys)
        self._forms_of_weights = {Entry.decode(then[k]).form for k in keys if k[1:] in now.weights}
        with numpy.errstate(all="ignore"):
            steps = {
                key: _norm(_step(old, Entry.decode(data)))
                for key, data in then.items()
                if data != (old := self._last.get(key))
            }
            for key, step in steps.items():
                self._squares[key] += step * step
            # Noise grows gradually, so a long replay does not excuse one call that differs by much.
            before = {each.key: _ABOUT * each.distance / _SMALL for each in self.differences}
            recent = {key: steps.get(key, 0.0) + before.get(key, 0.0) for key in keys}
            self.differences = [self._difference(k, now, then, each) for k, each in recent.items()]
        self._last = dict(then)
        moments = [each for each in self.differences if each.role not in (_WEIGHT, _PLAIN)]
        sound = [each for each in moments if each.distance <= each.allowed]
        # A gradient that should be zero is all noise, but no more of it than the others have.
        levels = _per_element(sound, "distance")
        dead = {
            each.key[1:]
            for each in moments
            if each.allowed < each.distance <= _ABOUT * levels[each.role] * each.count**0.5
        }
        # An optimizer such as Adam divides by the gradient's size. That makes a full step of one
        # that is all noise, as it is for a part of many a bias, and takes about the root of the
        # others' share of noise.
        all_noise = (each.key[1:] for each in moments if each.key[1:] in dead and each.share > 0.9)
        drifting = {now.moments[path] for path in all_noise} | (now.biases if sound else set())
        forms = {Entry.decode(then[key]).form for key in keys if key[1:] in drifting}
        plain = (k for k in keys if k[1:] not in now.weights and k[1:] not in now.moments)
        drifting |= {key[1:] for key in plain if Entry.decode(then[key]).form in forms}
        full_step = _per_element(self.differences, "movement")[_WEIGHT]
        amplified = min(3 * max((each.share for each in sound), default=0.0) ** 0.5, _SMALL**0.5)

        def allowed(each: Difference) -> float:
            if each.key[1:] in drifting:
                return each.allowed + min(2 * full_step * each.count**0.5, _ABOUT * each.movement)
            return max(each.allowed, amplified * each.movement * (each.role == _WEIGHT))

        alive = (each for each in self.differences if each.key[1:] not in dead)
        return [each.key[1:] for each in alive if not each.distance <= allowed(each)]

    def _difference(self, key: Path, now: Digest, then: Fingerprint, recent: float) -> Difference:
        path, ours, theirs = key[1:], Entry.decode(now.entries[key]), Entry.decode(then[key])
        is_weight = path in now.weights or theirs.form in self._forms_of_weights
        role = str(path[-1]) if path in now.moments else _WEIGHT if is_weight else _PLAIN
        gap, net = _vector(ours) - _vector(theirs), _step(self._matched.get(key), theirs)
        whole, size = max(_norm(net), self._squares[key] ** 0.5), _norm(_vector(theirs))
        movement = min(whole, recent)
        epsilon, count = _EPSILON[theirs.dtype], theirs.numel
        last_places = size * epsilon * min(_ABOUT / count**0.5, 2.0)
        last_places += 4 * size * min(epsilon, _EPSILON["float32"])
        # In a narrow type, a little noise tips some elements over by a whole last place.
        tipped = min((_SMALL * movement * size * epsilon) ** 0.5, movement / 2)
        allowed = max(_SMALL * movement, tipped) + last_places
        is_optimized = role != _PLAIN and self._has_noisy_moments
        if not is_optimized and len(gap) < count and _has_outliers(gap, net, theirs):
            allowed = 0.0
        return Difference(key, role, _norm(gap), whole, count, last_places, allowed)

    def beyond_the_noise(self, replays: list[Mapping[Path, bytes]]) -> list[Path]:
        """Return the tensors that are much further from the record than the replays are apart.

        Each replay, the present one among them, is given by the entries in which it differs.
        """
        spreads = {each.key: self._spread(each.key, replays) for each in self.differences}
        shares, levels = defaultdict(list), defaultdict[str, float](float)
        for each in self.differences:
            if spreads[each.key] and each.movement and each.distance <= each.allowed:
                shares[each.role].append(spreads[each.key] / each.movement)
                levels[each.role] = max(levels[each.role], spreads[each.key] / each.count**0.5)

        def noise(each: Difference) -> float:
            # Two draws say little of a few elements, and a model's tensors share their kernels.
            if each.role == _PLAIN and each.count > sketch.SIZE:
                return spreads[each.key] and spreads[each.key] + each.last_places
            alike = shares[each.role] or [*itertools.chain(*shares.values())]
            typical = max(alike, default=0.0) * each.movement
            level = levels[each.role] * each.count**0.5 * (each.role not in (_WEIGHT, _PLAIN))
            return max(spreads[each.key], typical, level) + each.last_places

        found = (each for each in self.differences if each.distance > _ABOUT * noise(each))
        return [each.key[1:] for each in found]

    def _spread(self, key: Path, replays: list[Mapping[Path, bytes]]) -> float:
        vectors = [_vector(Entry.decode(each.get(key, self._last[key]))) for each in replays]
        return max(_norm(one - other) for one, other in itertools.combinations(vectors, 2))


def _per_element(differences: list[Difference], field: str) -> defaultdict[str, float]:
    """Return the largest of a field among the tensors of each role, for one element."""
    found: defaultdict[str, float] = defaultdict(float)
    for each in differences:
        found[each.role] = max(found[each.role], getattr(each, field) / each.count**0.5)
    return found
