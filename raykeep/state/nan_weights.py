"""Finds trained weights that have turned NaN, from the samples that a fingerprint has anyway."""

from collections import defaultdict
from typing import Any

import numpy

from raykeep.state import trees
from raykeep.state.fingerprint import top_level
from raykeep.state.samples import Sample
from raykeep.state.styles import Style, style_of
from raykeep.state.trees import Fingerprint, Path

# The integers of the same width, and the bits of infinity, above which all are NaN.
_FLOATS = {
    "bfloat16": ("<u2", 0x7F80),
    "float16": ("<u2", 0x7C00),
    "float32": ("<u4", 0x7F80 << 16),
    "float64": ("<u8", 0x7FF0 << 48),
}


def nan_weight(actor: Any, fingerprint: Fingerprint) -> str:
    """Name one such parameter, or none. A buffer or a gradient may hold NaN on purpose."""
    by_type: dict[str, dict[Path, bytes]] = defaultdict(dict)
    for key, data in fingerprint.items():
        if len(key) > 1 and (sample := Sample.decode(data)).is_learned and sample.dtype in _FLOATS:
            by_type[sample.dtype][key[1:]] = sample.data
    found = {
        trees.shown(path)
        for dtype, samples in by_type.items()
        if _has_nan(b"".join(samples.values()), dtype)
        for path, data in samples.items()
        if _has_nan(data, dtype)
    }
    return min(found & _trained(actor), default="") if found else ""


def _has_nan(data: bytes, dtype: str) -> bool:
    integer, infinity = _FLOATS[dtype]
    bits = numpy.frombuffer(data, integer)
    return bool(((bits & (numpy.iinfo(bits.dtype).max >> 1)) > infinity).any())


def _trained(actor: Any) -> set[str]:
    owners = {"": actor} | top_level(actor)
    return {
        name
        for prefix, each in owners.items()
        if style_of(type(each)) is Style.MODULE
        for name, weight in each.named_parameters(prefix, remove_duplicate=False)
        if weight.requires_grad
    }
