"""Finds the arrays and tensors that lie in another's memory with no link to it.

`torch.from_numpy` makes such a tensor: only its address shows whose view it is.
"""

from typing import Any, NamedTuple

import numpy


class Span(NamedTuple):
    start: int
    size: int
    value: Any

    @classmethod
    def of_array(cls, array: Any) -> "Span":
        reach = [(n - 1) * stride for n, stride in zip(array.shape, array.strides, strict=True)]
        size = sum(map(abs, reach)) + array.itemsize if array.size else 0
        return cls(array.ctypes.data + sum(each for each in reach if each < 0), size, array)

    @property
    def stop(self) -> int:
        return self.start + self.size

    @property
    def can_host(self) -> bool:
        if not isinstance(self.value, numpy.ndarray):
            return True
        return type(self.value) in (numpy.ndarray, numpy.memmap) and self.value.flags.forc

    @property
    def is_writeable(self) -> bool:
        return not isinstance(self.value, numpy.ndarray) or self.value.flags.writeable


class Spans:
    def __init__(self) -> None:
        self._spans: dict[object, Span] = {}

    def add(self, identity: object, span: Span) -> None:
        if span.size:
            self._spans[identity] = span

    def hosts(self) -> dict[object, Span]:
        """Return the span in which each borrowed one lies. Raises if none holds it whole."""

        def order(item: tuple[object, Span]) -> tuple[int, int, bool, bool]:
            span = item[1]
            return span.start, -span.size, not span.can_host, not hasattr(span.value, "ctypes")

        found, host = {}, None
        for identity, span in sorted(self._spans.items(), key=order):
            if host is None or span.start >= host.stop:
                host = span
            elif span.stop <= host.stop and host.can_host:
                found[identity] = host
            elif span.is_writeable and numpy.shares_memory(*map(_as_array, (host, span))):
                raise TypeError(
                    "two views in it overlap, and the array that holds both is not kept"
                )
        return found


def bytes_of_storage(storage: Any) -> Any:
    import torch

    return torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)


def _as_array(span: Span) -> Any:
    if isinstance(span.value, numpy.ndarray):
        return span.value
    return bytes_of_storage(span.value.untyped_storage()).numpy()
