"""Sketches an array of floats: 32 sums of its elements, each with a fixed random weight.

The distance between two sketches estimates that between the arrays, and every element counts in it.
So a journal can say how far a replay is from a state of which it holds no copy. The weights and
the order of the sums are part of the stored format.
"""

from typing import Any

import numpy
import xxhash

SIZE = 32
# Each type's real numbers as NumPy has them, and the relative size of their last place.
FLOATS = {
    "float64": ("<f8", 2.0**-52),
    "complex128": ("<f8", 2.0**-52),
    "float32": ("<f4", 2.0**-23),
    "complex64": ("<f4", 2.0**-23),
    "float16": ("<f2", 2.0**-10),
    "bfloat16": ("<u2", 2.0**-7),
}
_WIDTH = 4093  # a prime, so that no matrix's rows line up with it
_SUMMED_IN_FULL = 16 * _WIDTH  # up to here in float64, which adds no rounding of its own


def _weights(count: int, seed: int) -> Any:
    """Return numbers of either sign, with a mean square of about 1, the same in any release."""
    bits = numpy.array([xxhash.xxh32_intdigest(b"%d" % n, seed) for n in range(count)])
    return (0.46 + (bits >> 1) / 2.0**31) * (1 - 2 * (bits & 1))


_ROWS, _COLUMNS = _weights(129, 1), _weights(4096, 2)
_ROWS_IN = {4: _ROWS.astype(numpy.float32), 8: _ROWS}


def values_of(data: bytes | memoryview, dtype: str) -> Any:
    """Return the real numbers in these bytes, in at least 32 bits."""
    stored = numpy.frombuffer(data, FLOATS[dtype][0])
    if dtype == "bfloat16":
        return numpy.left_shift(stored, 16, dtype=numpy.uint32).view(numpy.float32)
    return stored.astype(numpy.float32) if dtype == "float16" else stored


def of_segment(data: memoryview, dtype: str) -> Any:
    """Sketch up to 1 MiB. It calls no BLAS, whose threads would compete with the caller's."""
    values, columns = values_of(data, dtype), numpy.zeros(len(_COLUMNS))
    if len(values) <= SIZE:
        columns[: len(values)] = values
        return columns[:SIZE].copy()
    if len(values) <= _SUMMED_IN_FULL:
        values = values.astype(numpy.float64)
    rows, rest = divmod(len(values), _WIDTH)
    weights, whole = _ROWS_IN[values.itemsize], values[: rows * _WIDTH]
    if rows:
        columns[:_WIDTH] = numpy.einsum("i,ij->j", weights[:rows], whole.reshape(rows, _WIDTH))
    columns[:rest] += weights[rows] * values[rows * _WIDTH :]
    return numpy.einsum("ij,ij->j", _COLUMNS.reshape(-1, SIZE), columns.reshape(-1, SIZE))


def joined(sketches: list[Any]) -> Any:
    """Return the sketch of several arrays in a row."""
    if len(sketches) == 1:
        return sketches[0]
    places = numpy.arange(len(sketches))[:, None]
    # Each has other weights, so that two which change places do not cancel.
    weights = _COLUMNS[(places * (SIZE + 1) + numpy.arange(SIZE) * (1 + places // _WIDTH)) % _WIDTH]
    return numpy.einsum("ij,ij->j", weights, numpy.array(sketches))
