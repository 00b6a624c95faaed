"""Offers a NumPy array as a source."""

from typing import Any

import numpy

from raykeep.checkpoint.staging import Buffer


class ArraySource:
    """Its bytes in row-major order, whatever its strides."""

    dtype = "uint8"

    def __init__(self, array: Any) -> None:
        self._array = array
        self.shape: tuple[int, ...] = (int(array.nbytes),)
        self.elements, self.form = str(array.dtype), array.shape
        self.place = ("cpu", array.ctypes.data) if array.flags.c_contiguous else None

    def host_bytes(self) -> memoryview | None:
        return self._array.reshape(-1).view(numpy.uint8).data if self.place else None

    def copy_out(self, start: int, stop: int, buffer: Buffer, at: int) -> None:
        width = self._array.itemsize
        flat = self._array.reshape(-1) if self.place else self._array.flat
        elements = flat[start // width : -(-stop // width)].view(numpy.uint8)
        buffer.view[at : at + stop - start] = elements[start % width :][: stop - start].data
