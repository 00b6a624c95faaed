"""Maps element types from their torch names to their sizes and safetensors names."""

import math
from collections.abc import Sequence

# Bytes an element, and the safetensors name where it has one.
DTYPES: dict[str, tuple[int, str | None]] = {
    "bool": (1, "BOOL"),
    "uint8": (1, "U8"),
    "int8": (1, "I8"),
    "uint16": (2, "U16"),
    "int16": (2, "I16"),
    "uint32": (4, "U32"),
    "int32": (4, "I32"),
    "uint64": (8, "U64"),
    "int64": (8, "I64"),
    "float4_e2m1fn_x2": (1, "F4"),
    "float8_e4m3fn": (1, "F8_E4M3"),
    "float8_e4m3fnuz": (1, "F8_E4M3FNUZ"),
    "float8_e5m2": (1, "F8_E5M2"),
    "float8_e5m2fnuz": (1, "F8_E5M2FNUZ"),
    "float8_e8m0fnu": (1, "F8_E8M0"),
    "float16": (2, "F16"),
    "bfloat16": (2, "BF16"),
    "float32": (4, "F32"),
    "float64": (8, "F64"),
    "complex32": (4, None),
    "complex64": (8, "C64"),
    "complex128": (16, None),
}


def itemsize(dtype: str) -> int:
    return DTYPES[dtype][0]


def nbytes(dtype: str, shape: Sequence[int]) -> int:
    return itemsize(dtype) * math.prod(shape)


def in_header(dtype: str, shape: Sequence[int]) -> tuple[str, list[int]]:
    """Return the header's dtype and shape. A type that safetensors lacks is listed as bytes."""
    size, name = DTYPES[dtype]
    if name is None or (name == "F4" and not shape):
        return "U8", [*shape, size]
    if name == "F4":  # torch counts pairs of values, safetensors single ones
        return name, [*shape[:-1], shape[-1] * 2]
    return name, list(shape)
