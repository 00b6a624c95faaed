"""Decides whether replayed tensors differ from the recorded ones by rounding alone.

Rounding is small beside how far the replayed calls have moved a tensor. Another batch or another
random draw is about as large as that movement, however small the learning rate.
"""

import math
import sys
from collections import defaultdict
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy

from raykeep.state import trees
from raykeep.state.samples import ELEMENTS, Sample
from raykeep.state.trees import Fingerprint, Path

# The share of a tensor's own size that rounding may change.
_OF_THE_VALUE = {"float64": 1e-12, "float32": 1e-5, "float16": 2e-3, "bfloat16": 1.6e-2}
_OF_THE_VALUE |= {"complex128": 1e-12, "complex64": 1e-5}
# The share of its movement, by the coarsest arithmetic in the state. A GPU's counts as 16 bits.
_OF_THE_MOVEMENT = {1e-12: 1e-10, 1e-5: 1e-3, 2e-3: 3e-2, 1.6e-2: 3e-2}
_SUM_SLACK = 8  # the errors in a sum need not cancel


class Judgement(NamedTuple):
    differing: list[Path]
    rounded: dict[Path, float]  # each one's difference, relative to its size


def _values(sample: Sample) -> Any:
    if sample.dtype == "bfloat16":
        torch = sys.modules["torch"]
        return torch.frombuffer(bytearray(sample.data), dtype=torch.bfloat16).double().numpy()
    values = numpy.frombuffer(sample.data, sample.dtype)
    return values.view(values.real.dtype).astype(numpy.float64)


def _distance(one: Any, other: Any) -> float:
    """Equal infinities and NaNs are no difference, and others an infinite one."""
    same = (one == other) | (numpy.isnan(one) & numpy.isnan(other))
    with numpy.errstate(all="ignore"):
        distance = float(numpy.linalg.norm(numpy.where(same, 0.0, one - other)))
    return math.inf if math.isnan(distance) else distance


def _size(values: Any) -> float:
    return _distance(values[numpy.isfinite(values)], 0.0)


class RoundingJudge:
    """It follows the recorded samples from the checkpoint's on."""

    def __init__(self) -> None:
        self._unread: dict[Path, list[bytes | None]] = defaultdict(list)
        # The last sample that was read, and how far the sample and the sum have moved.
        self._moved: dict[Path, tuple[Sample | None, float, float]] = {}

    def start_from(self, fingerprint: Fingerprint) -> None:
        self._unread.clear()
        self._moved = {
            k: (Sample.decode(d), 0.0, 0.0) for k, d in fingerprint.items() if len(k) > 1
        }

    def follow(self, changed: Mapping[Path, bytes | None]) -> None:
        for key, data in changed.items():
            if len(key) > 1:
                self._unread[key].append(data)

    def judge(self, now: Fingerprint, then: Fingerprint, spared: set[Path]) -> Judgement:
        keys = [
            k for k in trees.changes(now, then) if len(k) > 1 and not trees.is_under(k[1:], spared)
        ]
        differing = [key[1:] for key in keys if key not in now or key not in then]
        pairs = {
            k: (Sample.decode(now[k]), Sample.decode(then[k]))
            for k in keys
            if k in now and k in then
        }
        pairs = {key: pair for key, pair in pairs.items() if not pair[0].is_same(pair[1])}
        share = _share_of_movement(then) if pairs else 0.0
        rounded = {}
        outliers: list[Path] = []
        for key, (ours, theirs) in pairs.items():
            if ours[:2] != theirs[:2] or ours.dtype not in _OF_THE_VALUE:
                differing.append(key[1:])
            elif (relative := self._as_rounding(key, ours, theirs, share)) is not None:
                rounded[key[1:]] = relative
            else:
                (outliers if ours.is_learned else differing).append(key[1:])
        # A gradient that should be zero is only noise, which Adam scales up to a full step.
        witnesses = sum(pairs[(None, *path)][0].is_learned for path in rounded)
        return Judgement(differing + (outliers if 2 * len(outliers) > witnesses else []), rounded)

    def _as_rounding(self, key: Path, ours: Sample, theirs: Sample, share: float) -> float | None:
        """Return the relative difference, if rounding can explain it."""
        moved, sum_moved = self._movement(key)
        recorded = _values(theirs)
        size, difference = _size(recorded), _distance(_values(ours), recorded)
        allowed = _OF_THE_VALUE[ours.dtype] * size + share * moved
        if difference > allowed:
            return None
        relative = difference / (size or moved or 1.0)
        if ours.total is not None and theirs.total is not None:
            scale = math.sqrt(math.prod(ours.shape) / ELEMENTS)
            of_sum = _OF_THE_VALUE[ours.dtype] * abs(theirs.total) + share * sum_moved
            if (gap := abs(ours.total - theirs.total)) > _SUM_SLACK * scale * allowed + of_sum:
                return None
            relative = relative or gap / (scale * size or abs(theirs.total) or 1.0)
        return relative

    def _movement(self, key: Path) -> tuple[float, float]:
        last, moved, sum_moved = self._moved.get(key, (None, 0.0, 0.0))
        for data in self._unread.pop(key, ()):
            sample = None if data is None else Sample.decode(data)
            if sample is not None and sample.dtype in _OF_THE_VALUE:
                is_same_tensor = last is not None and last[:2] == sample[:2]
                before = _values(last) if last and is_same_tensor else 0.0
                with numpy.errstate(all="ignore"):
                    moved += _size(_values(sample) - before)
                sum_moved += abs((sample.total or 0.0) - ((last and last.total) or 0.0))
            last = sample
        self._moved[key] = last, moved, sum_moved
        return moved, sum_moved


def _share_of_movement(fingerprint: Fingerprint) -> float:
    samples = (Sample.decode(data) for key, data in fingerprint.items() if len(key) > 1)
    types = {"bfloat16" if each.on_device else each.dtype for each in samples}
    return _OF_THE_MOVEMENT[max(_OF_THE_VALUE.get(each, 1e-12) for each in types)]
